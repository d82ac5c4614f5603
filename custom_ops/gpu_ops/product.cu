// Products. A few rows are bound by bytes, and get one kernel that also does the norm, the gate and the
// residual. Many rows are bound by arithmetic, and go to cuBLASLt.
#include "product.cuh"

namespace fd::cuda {
namespace {

constexpr int kFewRows = 8;
constexpr int kWarps = 8;
constexpr int kLoadsInFlight = 4;

__device__ __forceinline__ float gate(float gate, float up) { return gate / (1 + __expf(-gate)) * up; }

__device__ __forceinline__ int gate_column(int index) {
  return index / kGateRun * 2 * kGateRun + index % kGateRun;
}

// Zeros from `width` on.
__device__ __forceinline__ void load_eight(const float* row, int at, int width, float (&values)[8]) {
  if (width % 4 == 0 && at + 8 <= width) {
    FD_UNROLL for (int i = 0; i < 8; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(row + at + i);
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
  } else {
    FD_UNROLL for (int i = 0; i < 8; ++i) values[i] = at + i < width ? row[at + i] : 0;
  }
}

// Eight inputs times the norm's weights and `scale`, as bf16. Adds their squares to `squares`.
__device__ __forceinline__ uint4 read_inputs(const Inputs& inputs, const float* row, int at, float scale,
                                             float& squares) {
  float x[8], weights[8];
  load_eight(row, at, inputs.width, x);
  if (inputs.norm) {
    load_eight(inputs.norm, at, inputs.width, weights);
    FD_UNROLL for (int i = 0; i < 8; ++i) {
      squares += x[i] * x[i];
      x[i] *= weights[i] * scale;
    }
  }
  return {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7])};
}

__device__ __forceinline__ float norm_scale(const Inputs& inputs, float squares) {
  return inputs.norm ? rsqrtf(squares / inputs.width + inputs.epsilon) : 1;
}

// A block takes 16 weight rows: 16 outputs, or 8 gate rows and their 8 up rows. Its warps share out the
// inputs. Weights go straight from memory to the tensor cores, 16 bytes a lane: the order of k does not
// matter as long as weights and inputs agree on it. The norm's scale is applied to the finished sums.
__global__ void __launch_bounds__(kWarps* kWarp)
    multiply_few(Inputs inputs, Matrix weight, float* out, int out_width, Write write) {
  __shared__ float partial_sums[kWarps][16][kFewRows];
  __shared__ float partial_squares[kWarps][kFewRows];
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const bool gated = write == Write::kGated;
  const int first = blockIdx.x * (gated ? 8 : 16), last = weight.outputs - 1;
  const Bf16* upper = weight.row(gated ? gate_column(first + g) : min(first + g, last));
  const Bf16* lower = weight.row(gated ? gate_column(first + g) + kGateRun : min(first + g + 8, last));
  const float* row = g < inputs.count ? inputs.row(g) : nullptr;

  float sums[4] = {}, squares = 0;
  constexpr int kRun = kLoadsInFlight * kRowUnit;
  for (int start = warp * kRun; start < weight.stride; start += kWarps * kRun) {
    uint4 above[kLoadsInFlight], below[kLoadsInFlight], x[kLoadsInFlight];
    FD_UNROLL for (int i = 0; i < kLoadsInFlight; ++i) {
      const int at = start + i * kRowUnit + 8 * t;
      above[i] = at < weight.stride ? load_once(upper + at) : uint4{};
      below[i] = at < weight.stride ? load_once(lower + at) : uint4{};
    }
    FD_UNROLL for (int i = 0; i < kLoadsInFlight; ++i) {
      x[i] = row ? read_inputs(inputs, row, start + i * kRowUnit + 8 * t, 1, squares) : uint4{};
    }
    FD_UNROLL for (int i = 0; i < kLoadsInFlight; ++i) {
      mma(sums, {above[i].x, below[i].x, above[i].y, below[i].y}, x[i].x, x[i].y);
      mma(sums, {above[i].z, below[i].z, above[i].w, below[i].w}, x[i].z, x[i].w);
    }
  }
  squares = reduce_lanes<4>(squares, Sum());
  if (t == 0) partial_squares[warp][g] = squares;
  FD_UNROLL for (int i = 0; i < 4; ++i) partial_sums[warp][g + i / 2 * 8][2 * t + i % 2] = sums[i];
  __syncthreads();

  const int column = threadIdx.x % 16, token = threadIdx.x / 16;
  if (token >= inputs.count || first + column >= out_width || (gated && column >= 8)) return;
  float sum = 0, up = 0, all_squares = 0;
  FD_UNROLL for (int i = 0; i < kWarps; ++i) {
    sum += partial_sums[i][column][token];
    up += partial_sums[i][column | 8][token];
    all_squares += partial_squares[i][token];
  }
  const float scale = norm_scale(inputs, all_squares);
  float& result = out[int64_t(token) * out_width + first + column];
  result = gated ? gate(sum * scale, up * scale) : write == Write::kAdd ? result + sum * scale : sum * scale;
}

// One block a row: RMSNorm if asked for, then bf16.
__global__ void stage_inputs(Inputs inputs, Bf16* staged) {
  const float* row = inputs.row(blockIdx.x);
  const int stride = padded(inputs.width);
  float squares = 0;
  if (inputs.norm) {
    for (int i = threadIdx.x; i < inputs.width; i += blockDim.x) squares += row[i] * row[i];
    squares = reduce_block(squares, Sum());
  }
  const float scale = norm_scale(inputs, squares);
  for (int at = 8 * threadIdx.x; at < stride; at += 8 * blockDim.x) {
    *reinterpret_cast<uint4*>(staged + int64_t(blockIdx.x) * stride + at) =
        read_inputs(inputs, row, at, scale, squares);
  }
}

__device__ __forceinline__ uint32_t gate_pair(uint32_t gates, uint32_t ups) {
  return pack_bf16(gate(widen(gates), widen(ups)), gate(widen(gates >> 16), widen(ups >> 16)));
}

// Each thread makes eight of the staged inputs of the down projection.
__global__ void apply_gate(const Bf16* gate_up, Bf16* staged, int stride) {
  const int at = 8 * (blockIdx.y * blockDim.x + threadIdx.x);
  if (at >= stride) return;
  const Bf16* from = gate_up + int64_t(blockIdx.x) * 2 * stride + gate_column(at);
  const uint4 gates = load_once(from), ups = load_once(from + kGateRun);
  *reinterpret_cast<uint4*>(staged + int64_t(blockIdx.x) * stride + at) = {
      gate_pair(gates.x, ups.x), gate_pair(gates.y, ups.y), gate_pair(gates.z, ups.z),
      gate_pair(gates.w, ups.w)};
}

const Bf16* stage(const Inputs& inputs, cudaStream_t stream) {
  static Scratch<Bf16> scratch;
  Bf16* staged = scratch.get(size_t(inputs.count) * padded(inputs.width));
  launch(stage_inputs, inputs.count, 256, stream, inputs, staged);
  return staged;
}

}  // namespace

