// The product of a few rows, which is bound by bytes, with the norm and the gate in the same pass.
//
// A block takes tiles of 16 weight rows, one after another, and its warps share out the inputs in runs. Each
// warp streams its weights through shared memory, starting before the kernel's turn, and keeps its runs of
// the activations there too: while memory is saturated, any load that must be waited for takes microseconds.
// The order of k does not matter as long as weights and inputs agree on it, so a lane takes adjacent bytes.
#pragma once

#include "inputs.cuh"
#include "levels.cuh"

namespace fd::cuda {

constexpr int kFewRows = 8;
constexpr int kFewWarps = 8;
constexpr int kFewThreads = kFewWarps * kWarp;
constexpr int kFewBlocks = 2;  // on a multiprocessor; one alone cannot issue instructions fast enough
constexpr int kTileRows = 16;
constexpr int kMostHeldBytes = 33 << 10;
constexpr int kHeldPadding = 32;  // keeps the rows that are read together in different banks

// A tile is two runs of 8 weight rows, whose results are wanted side by side. Rows come in spans, each
// followed by its partner. This is the first row of the upper run, and the lower is `span` further on.
FD_INLINE int upper_row(int tile, int span) { return tile * 8 / span * 2 * span + tile * 8 % span; }

// A warp's weights on their way, in pieces of 16 bytes. A run is four units, and a lane has a quarter of
// each.
template <int Bits>
struct WeightRing {
  static constexpr int kRun = 4 * (Bits == 16 ? kRowUnit : kGroup);
  static constexpr int kLap = kFewWarps * kRun;
  static constexpr int kPieces = kRun * Bits / 128;
  static constexpr int kStages = Bits == 4 ? 3 : 2;
  uint4 pieces[kStages][kTileRows][kPieces];
  uint4 scales[kStages][Bits == 16 ? 1 : kTileRows];  // of this run and its neighbour

  // The rows that are read together lie in different banks.
  __device__ __forceinline__ uint4& at(int stage, int row, int piece) {
    return pieces[stage][row][piece ^ (Bits == 4 ? row % 4 * 2 : row % 2 * 4)];
  }

  __device__ __forceinline__ void request(const Matrix& weight, int upper, int span, int stage, int start) {
    const int lane = threadIdx.x % kWarp, piece = lane % kPieces, offset = start / 8 * Bits + 16 * piece;
    const auto output = [&](int row) { return min(upper + row / 8 * span + row % 8, weight.outputs - 1); };
    const bool real = offset < weight.row_bytes();
    FD_UNROLL for (int first = 0; first < kTileRows; first += kWarp / kPieces) {
      const int row = first + lane / kPieces;
      copy_async(&at(stage, row, piece), weight.row(output(row)) + (real ? offset : 0), real, /*once=*/true);
    }
    if (Bits < 16 && lane < kTileRows) {
      copy_async(&scales[stage][lane], weight.row_scales(output(lane)) + start / (2 * kRun) * kScaleUnit,
                 true);
    }
  }

  // This lane's 16 levels of a group.
  __device__ __forceinline__ uint4 levels(int stage, int row, int group) {
    const int t = threadIdx.x % 4;
    if constexpr (Bits == 8) return at(stage, row, 4 * group + t);
    const uint2 codes = reinterpret_cast<const uint2*>(&at(stage, row, 2 * group + t / 2))[t % 2];
    return {look_up_levels(codes.x), look_up_levels(codes.x >> 16), look_up_levels(codes.y),
            look_up_levels(codes.y >> 16)};
  }

