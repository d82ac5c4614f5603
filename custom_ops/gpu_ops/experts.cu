// A mixture of experts, with no round trip to the host, so that it can be in a graph. There are blocks for as
// many experts as could be chosen, and only the chosen ones' weights are read.
#include "../common/routing.h"
#include "few_rows.cuh"
#include "many_rows.cuh"

namespace fd::cuda {
namespace {

// Blocks share out the rows of an expert that has more than its share.
constexpr int kRowLanes = 4;
constexpr int kScoreWarps = 4;
constexpr int kScoreRows = 4;

// A seat is one of a row's choices: row * taken + place. An expert's lists have room for every row.
struct Routes {
  Choice* choices;  // by seat
  int* counts;      // by expert
  int* busy_count;  // by bank: how many of its experts were chosen
  int* busy;        // and which, from the bank's first place on
  Pick* rows;       // [expert][index].row is the row
  Pick* seats;      // and here the seat
};

// A warp scores one expert for several rows, so that they share a read of its gate. `logits` is
// [row][expert].
__global__ void __launch_bounds__(kScoreWarps* kWarp)
    score_experts(AddExperts op, ExpertBank bank, Table<float> logits) {
  const int expert = blockIdx.y * kScoreWarps + threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  const int first = blockIdx.x * kScoreRows, count = min(kScoreRows, op.count - first);
  if (expert >= bank.gates.count) return;
  float sums[kScoreRows] = {};
  FD_UNROLL_BY(8) for (int i = lane; i < op.hidden.width; i += kWarp) {
    const float gate = op.norm.data[i] * bank.gates.row(expert)[i];
    FD_UNROLL for (int n = 0; n < kScoreRows; ++n) sums[n] +=
        gate * op.hidden.row(first + min(n, count - 1))[i];
  }
  FD_UNROLL for (int n = 0; n < kScoreRows; ++n) {
    if (n >= count) break;
    const float sum = reduce_lanes<kWarp>(sums[n], Sum());
    if (lane == 0 && op.bank_of(first + n).first == bank.first) logits.row(first + n)[expert] = sum;
  }
}

struct OneWarp {
  static constexpr int kSize = kWarp;

  __device__ int rank() const { return threadIdx.x; }
  __device__ float largest(float mine) const { return reduce_lanes<kWarp>(mine, Largest()); }
  __device__ float sum(float mine) const { return reduce_lanes<kWarp>(mine, Sum()); }
  __device__ void synchronize() const { __syncwarp(); }
};

__global__ void route(AddExperts op, Table<float> unscaled, Routes routes) {
  __shared__ float logits[kMaxExperts], scores[kMaxExperts];
  const int row = blockIdx.x, width = op.hidden.width;
  const float* hidden = op.hidden.row(row);
  const ExpertBank bank = op.bank_of(row);
  float squares = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) squares += hidden[i] * hidden[i];
  const float scale = rsqrtf(reduce_block(squares, Sum()) / width + op.epsilon);
  for (int e = threadIdx.x; e < bank.gates.count; e += blockDim.x) logits[e] = unscaled.row(row)[e] * scale;
  __syncthreads();
  if (threadIdx.x < kWarp)
    choose_experts(op, bank, logits, scores, routes.choices + row * op.taken, OneWarp());
  __syncthreads();
  for (int seat = row * op.taken + threadIdx.x; seat < (row + 1) * op.taken; seat += blockDim.x) {
    const int expert = routes.choices[seat].expert, index = atomicAdd(routes.counts + expert, 1);
    routes.rows[expert * op.count + index].row = row, routes.seats[expert * op.count + index].row = seat;
    const bool vision = expert >= op.text.experts;
    if (index == 0) routes.busy[vision * op.text.experts + atomicAdd(routes.busy_count + vision, 1)] = expert;
  }
}

// One bank's gate and up, or its down.
struct ExpertProduct {
  Inputs inputs;
  Matrix weight;
  Routes routes;
  int first_expert, experts, capacity;
  float* out;  // by seat
  int out_width;
  bool gated;

