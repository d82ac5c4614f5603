// What all kernel code starts from.
#pragma once

#include <stdint.h>

// It is in the package so that an installed wheel can read it.
#include "../../fastdeploy_lite/layout.h"

#ifdef __CUDACC__
#define FD_INLINE __host__ __device__ __forceinline__
#else
#define FD_INLINE inline __attribute__((always_inline))
#endif

namespace fd {

using Bf16 = uint16_t;

FD_INLINE constexpr int ceil_div(int64_t value, int unit) { return (value + unit - 1) / unit; }

}  // namespace fd
