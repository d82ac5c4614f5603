// All that the kernels need from CUDA beyond plain C++. emulator/ has a stand-in for it that runs on a CPU.
#pragma once

#ifndef __CUDACC__
#include "emulator/platform.h"
#else
#include <cuda_bf16.h>
#include <cuda_runtime.h>
#include <stdint.h>

#ifdef __CUDA_ARCH__
#define FD_PRAGMA(text) _Pragma(#text)
#else
#define FD_PRAGMA(text)
#endif
#define FD_OUT_OF_LINE __noinline__
#define FD_UNROLL FD_PRAGMA(unroll)
#define FD_UNROLL_BY(count) FD_PRAGMA(unroll count)

namespace fd::cuda {

// An `early` kernel may start while the one before it is running.
template <class... Parameters, class... Arguments>
cudaError_t start_kernel(void (*kernel)(Parameters...), dim3 grid, int threads, size_t shared_bytes,
                         bool early, cudaStream_t stream, const Arguments&... arguments) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{grid, dim3(threads), shared_bytes, stream, &overlap, early};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void await_last_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

__device__ __forceinline__ void* dynamic_shared() {
  extern __shared__ uint4 memory[];
  return memory;
}

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return pair.x | uint32_t(pair.y) << 16;
}

// Data that is read once should not push out what is read again.
__device__ __forceinline__ uint4 load_once(const void* from) {
  return __ldcs(static_cast<const uint4*>(from));
}

// sums += a x b on the tensor cores, for a 16x16 and a 16x8 bf16 matrix spread over the warp. With
// g = lane / 4 and t = lane % 4, each word holds two adjacent k:
//   a:    (row g, k 2t), (row g + 8, k 2t), (row g, k 2t + 8), (row g + 8, k 2t + 8)
//   b:    (k 2t, column g), (k 2t + 8, column g)
//   sums: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
__device__ __forceinline__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four 8x8 matrices from shared memory. Lane l gives the address of row l % 8 of matrix l / 8, and gets of
// each matrix (row g, columns 2t and 2t + 1), or with Transposed (rows 2t and 2t + 1, column g).
template <bool Transposed>
__device__ __forceinline__ void load_matrices(uint32_t (&words)[4], const void* row) {
  const uint32_t address = __cvta_generic_to_shared(row);
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }
}

// Starts a copy of 16 bytes to shared memory, or of zeros unless `real`. Data read `once` leaves the cache
// first.
__device__ __forceinline__ void copy_async(void* shared, const void* global, bool real, bool once = false) {
  const uint32_t address = __cvta_generic_to_shared(shared);
  if (once) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(address),
                 "l"(global), "r"(real ? 16 : 0), "l"(policy)
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(global),
                 "r"(real ? 16 : 0)
                 : "memory");
  }
}

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the last `Pending`.
template <int Pending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

}  // namespace fd::cuda
#endif