  // Calls multiply(inputs, weight, emit) for this block's share of its expert's rows, `rows` at a time.
  template <class Multiply>
  __device__ __forceinline__ void for_rows(int rows, Multiply multiply) const {
    if (int(blockIdx.z) >= routes.busy_count[first_expert > 0]) return;
    const int expert = routes.busy[first_expert + blockIdx.z];
    const Pick* seats = routes.seats + expert * capacity;
    Inputs own = inputs;
    own.picks = gated ? routes.rows + expert * capacity : seats, own.count = routes.counts[expert];
    for (int first = blockIdx.x * rows; first < own.count; first += gridDim.x * rows) {
      multiply(own.from(first, rows), weight.part(expert - first_expert, experts),
               [&](int token, int column, float value) {
                 out[int64_t(seats[first + token].row) * out_width + column] = value;
               });
      __syncthreads();
    }
  }
};

template <int Bits>
__global__ void __launch_bounds__(kFewThreads, kFewBlocks)
    multiply_few_by_experts(ExpertProduct product, FewRowsPlan plan) {
  product.for_rows(plan.rows, [&](const Inputs& inputs, const Matrix& weight, auto emit) {
    multiply_outputs<Bits>(inputs, weight, plan, product.out_width, emit);
  });
}

__global__ void __launch_bounds__(kManyThreads) multiply_many_by_experts(ExpertProduct product) {
  product.for_rows(kManyRows, [&](const Inputs& inputs, const Matrix& weight, auto emit) {
    multiply_gathered(inputs, weight, blockIdx.y, product.out_width, product.gated, emit);
  });
}

void multiply_by_experts(ExpertProduct product, int seats, cudaStream_t stream) {
  const int busy = std::min(seats, product.experts), outputs = product.weight.outputs / product.experts;
  if (product.weight.bits == 16 && product.capacity > 2 * kFewRows) {
    const dim3 grid(std::min(ceil_div(product.capacity, kManyRows), kRowLanes),
                    ceil_div(outputs, kManyColumns), busy);
    product.inputs = stage(product.inputs, stream);
    return launch_with_shared(multiply_many_by_experts, grid, kManyThreads, kManySharedBytes, false, stream,
                              product);
  }
  plan_few_rows(product.capacity, product.weight, outputs, product.gated ? kGateRun : 8,
                [&](auto bits, FewRowsPlan plan) {
                  launch_with_shared(multiply_few_by_experts<bits.value>,
                                     dim3(1, plan.blocks(ceil_div(busy, kFewBlocks)), busy), kFewThreads,
                                     plan.shared_bytes, false, stream, product, plan);
                });
}

__global__ void combine(AddExperts op, Routes routes, const float* results) {
  const int row = blockIdx.x, i = blockIdx.y * blockDim.x + threadIdx.x;
  if (i >= op.hidden.width) return;
  float sum = 0;
  for (int seat = row * op.taken; seat < (row + 1) * op.taken; ++seat) {
    sum += routes.choices[seat].weight * results[int64_t(seat) * op.hidden.width + i];
  }
  op.hidden.row(row)[i] += sum;
}

// Writes the result of each seat that the bank's experts were given.
void run_bank(const AddExperts& op, const ExpertBank& bank, Routes routes, float* results,
              cudaStream_t stream) {
  static Scratch<float> scratch;
  const int width = op.hidden.width, inner = bank.down.inputs, seats = op.count * op.taken;
  float* gated = scratch.get(size_t(seats) * inner);
  const auto multiply = [&](const Inputs& inputs, const Weight& weight, float* out, int out_width) {
    multiply_by_experts(
        {inputs, Matrix(weight), routes, bank.first, bank.experts, op.count, out, out_width, out == gated},
        seats, stream);
  };
  multiply({op.hidden.data, op.count, width, op.norm.data, op.epsilon}, bank.gate_up, gated, inner);
  multiply({gated, seats, inner}, bank.down, results, width);
}

}  // namespace

void run(const AddExperts& op, cudaStream_t stream) {
  static Scratch<Choice> choices;
  static Scratch<int> count_scratch, busy;
  static Scratch<Pick> rows, seats;
  static Scratch<float> logit_scratch, result_scratch;
  const int width = op.hidden.width;
  const size_t all_seats = size_t(op.count) * op.taken, listed = size_t(op.count) * op.experts;
  int* counts = count_scratch.get(op.experts + 2);
  const Routes routes{choices.get(all_seats), counts,           counts + op.experts,
                      busy.get(op.experts),   rows.get(listed), seats.get(listed)};
  float* results = result_scratch.get(all_seats * width);
  check(cudaMemsetAsync(counts, 0, (op.experts + 2) * sizeof(int), stream));
  const Table<float> logits{logit_scratch.get(listed), op.count, op.experts};
  for (const ExpertBank& bank : {op.text, op.vision}) {
    const dim3 grid(ceil_div(op.count, kScoreRows), ceil_div(bank.gates.count, kScoreWarps));
    if (bank.experts) launch(score_experts, grid, kScoreWarps * kWarp, stream, op, bank, logits);
  }
  launch(route, op.count, 256, stream, op, logits, routes);
  run_bank(op, op.text, routes, results, stream);
  if (op.vision.experts) run_bank(op, op.vision, routes, results, stream);
  launch(combine, dim3(op.count, ceil_div(width, 256)), 256, stream, op, routes, results);
}

}  // namespace fd::cuda
