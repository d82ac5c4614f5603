// Activations as a quantized product reads them. Each group of a row is transformed and rounded to 8 bits.
//
// A target that has_short_sums() keeps two 16-bit sums for each column, one for each pair of a step's inputs,
// and widens them after each run of steps. They may wrap around on the way. What keeps their final values in
// range is the inputs' scale, which also bounds the total size of the inputs that go into one sum.
#pragma once

#include "quantized_matrix.h"
#include "staged_inputs.h"

constexpr int runs_in_group(int bits) { return has_short_sums(bits) ? 2 : 1; }

// Takes the place of the staged inputs that it was made from.
struct InputGroup {
  int8_t levels[kGroup];
  float scale;
  int32_t biases[2];  // what each run's sums start from, to cancel level_bias()
};
static_assert(sizeof(InputGroup) <= kGroup * sizeof(Input) && kChunkInputs % kGroup == 0);

template <int Distance>
FD_INLINE Floats partners_of(Floats values) {
  return swap_lanes<Distance>(values, std::make_index_sequence<kLanes>());
}

template <int Distance = kLanes / 2>
FD_INLINE Floats hadamard_across_lanes(Floats values) {
  if constexpr (Distance == 0) {
    return values;
  } else {
    return hadamard_across_lanes<Distance / 2>(partners_of<Distance>(values) +
                                               ((lane_numbers() & Distance) != 0 ? -values : values));
  }
}

// Lanes 0 and 2 get the totals of the lanes that go into the first and the second short sum.
template <int Distance = kLanes / 2>
FD_INLINE Floats total_by_pair(Floats values) {
  if constexpr (Distance == 2) {
    return values + partners_of<1>(values);
  } else {
    return total_by_pair<Distance / 2>(values + partners_of<Distance>(values));
  }
}

template <int Bits>
inline void quantize_row(const StagedInputs& staged, int row, int width) {
  constexpr int kRuns = runs_in_group(Bits), kVectors = kGroup / kLanes / kRuns;
  // Rounding may add a half to each of a sum's inputs.
  constexpr float kMostInSum = INT16_MAX / level_of(15, kTopLevel) - kGroup / kRuns / 4 - 1;
  for (int first = 0; first < width; first += kGroup) {
    Input* inputs = staged.at(row, first);
    Floats values[kGroup / kLanes], peaks{};
    FD_UNROLL for (int v = 0; v < kGroup / kLanes; ++v) {
      const Ints at = lane_numbers() + (first + v * kLanes);
      values[v] = hadamard_across_lanes(at < width ? load_inputs(inputs + v * kLanes) : Floats{});
    }
    hadamard(values);
    FD_UNROLL for (int run = 0; run < kRuns; ++run) {
      Floats sizes{};
      FD_UNROLL for (int v = run * kVectors; v < (run + 1) * kVectors; ++v) {
        const Floats size = larger(values[v], -values[v]);
        peaks = larger(peaks, size), sizes += size;
      }
      if (has_short_sums(Bits)) peaks = larger(peaks, total_by_pair(sizes) * (127 / kMostInSum));
    }
    const float peak = std::max(max_of(peaks), 1e-30f), gain = 127 / peak;
    InputGroup group{{}, peak / 127, {}};
    FD_UNROLL for (int run = 0; run < kRuns; ++run) {
      Floats sums{};
      FD_UNROLL for (int v = run * kVectors; v < (run + 1) * kVectors; ++v) {
        const Floats levels = nearest_integer(values[v] * gain);
        sums += levels;
        store(group.levels + v * kLanes,
              __builtin_convertvector(__builtin_convertvector(levels, Ints), VectorOf<int8_t, kLanes>::Type));
      }
      sums *= float(-level_bias(Bits));
      const Words pairs = Words(__builtin_convertvector(total_by_pair(sums), Ints));
      group.biases[run] = has_short_sums(Bits) ? (pairs[0] & 0xffff) | pairs[2] << 16 : pairs[0] + pairs[2];
    }
    store(inputs, group);
  }
}
