// Products. A few rows are bound by bytes, and get one kernel that also does the norm, the gate and the
// residual. Many rows are bound by arithmetic, and go to cuBLASLt.
#include "few_rows.cuh"

namespace fd::cuda {
namespace {

__global__ void __launch_bounds__(kFewThreads)
    multiply_few(Inputs inputs, Matrix weight, float* out, int out_width, Write write) {
  multiply_tile(inputs, weight, out_width, write == Write::kGated, [&](int token, int column, float value) {
    float& result = out[int64_t(token) * out_width + column];
    result = write == Write::kAdd ? result + value : value;
  });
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
    launch(multiply_few, ceil_div(matrix.outputs, 16), kFewThreads, stream, inputs, matrix, out,
           matrix.outputs, write);
  } else {
    multiply_many(stage(inputs, stream), inputs.count, matrix, out, false, write == Write::kAdd, stream);
  }
}

void run(const Project& op, cudaStream_t stream) {
  multiply({op.input.data, op.count, op.projection.inputs}, op.projection, op.hidden.data,
           op.add ? Write::kAdd : Write::kReplace, stream);
}

void run(const AddGatedMlp& op, cudaStream_t stream) {
  static_assert(kRowUnit == kGateRun, "the gate's padding is the down projection's");
  const Inputs inputs{op.hidden.data, op.count, op.gate_up.inputs, op.norm.data, op.epsilon};
  const Matrix gate_up(op.gate_up), down(op.down);
  if (op.count <= kFewRows) {
    static Scratch<float> scratch;
    const int inner = op.down.inputs;
    float* gated = scratch.get(size_t(op.count) * inner);
    launch(multiply_few, ceil_div(inner, 8), kFewThreads, stream, inputs, gate_up, gated, inner,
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
