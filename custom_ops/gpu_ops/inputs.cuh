// Reading fp32 activations, eight at a time, through the norm's weights.
#pragma once

#include "product.cuh"

namespace fd::cuda {

// Zeros from `width` on. In `Whole` eights, an address is clamped and not branched on.
template <bool Whole>
__device__ __forceinline__ void load_eight(const float* row, int at, int width, float (&values)[8]) {
  if constexpr (Whole) {
    FD_UNROLL for (int i = 0; i < 8; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(row + min(at, width - 8) + i);
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
    FD_UNROLL for (float& value : values) value = at < width ? value : 0;
  } else {
    FD_UNROLL for (int i = 0; i < 8; ++i) values[i] = at + i < width ? row[at + i] : 0;
  }
}

// Eight inputs from each of some places, whose squares are added to `squares` if there is a norm. The
// branches are outside the loop, so that all the loads fly together.
template <int Count>
__device__ __forceinline__ void read_inputs(const Inputs& inputs, const float* const (&rows)[Count],
                                            const int (&places)[Count], float (&x)[Count][8],
                                            float (&squares)[Count]) {
  const auto read = [&](auto whole, auto normed) {
    FD_UNROLL for (int n = 0; n < Count; ++n) {
      load_eight<whole.value>(rows[n], places[n], inputs.width, x[n]);
      if constexpr (normed.value) {
        float weights[8];
        load_eight<whole.value>(inputs.norm, places[n], inputs.width, weights);
        FD_UNROLL for (int i = 0; i < 8; ++i) squares[n] += x[n][i] * x[n][i], x[n][i] *= weights[i];
      }
    }
  };
  const std::true_type yes;
  const std::false_type no;
  if (inputs.width % 8 == 0) {
    inputs.norm ? read(yes, yes) : read(yes, no);
  } else {
    inputs.norm ? read(no, yes) : read(no, no);
  }
}

__device__ __forceinline__ float norm_scale(const Inputs& inputs, float squares) {
  return inputs.norm ? rsqrtf(squares / inputs.width + inputs.epsilon) : 1;
}

__device__ __forceinline__ uint4 pack_eight(const float (&x)[8], float scale = 1) {
  return {pack_bf16(x[0] * scale, x[1] * scale), pack_bf16(x[2] * scale, x[3] * scale),
          pack_bf16(x[4] * scale, x[5] * scale), pack_bf16(x[6] * scale, x[7] * scale)};
}

// Of a group that eight adjacent lanes hold. The whole warp must call it.
__device__ __forceinline__ void hadamard_over_lanes(float (&x)[8]) {
  hadamard(x);
  FD_UNROLL for (int distance = 1; distance < kGroup / 8; distance *= 2) {
    const float sign = threadIdx.x & distance ? -1 : 1;
    FD_UNROLL for (float& value : x) value = __shfl_xor_sync(kAllLanes, value, distance) + sign * value;
  }
}

}  // namespace fd::cuda
