// Products. A few rows are bound by bytes, and get one kernel that also does the norm, the gate and the
// residual. Many rows are bound by arithmetic, and go to cuBLASLt.
#include "few_rows.cuh"

namespace fd::cuda {
namespace {

constexpr int kThreads = 256;

// Blocks that take the same weights for other rows run together, so they share one read of memory.
template <int Bits>
__global__ void __launch_bounds__(kFewThreads, kFewBlocks)
    multiply_few(Inputs inputs, Matrix weight, FewRowsPlan plan, float* out, int out_width, Write write) {
  const int first = blockIdx.x * plan.rows;
  multiply_outputs<Bits>(inputs.from(first, plan.rows), weight, plan, out_width,
                         [&](int token, int column, float value) {
                           float* result = out + int64_t(first + token) * out_width + column;
                           if (write == Write::kAdd) {
                             atomicAdd(result, value);  // only so as not to wait for the old value
                           } else {
                             *result = value;
                           }
                         });
}

// Widening a quantized weight for cuBLASLt costs as much as several passes over it.
bool is_few(int rows, const Matrix& weight) { return rows <= (weight.bits == 16 ? kFewRows : 3 * kFewRows); }

void start_few(const Inputs& inputs, const Matrix& weight, float* out, int out_width, Write write,
               cudaStream_t stream) {
  plan_few_rows(inputs.count, weight, weight.outputs, write == Write::kGated ? kGateRun : 8,
                [&](auto bits, FewRowsPlan plan) {
                  launch_early(multiply_few<bits.value>,
                               dim3(ceil_div(inputs.count, plan.rows), plan.blocks()), kFewThreads,
                               plan.shared_bytes, stream, inputs, weight, plan, out, out_width, write);
                });
}

// A block takes one piece of a row. With a norm, it reads the whole row first.
__global__ void stage_inputs(Inputs inputs, Bf16* staged, int stride) {
  take_turn();
  const float* row = inputs.row(blockIdx.x);
  const int at = 8 * (blockIdx.y * kThreads + threadIdx.x);
  float x[1][8], unused[1][8], squares[1] = {};
  read_inputs<1>(inputs, {row}, {at}, x, squares);
  if (inputs.norm) {
    for (int other = 8 * threadIdx.x; other < stride; other += 8 * kThreads) {
      if (other != at) read_inputs<1>(inputs, {row}, {other}, unused, squares);
    }
    squares[0] = reduce_block(squares[0], Sum());
  }
  if (at >= stride) return;
  *reinterpret_cast<uint4*>(staged + int64_t(blockIdx.x) * stride + at) =
      pack_eight(x[0], norm_scale(inputs, squares[0]));
}

__device__ __forceinline__ uint32_t gate_pair(uint32_t gates, uint32_t ups) {
  return pack_bf16(gate(widen(gates), widen(ups)), gate(widen(gates >> 16), widen(ups >> 16)));
}

// Each thread makes eight of the staged inputs of the down projection.
__global__ void apply_gate(const Bf16* gate_up, Bf16* staged, int stride) {
  take_turn();
  const int at = 8 * (blockIdx.y * kThreads + threadIdx.x);
  if (at >= stride) return;
  const Bf16* from = gate_up + int64_t(blockIdx.x) * 2 * stride + upper_row(at / 8, kGateRun);
  const uint4 gates = load_once(from), ups = load_once(from + kGateRun);
  *reinterpret_cast<uint4*>(staged + int64_t(blockIdx.x) * stride + at) = {
      gate_pair(gates.x, ups.x), gate_pair(gates.y, ups.y), gate_pair(gates.z, ups.z),
      gate_pair(gates.w, ups.w)};
}

dim3 pieces_of(int rows, int stride) { return dim3(rows, ceil_div(stride, 8 * kThreads)); }

}  // namespace

Inputs stage(const Inputs& inputs, cudaStream_t stream) {
  static Scratch<Bf16> scratch;
  const int stride = padded(inputs.width);
  Bf16* staged = scratch.get(size_t(inputs.count) * stride);
  launch_early(stage_inputs, pieces_of(inputs.count, stride), kThreads, 0, stream, inputs, staged, stride);
  return {nullptr, inputs.count, inputs.width, nullptr, 0, nullptr, staged};
}

void multiply(const Inputs& inputs, const Weight& weight, float* out, Write write, cudaStream_t stream) {
  const Matrix matrix(weight);
  if (is_few(inputs.count, matrix)) return start_few(inputs, matrix, out, matrix.outputs, write, stream);
  const Matrix wide = widened(matrix, stream);
  multiply_many(stage(inputs, stream).staged, inputs.count, wide, out, false, write == Write::kAdd, stream);
}

void run(const Project& op, cudaStream_t stream) {
  multiply({op.input.data, op.count, op.projection.inputs, op.norm, op.epsilon}, op.projection,
           op.hidden.data, op.add ? Write::kAdd : Write::kReplace, stream);
}

void run(const AddGatedMlp& op, cudaStream_t stream) {
  static_assert(kRowUnit == kGateRun, "the gate's padding is the down projection's");
  const Inputs inputs{op.hidden.data, op.count, op.gate_up.inputs, op.norm.data, op.epsilon};
  const Matrix gate_up(op.gate_up);
  const int inner = op.down.inputs, stride = padded(inner);
  if (is_few(op.count, gate_up)) {
    static Scratch<float> scratch;
    float* gated = scratch.get(size_t(op.count) * inner);
    start_few(inputs, gate_up, gated, inner, Write::kGated, stream);
    return multiply({gated, op.count, inner}, op.down, op.hidden.data, Write::kAdd, stream);
  }
  static Scratch<Bf16> factor_scratch, gated_scratch;
  Bf16* factors = factor_scratch.get(size_t(op.count) * gate_up.outputs);
  Bf16* gated = gated_scratch.get(size_t(op.count) * stride);
  const Matrix wide = widened(gate_up, stream);
  multiply_many(stage(inputs, stream).staged, op.count, wide, factors, true, false, stream);
  launch_early(apply_gate, pieces_of(op.count, stride), kThreads, 0, stream, factors, gated, stride);
  multiply_many(gated, op.count, widened(Matrix(op.down), stream), op.hidden.data, false, true, stream);
}

void run(const Logits& op, cudaStream_t stream) {
  const Inputs inputs{op.hidden.data, op.picks.count, op.head.inputs,
                      op.norm.data,   op.epsilon,     op.picks.data};
  multiply(inputs, op.head, op.logits.data, Write::kReplace, stream);
}

}  // namespace fd::cuda
