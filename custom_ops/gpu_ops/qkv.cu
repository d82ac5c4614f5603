// From the hidden state to queries and cached keys and values.
#include "kv_cache.cuh"
#include "product.cuh"

namespace fd::cuda {

static __global__ void make_rotation(Rotation op) {
  float* cosines = op.rotation.row(blockIdx.x);
  for (int i = threadIdx.x; i < op.frequencies.width; i += blockDim.x) {
    sincosf(op.rows[blockIdx.x].position * op.frequencies.data[i], cosines + op.frequencies.width + i,
            cosines + i);
  }
}

void run(const Rotation& op, cudaStream_t stream) { launch(make_rotation, op.rows.count, 64, stream, op); }

// A thread for each pair of dimensions that RoPE turns together.
static __global__ void rotate_and_cache(ProjectQkv op) {
  const int half = op.head_dim / 2, pair = blockIdx.y * blockDim.x + threadIdx.x;
  const int head = pair / half, i = pair % half, kv_index = head - op.heads;
  if (kv_index >= 2 * op.kv_heads) return;
  const bool is_value = kv_index >= op.kv_heads;
  float* values = op.qkv.row(blockIdx.x) + head * op.head_dim;
  float first = values[i], second = values[half + i];
  if (op.rotate && !is_value) {
    const float cosine = op.rotation.row(blockIdx.x)[i], sine = op.rotation.row(blockIdx.x)[half + i];
    const float turned = first * cosine - second * sine;
    second = second * cosine + first * sine;
    first = turned;
  }
  if (kv_index < 0) {
    values[i] = first, values[half + i] = second;
    return;
  }
  const Row row = op.rows[blockIdx.x];
  Bf16* cached =
      key_of(op, row.first_block, kv_index % op.kv_heads, row.position) + is_value * key_to_value(op);
  cached[i] = narrow(first), cached[half + i] = narrow(second);
}

void run(const ProjectQkv& op, cudaStream_t stream) {
  const Inputs inputs{op.hidden.data, op.rows.count, op.projection.inputs, op.norm.data, op.epsilon};
  multiply(inputs, op.projection, op.qkv.data, Write::kReplace, stream);
  launch(rotate_and_cache, dim3(op.rows.count, ceil_div(op.qkv.width / 2, 256)), 256, stream, op);
}

}  // namespace fd::cuda
