// From the hidden state to queries and cached keys and values.
#include "kv_cache.cuh"
#include "product.cuh"

namespace fd::cuda {

// A warp for each head. A lane takes the pairs of dimensions that RoPE turns together.
static __global__ void rotate_and_cache(ProjectQkv op) {
  const int head = (blockIdx.y * blockDim.x + threadIdx.x) / kWarp, kv_index = head - op.heads,
            half = op.head_dim / 2;
  if (kv_index >= 2 * op.kv_heads) return;
  const bool is_value = kv_index >= op.kv_heads;
  float* values = op.qkv.row(blockIdx.x) + head * op.head_dim;
  const auto biased = [&](int i) {
    return op.bias ? values[i] + op.bias[head * op.head_dim + i] : values[i];
  };
  const float* norm = op.head_norms && !is_value ? op.head_norms + (kv_index < 0 ? 0 : op.head_dim) : nullptr;
  float scale = 1;
  if (norm) {
    float squares = 0;
    for (int i = threadIdx.x % kWarp; i < half; i += kWarp)
      squares += biased(i) * biased(i) + biased(half + i) * biased(half + i);
    scale = rsqrtf(reduce_lanes<kWarp>(squares, Sum()) / op.head_dim + op.epsilon);
  }
  const Row row = op.rows[blockIdx.x];
  for (int i = threadIdx.x % kWarp; i < half; i += kWarp) {
    float first = biased(i), second = biased(half + i);
    if (norm) first *= scale * norm[i], second *= scale * norm[half + i];
    if (op.rotate && !is_value) {
      const float cosine = op.rotation.row(blockIdx.x)[i], sine = op.rotation.row(blockIdx.x)[half + i];
      const float turned = first * cosine - second * sine;
      second = second * cosine + first * sine;
      first = turned;
    }
    if (kv_index < 0) {
      values[i] = first, values[half + i] = second;
    } else {
      Bf16* cached =
          key_of(op, row.first_block, kv_index % op.kv_heads, row.position) + is_value * key_to_value(op);
      cached[i] = narrow(first), cached[half + i] = narrow(second);
    }
  }
}

void run(const ProjectQkv& op, cudaStream_t stream) {
  const Inputs inputs{op.hidden.data, op.rows.count, op.projection.inputs, op.norm, op.epsilon};
  multiply(inputs, op.projection, op.qkv.data, Write::kReplace, stream);
  launch(rotate_and_cache, dim3(op.rows.count, ceil_div(op.heads + 2 * op.kv_heads, 256 / kWarp)), 256,
         stream, op);
}

}  // namespace fd::cuda