  // `x` is the run of the row that this lane's quad stands for.
  __device__ __forceinline__ void multiply(int stage, int start, const uint4* x, float (&sums)[4]) {
    const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
    FD_UNROLL for (int unit = 0; unit < 4; ++unit) {
      if constexpr (Bits == 16) {
        const uint4 above = at(stage, g, 4 * unit + t), below = at(stage, g + 8, 4 * unit + t),
                    eight = x[4 * unit + t];
        mma(sums, {above.x, below.x, above.y, below.y}, eight.x, eight.y);
        mma(sums, {above.z, below.z, above.w, below.w}, eight.z, eight.w);
      } else {
        const uint4 above = levels(stage, g, unit), below = levels(stage, g + 8, unit);
        const uint4 first = x[8 * unit + 2 * t], second = x[8 * unit + 2 * t + 1];
        float dots[4] = {};
        const auto add_four = [&](uint32_t upper, uint32_t lower, uint32_t b0, uint32_t b1) {
          mma(dots, {level_pair(upper, 0), level_pair(lower, 0), level_pair(upper, 2), level_pair(lower, 2)},
              b0, b1);
        };
        add_four(above.x, below.x, first.x, first.y);
        add_four(above.y, below.y, first.z, first.w);
        add_four(above.z, below.z, second.x, second.y);
        add_four(above.w, below.w, second.z, second.w);
        FD_UNROLL for (int i = 0; i < 4; ++i) {
          const Bf16* of_row = reinterpret_cast<const Bf16*>(&scales[stage][g + i / 2 * 8]);
          sums[i] += dots[i] * widen(of_row[start / kGroup % kScaleUnit + unit]);
        }
      }
    }
  }
};

template <int Bits>
struct FewRowsMemory {
  WeightRing<Bits> rings[kFewWarps];
  float sums[kFewWarps][kFewRows][kTileRows];
  float squares[kFewWarps][kFewRows];
  // Then the activations, as [row][held laps][warp][run] and padding.
};

// How a product is spread over blocks.
struct FewRowsPlan {
  int tiles;
  int span;
  int rows;       // that a block takes
  int held_laps;  // of activations at a time: all of them, if they fit
  int shared_bytes;

