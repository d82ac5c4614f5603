// The inner loop of every product.
//
// Output columns lie across the lanes and inputs are broadcast, so nothing is ever summed across a vector:
// each output is one chain of additions in input order. That order is the same for any tile shape, which is
// what makes a reply independent of its batch.
#pragma once

#include "vector_math.h"

// out[row][:] = (resume ? out[row][:] : 0) + inputs[row][:2 * steps] x weights.
// fetch(step, words) gives the weights of inputs 2 * step and 2 * step + 1. Where that is `Crowded`, it
// leaves no register for a constant.
template <int Rows, int Vectors, bool Crowded = Rows == kTileRows, class Fetch>
FD_INLINE void multiply_tile(const Input* inputs, int input_stride, int steps, float* out, int out_stride,
                             bool resume, Fetch fetch) {
  Floats sums[Rows][Vectors];
  FD_UNROLL for (int row = 0; row < Rows; ++row) {
    FD_UNROLL for (int v = 0; v < Vectors; ++v) {
      sums[row][v] = resume ? load_floats(out + row * out_stride + v * kLanes) : Floats{};
    }
  }
  for (int64_t step = 0; step < steps; ++step) {
    Words weights[Vectors];
    fetch(step, weights);
    FD_UNROLL for (int pass = 0; pass < kPasses; ++pass) {
      FD_UNROLL for (int row = 0; row < Rows; ++row) {
        FD_UNROLL for (int v = 0; v < Vectors; ++v) {
          sums[row][v] =
              multiply_add<Crowded>(sums[row][v], weights[v], inputs + row * input_stride + 2 * step, pass);
        }
      }
    }
  }
  FD_UNROLL for (int row = 0; row < Rows; ++row) {
    FD_UNROLL for (int v = 0; v < Vectors; ++v) store(out + row * out_stride + v * kLanes, sums[row][v]);
  }
}

// Calls use(n) with n as a compile-time constant from 1 to Most.
template <int Most, class Use>
FD_INLINE void with_constant(int n, Use use) {
  if constexpr (Most > 1) {
    if (n < Most) return with_constant<Most - 1>(n, use);
  }
  use(std::integral_constant<int, Most>());
}

// Calls tile(first_row, rows as a constant) over rows [first, end). The last two tiles share their rows
// evenly, because a tile of one or two rows waits on its own additions.
template <int Most = kTileRows, class Tile>
FD_INLINE void for_each_row_tile(int first, int end, Tile tile) {
  while (first < end) {
    const int left = end - first;
    const int rows = left <= Most ? left : std::min(Most, (left + 1) / 2);
    with_constant<Most>(rows, [&](auto constant) FD_ALWAYS { tile(first, constant); });
    first += rows;
  }
}

FD_INLINE void prefetch_near(const void* address) { __builtin_prefetch(address, 0, 3); }
FD_INLINE void prefetch_far(const void* address) { __builtin_prefetch(address, 0, 2); }
