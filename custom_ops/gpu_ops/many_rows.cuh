// The product of gathered rows on the tensor cores, for experts, whose sizes only the device knows.
//
// A block of 2 x 2 warps takes 64 rows and 128 weight rows. A warp's 64 are a run of gates and its ups.
#pragma once

#include "product.cuh"

namespace fd::cuda {

constexpr int kManyRows = 64;
constexpr int kManyColumns = 128;
constexpr int kManyThreads = 4 * kWarp;
constexpr int kManyStages = 3;
constexpr int kSliceInputs = 64;

// The padding keeps rows in different banks.
struct Slice {
  Bf16 inputs[kManyRows][kSliceInputs + 8];
  Bf16 weights[kManyColumns][kSliceInputs + 8];
};
constexpr int kManySharedBytes = kManyStages * sizeof(Slice);

// For staged inputs and bf16 weights. Calls emit(token, output, value).
template <class Emit>
__device__ __forceinline__ void multiply_gathered(const Inputs& inputs, const Matrix& weight, int tile,
                                                  int out_width, bool gated, Emit emit) {
  constexpr int kPieces = kSliceInputs / 8, kRowsAtOnce = kManyThreads / kPieces;
  Slice* slices = static_cast<Slice*>(dynamic_shared());
  const int lane = threadIdx.x % kWarp, top = threadIdx.x / kWarp / 2 * 32,
            left = threadIdx.x / kWarp % 2 * 64;
  const int first_copied = threadIdx.x / kPieces, piece = threadIdx.x % kPieces * 8;
  const Bf16* rows[kManyRows / kRowsAtOnce];
  FD_UNROLL for (int i = 0; i < kManyRows / kRowsAtOnce; ++i) {
    rows[i] = inputs.staged +
              inputs.index_of(min(first_copied + i * kRowsAtOnce, inputs.count - 1)) * weight.stride;
  }
  const auto request = [&](int step) {
    Slice& slice = slices[step % kManyStages];
    const bool real = step * kSliceInputs + piece < weight.stride;
    const int at = real ? step * kSliceInputs + piece : 0;
    FD_UNROLL for (int i = 0; i < kManyColumns / kRowsAtOnce; ++i) {
      const int row = first_copied + i * kRowsAtOnce,
                output = min(tile * kManyColumns + row, weight.outputs - 1);
      copy_async(&slice.weights[row][piece], weight.row(output) + at * sizeof(Bf16), real);
      if (i < kManyRows / kRowsAtOnce) copy_async(&slice.inputs[row][piece], rows[i] + at, real);
    }
    end_copy_group();
  };
  FD_UNROLL for (int step = 0; step < kManyStages - 1; ++step) request(step);

  float sums[2][8][4] = {};
  for (int step = 0; step * kSliceInputs < weight.stride; ++step) {
    await_copies<kManyStages - 2>();
    __syncthreads();
    request(step + kManyStages - 1);
    const Slice& slice = slices[step % kManyStages];
    FD_UNROLL for (int k = 0; k < kSliceInputs; k += 16) {
      uint32_t x[2][4], w[4];
      FD_UNROLL for (int m = 0; m < 2; ++m)
          load_matrices<false>(x[m], &slice.inputs[top + 16 * m + lane % 16][k + lane / 16 * 8]);
      FD_UNROLL for (int n = 0; n < 8; n += 2) {
        load_matrices<false>(w,
                             &slice.weights[left + 8 * n + lane / 16 * 8 + lane % 8][k + lane / 8 % 2 * 8]);
        FD_UNROLL for (int m = 0; m < 2; ++m) mma(sums[m][n], x[m], w[0], w[1]),
            mma(sums[m][n + 1], x[m], w[2], w[3]);
      }
    }
  }
  await_copies<0>();

  FD_UNROLL for (int i = 0; i < 2 * 8 * 4; ++i) {
    const int m = i / 32, n = i / 4 % 8, token = top + 16 * m + i / 2 % 2 * 8 + lane / 4;
    const int output = (tile * kManyColumns + left) / (gated ? 2 : 1) + 8 * n + lane % 4 * 2 + i % 2;
    if (token >= inputs.count || output >= out_width || (gated && n >= 4)) continue;
    emit(token, output, gated ? gate(sums[m][n][i % 4], sums[m][n | 4][i % 4]) : sums[m][n][i % 4]);
  }
}

}  // namespace fd::cuda