  // As few as take no more rounds than a full GPU would.
  int blocks(int sharers = 1) const {
    return ceil_div(tiles, ceil_div(tiles, ceil_div(multiprocessors() * kFewBlocks, sharers)));
  }
};

// Holds this warp's runs of some laps, through the norm's weights. Its scale is left for the finished sums.
template <int Bits>
__device__ __forceinline__ void hold_inputs(const Inputs& inputs, int first_lap, int laps, Bf16* held,
                                            int pitch, float* squares) {
  using Ring = WeightRing<Bits>;
  constexpr int kLanes = Ring::kRun / 8, kTogether = 4;  // lanes for a run; loads in flight
  const int lane = threadIdx.x % kWarp, offset = threadIdx.x / kWarp * Ring::kRun + lane % kLanes * 8;
  const int runs = inputs.count * laps;
  for (int first = 0; first < runs; first += kTogether * kWarp / kLanes) {
    float x[kTogether][8], sums[kTogether] = {};
    int rows[kTogether], places[kTogether];
    const float* sources[kTogether];
    FD_UNROLL for (int n = 0; n < kTogether; ++n) {
      const int run = min(first + n * kWarp / kLanes + lane / kLanes, runs - 1);
      rows[n] = run / laps, places[n] = (first_lap + run % laps) * Ring::kLap + offset;
      sources[n] = inputs.row(rows[n]);
    }
    read_inputs(inputs, sources, places, x, sums);
    FD_UNROLL for (int n = 0; n < kTogether; ++n) {
      const bool real = first + n * kWarp / kLanes + lane / kLanes < runs;
      if (Bits < 16) hadamard_over_lanes(x[n]);
      if (real)
        *reinterpret_cast<uint4*>(held + rows[n] * pitch + places[n] - first_lap * Ring::kLap) =
            pack_eight(x[n]);
      if (!inputs.norm) continue;
      const float sum = reduce_lanes<kLanes>(sums[n], Sum());
      FD_UNROLL for (int leader = 0; leader < kWarp; leader += kLanes) {
        if (real && lane == leader) squares[rows[n]] += sum;
        __syncwarp();
      }
    }
  }
  __syncwarp();
}

// The block takes every gridDim.y-th tile. Calls emit(token, upper row, its sum, the sum of its partner).
template <int Bits, class Emit>
__device__ __forceinline__ void multiply_rows(const Inputs& inputs, const Matrix& weight,
                                              const FewRowsPlan& plan, Emit emit) {
  using Ring = WeightRing<Bits>;
  auto& memory = *static_cast<FewRowsMemory<Bits>*>(dynamic_shared());
  Bf16* held = reinterpret_cast<Bf16*>(&memory + 1);
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const int laps = ceil_div(weight.stride, Ring::kLap), pitch = plan.held_laps * Ring::kLap + kHeldPadding;
  Ring& ring = memory.rings[warp];
  int next_tile = blockIdx.y, next_lap = 0;
  const auto request = [&](int stage) {
    const int start = next_lap * Ring::kLap + warp * Ring::kRun;
    if (next_tile < plan.tiles && start < weight.stride) {
      ring.request(weight, upper_row(next_tile, plan.span), plan.span, stage, start);
    }
    end_copy_group();
    if (++next_lap == laps) next_lap = 0, next_tile += gridDim.y;
  };
  for (int i = threadIdx.x * 8; inputs.norm && i < inputs.width; i += kFewThreads * 8)
    prefetch(inputs.norm + i);
  for (int stage = 0; stage < Ring::kStages; ++stage) request(stage);
  take_turn();

  for (int tile = blockIdx.y, stage = 0; tile < plan.tiles; tile += gridDim.y) {
    const bool holds_all = plan.held_laps == laps && tile > int(blockIdx.y);
    if (!holds_all && threadIdx.x % kWarp < kFewRows) memory.squares[warp][threadIdx.x % kWarp] = 0;
    __syncwarp();
    float sums[4] = {};
    for (int first = 0; first < laps; first += plan.held_laps) {
      const int count = min(plan.held_laps, laps - first);
      if (!holds_all) hold_inputs<Bits>(inputs, first, count, held, pitch, memory.squares[warp]);
      const Bf16* x = held + min(g, inputs.count - 1) * pitch + warp * Ring::kRun;
      for (int lap = first; lap < first + count;
           ++lap, x += Ring::kLap, stage = (stage + 1) % Ring::kStages) {
        const int start = lap * Ring::kLap + warp * Ring::kRun;
        await_copies<Ring::kStages - 1>();
        __syncwarp();
        if (start < weight.stride) ring.multiply(stage, start, reinterpret_cast<const uint4*>(x), sums);
        __syncwarp();
        request(stage);
      }
    }
    FD_UNROLL for (int i = 0; i < 4; ++i) memory.sums[warp][2 * t + i % 2][g + i / 2 * 8] = sums[i];
    __syncthreads();
    const int column = threadIdx.x % 8, token = threadIdx.x / 8;
    float upper = 0, lower = 0, squares = 0;
    if (token < inputs.count) {
      FD_UNROLL for (int i = 0; i < kFewWarps; ++i) {
        upper += memory.sums[i][token][column], lower += memory.sums[i][token][column + 8];
        squares += memory.squares[i][token];
      }
    }
    __syncthreads();
    const float scale = norm_scale(inputs, squares);
    if (token < inputs.count) emit(token, upper_row(tile, plan.span) + column, upper * scale, lower * scale);
  }
}

// For a span of 8, or of kGateRun if gated. Calls emit(token, output, value).
template <int Bits, class Emit>
__device__ __forceinline__ void multiply_outputs(const Inputs& inputs, const Matrix& weight,
                                                 const FewRowsPlan& plan, int out_width, Emit emit) {
  multiply_rows<Bits>(inputs, weight, plan, [&](int token, int row, float upper, float lower) {
    const bool gated = plan.span == kGateRun;
    const int first = gated ? row / (2 * kGateRun) * kGateRun + row % kGateRun : row;
    if (first < out_width) emit(token, first, gated ? gate(upper, lower) : upper);
    if (!gated && first + 8 < out_width) emit(token, first + 8, lower);
  });
}

// Calls start(the weight's bits as a constant, the plan).
template <class Start>
void plan_few_rows(int rows, const Matrix& weight, int outputs, int span, Start start) {
  const auto plan = [&](auto bits) {
    constexpr int kFixed = sizeof(FewRowsMemory<bits.value>), kLap = WeightRing<bits.value>::kLap;
    const int room = std::min(kMostHeldBytes, most_shared_bytes() - kFixed) / int(sizeof(Bf16));
    rows = std::min({rows, kFewRows, room / (kLap + kHeldPadding)});
    const int laps = std::min(ceil_div(weight.stride, kLap), (room / rows - kHeldPadding) / kLap);
    const int held_bytes = rows * (laps * kLap + kHeldPadding) * sizeof(Bf16);
    start(bits, FewRowsPlan{ceil_div(outputs, kTileRows), span, rows, laps, kFixed + held_bytes});
  };
  if (weight.bits == 16) plan(std::integral_constant<int, 16>());
  if (weight.bits == 8) plan(std::integral_constant<int, 8>());
  if (weight.bits == 4) plan(std::integral_constant<int, 4>());
}

}  // namespace fd::cuda
