// From a quantized weight's codes to its levels.
#pragma once

#include "product.cuh"

namespace fd::cuda {

// Levels are stored with this added, which makes them unsigned.
constexpr int kLevelBias = 128;

FD_INLINE constexpr uint32_t four_levels(int first_code) {
  uint32_t bytes = 0;
  for (int i = 0; i < 4; ++i) bytes |= uint32_t(level_of(first_code + i) + kLevelBias) << 8 * i;
  return bytes;
}

// Of the four 4-bit codes in the low half of `codes`.
__device__ __forceinline__ uint32_t look_up_levels(uint32_t codes) {
  constexpr uint32_t k0 = four_levels(0), k4 = four_levels(4), k8 = four_levels(8), k12 = four_levels(12);
  return __byte_perm(__byte_perm(k0, k4, codes & 0x7777), __byte_perm(k8, k12, codes & 0x7777),
                     0x3210 | (codes & 0x8888) >> 1);
}

// A byte becomes the low bits of 2^23, which is cheaper than a conversion.
__device__ __forceinline__ float level_in(uint32_t levels, int index) {
  return __uint_as_float(__byte_perm(levels, 0x4b000000, 0x7440 + index)) - (0x1p23f + kLevelBias);
}

// Levels `index` and `index + 1` as bf16, which holds them exactly.
__device__ __forceinline__ uint32_t level_pair(uint32_t levels, int index) {
  return __byte_perm(__float_as_uint(level_in(levels, index)), __float_as_uint(level_in(levels, index + 1)),
                     0x7632);
}

}  // namespace fd::cuda
