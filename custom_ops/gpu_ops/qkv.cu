// From the hidden state to queries and cached keys and values.
#include "few_rows.cuh"
#include "kv_cache.cuh"

namespace fd::cuda {
namespace {

// Dimensions i and i + head_dim / 2 of a head, which RoPE turns together.
struct Pair {
  int row, head, i;
  float first, second;

  __device__ __forceinline__ void add_bias(const ProjectQkv& op) {
    if (!op.bias) return;
    const float* bias = op.bias + head * op.head_dim + i;
    first += bias[0], second += bias[op.head_dim / 2];
  }

  __device__ __forceinline__ void rotate(const ProjectQkv& op) {
    if (!op.rotate || head >= op.heads + op.kv_heads) return;
    const float cosine = op.rotation.row(row)[i], sine = op.rotation.row(row)[op.head_dim / 2 + i];
    const float turned = first * cosine - second * sine;
    second = second * cosine + first * sine;
    first = turned;
  }

  // `keys` is from first_key().
  __device__ __forceinline__ void store(const ProjectQkv& op, Bf16* keys) const {
    if (const int index = head - op.heads; index >= 0) {
      Bf16* cached = keys + (index % op.kv_heads * 2 + index / op.kv_heads) * key_to_value(op);
      cached[i] = narrow(first), cached[op.head_dim / 2 + i] = narrow(second);
    } else {
      float* query = op.qkv.row(row) + head * op.head_dim;
      query[i] = first, query[op.head_dim / 2 + i] = second;
    }
  }
};

// Where the row's key for the first head is cached.
__device__ __forceinline__ Bf16* first_key(const ProjectQkv& op, int row) {
  return key_of(op, op.rows[row].first_block, 0, op.rows[row].position);
}

// The whole op in one kernel, for few rows and no norms of heads.
template <int Bits>
__global__ void __launch_bounds__(kFewThreads, kFewBlocks)
    project_few(ProjectQkv op, Inputs inputs, Matrix weight, FewRowsPlan plan) {
  const int first_row = blockIdx.x * plan.rows;
  Bf16* keys =
      first_key(op, min(first_row + int(threadIdx.x) / 8, inputs.count - 1));  // of the token it will emit
  multiply_rows<Bits>(
      inputs.from(first_row, plan.rows), weight, plan, [&](int token, int output, float first, float second) {
        Pair pair{first_row + token, output / op.head_dim, output % op.head_dim, first, second};
        pair.add_bias(op);
        pair.rotate(op);
        pair.store(op, keys);
      });
}

// A warp for each head.
template <int Dim>
__global__ void rotate_and_cache(ProjectQkv op) {
  constexpr int kPairs = Dim / 2 / kWarp;
  const int row = blockIdx.x, head = (blockIdx.y * blockDim.x + threadIdx.x) / kWarp, half = op.head_dim / 2;
  if (head >= op.heads + 2 * op.kv_heads) return;
  Bf16* keys = first_key(op, row);
  take_turn();
  const float* values = op.qkv.row(row) + head * op.head_dim;
  Pair pairs[kPairs];
  float squares = 0;
  FD_UNROLL for (int n = 0; n < kPairs; ++n) {
    const int i = n * kWarp + threadIdx.x % kWarp, at = min(i, half - 1);
    Pair& pair = pairs[n] = {row, head, at, values[at], values[half + at]};
    pair.add_bias(op);
    squares += i < half ? pair.first * pair.first + pair.second * pair.second : 0;
  }
  if (op.head_norms && head < op.heads + op.kv_heads) {
    const float* norm = op.head_norms + (head < op.heads ? 0 : op.head_dim);
    const float scale = rsqrtf(reduce_lanes<kWarp>(squares, Sum()) / op.head_dim + op.epsilon);
    FD_UNROLL for (Pair& pair : pairs) pair.first *= scale * norm[pair.i],
        pair.second *= scale * norm[half + pair.i];
  }
  FD_UNROLL for (Pair& pair : pairs) pair.rotate(op);
  FD_UNROLL for (int n = 0; n < kPairs; ++n) {
    if (n * kWarp + int(threadIdx.x) % kWarp < half) pairs[n].store(op, keys);
  }
}

}  // namespace

void run(const ProjectQkv& op, cudaStream_t stream) {
  require_supported(op);
  const Inputs inputs{op.hidden.data, op.rows.count, op.projection.inputs, op.norm, op.epsilon};
  if (inputs.count <= kFewRows && !op.head_norms) {
    const Matrix weight(op.projection);
    return plan_few_rows(
        inputs.count, weight, weight.outputs, op.head_dim / 2, [&](auto bits, FewRowsPlan plan) {
          launch_early(project_few<bits.value>, dim3(ceil_div(inputs.count, plan.rows), plan.blocks()),
                       kFewThreads, plan.shared_bytes, stream, op, inputs, weight, plan);
        });
  }
  multiply(inputs, op.projection, op.qkv.data, Write::kReplace, stream);
  const dim3 grid(op.rows.count, ceil_div(op.heads + 2 * op.kv_heads, 256 / kWarp));
  with_head_size(op.head_dim,
                 [&](auto size) { launch_early(rotate_and_cache<size.value>, grid, 256, 0, stream, op); });
}

}  // namespace fd::cuda