void multiply(const Inputs& inputs, const Weight& weight, float* out, Write write, cudaStream_t stream) {
  const Matrix matrix(weight);
  if (inputs.count <= kFewRows) {
    launch(multiply_few, ceil_div(matrix.outputs, 16), kWarps * kWarp, stream, inputs, matrix, out,
           matrix.outputs, write);
  } else {
    multiply_many(stage(inputs, stream), inputs.count, matrix, out, false, write == Write::kAdd, stream);
  }
}

void run(const AddProjection& op, cudaStream_t stream) {
  multiply({op.input.data, op.count, op.projection.inputs}, op.projection, op.hidden.data, Write::kAdd,
           stream);
}

void run(const AddGatedMlp& op, cudaStream_t stream) {
  static_assert(kRowUnit == kGateRun, "the gate's padding is the down projection's");
  const Inputs inputs{op.hidden.data, op.count, op.gate_up.inputs, op.norm.data, op.epsilon};
  const Matrix gate_up(op.gate_up), down(op.down);
  if (op.count <= kFewRows) {
    static Scratch<float> scratch;
    const int inner = op.down.inputs;
    float* gated = scratch.get(size_t(op.count) * inner);
    launch(multiply_few, ceil_div(inner, 8), kWarps * kWarp, stream, inputs, gate_up, gated, inner,
           Write::kGated);
    return multiply({gated, op.count, inner}, op.down, op.hidden.data, Write::kAdd, stream);
  }
  static Scratch<Bf16> factor_scratch, gated_scratch;
  Bf16* factors = factor_scratch.get(size_t(op.count) * gate_up.outputs);
  Bf16* gated = gated_scratch.get(size_t(op.count) * down.stride);
  multiply_many(stage(inputs, stream), op.count, gate_up, factors, true, false, stream);
  launch(apply_gate, dim3(op.count, ceil_div(down.stride, 8 * 256)), 256, stream, factors, gated,
         down.stride);
  multiply_many(gated, op.count, down, op.hidden.data, false, true, stream);
}

void run(const Logits& op, cudaStream_t stream) {
  const Inputs inputs{op.hidden.data, op.picks.count, op.head.inputs,
                      op.norm.data,   op.epsilon,     op.picks.data};
  multiply(inputs, op.head, op.logits.data, Write::kReplace, stream);
}

}  // namespace fd::cuda
