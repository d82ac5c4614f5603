// A mixture of experts, with no round trip to the host, so that it can be in a graph. Every expert has
// blocks, and those of an expert that no row chose return without reading its weights.
#include "../common/routing.h"
#include "few_rows.cuh"

namespace fd::cuda {
namespace {

// A seat is one of a row's choices: row * taken + place. An expert's lists have room for every row.
struct Routes {
  Choice* choices;  // by seat
  int* counts;      // by expert
  Pick* rows;       // [expert][index].row is the row
  Pick* seats;      // and here the seat
};

__global__ void route(AddExperts op, Routes routes) {
  __shared__ float logits[kMaxExperts];
  const int row = blockIdx.x, width = op.hidden.width;
  const float* hidden = op.hidden.row(row);
  const ExpertBank bank = op.bank_of(row);
  float squares = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) squares += hidden[i] * hidden[i];
  const float scale = rsqrtf(reduce_block(squares, Sum()) / width + op.epsilon);
  for (int e = threadIdx.x / kWarp; e < bank.gates.count; e += blockDim.x / kWarp) {
    float sum = 0;
    for (int i = threadIdx.x % kWarp; i < width; i += kWarp)
      sum += hidden[i] * op.norm.data[i] * bank.gates.row(e)[i];
    sum = reduce_lanes<kWarp>(sum, Sum());
    if (threadIdx.x % kWarp == 0) logits[e] = sum * scale;
  }
  __syncthreads();
  if (threadIdx.x > 0) return;
  choose_experts(op, bank, logits, routes.choices + row * op.taken);
  for (int seat = row * op.taken; seat < (row + 1) * op.taken; ++seat) {
    const int expert = routes.choices[seat].expert,
              at = expert * op.count + atomicAdd(routes.counts + expert, 1);
    routes.rows[at].row = row, routes.seats[at].row = seat;
  }
}

// Each expert's rows, a few at a time, times its slice of `weight`. Results go to their seats.
__global__ void __launch_bounds__(kFewThreads)
    multiply_by_experts(Inputs inputs, Matrix weight, Routes routes, float* out, int out_width, bool gated) {
  const int expert = blockIdx.y, count = routes.counts[expert], capacity = inputs.count;
  weight.outputs /= gridDim.y;
  weight.data = weight.row(expert * weight.outputs);
  for (int first = 0; first < count; first += kFewRows) {
    const int at = expert * capacity + first;
    inputs.picks = (gated ? routes.rows : routes.seats) + at;
    inputs.count = min(kFewRows, count - first);
    multiply_tile(inputs, weight, out_width, gated, [&](int token, int column, float value) {
      out[int64_t(routes.seats[at + token].row) * out_width + column] = value;
    });
    __syncthreads();
  }
}

__global__ void combine(AddExperts op, Routes routes, const float* results) {
  const int row = blockIdx.x, i = blockIdx.y * blockDim.x + threadIdx.x;
  if (i >= op.hidden.width) return;
  float sum = 0;
  for (int seat = row * op.taken; seat < (row + 1) * op.taken; ++seat) {
    sum += routes.choices[seat].weight * results[seat * op.hidden.width + i];
  }
  op.hidden.row(row)[i] += sum;
}

// Writes the result of each seat that the bank's experts were given.
void run_bank(const AddExperts& op, const ExpertBank& bank, Routes routes, float* results,
              cudaStream_t stream) {
  static Scratch<float> scratch;
  const int width = op.hidden.width, inner = bank.down.inputs;
  float* gated = scratch.get(size_t(op.count) * op.taken * inner);
  routes.counts += bank.first, routes.rows += bank.first * op.count, routes.seats += bank.first * op.count;
  launch(multiply_by_experts, dim3(ceil_div(inner, 8), bank.experts), kFewThreads, stream,
         Inputs{op.hidden.data, op.count, width, op.norm.data, op.epsilon}, Matrix(bank.gate_up), routes,
         gated, inner, true);
  launch(multiply_by_experts, dim3(ceil_div(width, 16), bank.experts), kFewThreads, stream,
         Inputs{gated, op.count, inner}, Matrix(bank.down), routes, results, width, false);
}

}  // namespace

void run(const AddExperts& op, cudaStream_t stream) {
  static Scratch<Choice> choices;
  static Scratch<int> counts;
  static Scratch<Pick> rows, seats;
  static Scratch<float> result_scratch;
  const int width = op.hidden.width;
  const size_t all_seats = size_t(op.count) * op.taken, listed = size_t(op.count) * op.experts;
  const Routes routes{choices.get(all_seats), counts.get(op.experts), rows.get(listed), seats.get(listed)};
  float* results = result_scratch.get(all_seats * width);
  check(cudaMemsetAsync(routes.counts, 0, op.experts * sizeof(int), stream));
  launch(route, op.count, 256, stream, op, routes);
  run_bank(op, op.text, routes, results, stream);
  if (op.vision.experts) run_bank(op, op.vision, routes, results, stream);
  launch(combine, dim3(op.count, ceil_div(width, 256)), 256, stream, op, routes, results);
}

}  // namespace fd::cuda
