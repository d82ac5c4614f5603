// What every kernel file shares: launching, scratch memory and reductions.
#pragma once

#include <algorithm>
#include <cmath>
#include <map>

#include "../common/targets.h"
#include "platform.cuh"

namespace fd::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <auto Attribute>
int device_attribute() {
  static const int value = [] {
    int device, found;
    check(cudaGetDevice(&device));
    check(cudaDeviceGetAttribute(&found, Attribute, device));
    return found;
  }();
  return value;
}

inline int most_shared_bytes() { return device_attribute<cudaDevAttrMaxSharedMemoryPerBlockOptin>(); }
inline int multiprocessors() { return device_attribute<cudaDevAttrMultiProcessorCount>(); }

template <class... Parameters, class... Values>
void launch(void (*kernel)(Parameters...), dim3 grid, int threads, cudaStream_t stream,
            const Values&... values) {
  check(start_kernel(kernel, grid, threads, 0, false, stream, values...));
}

template <class... Parameters, class... Values>
void launch_with_shared(void (*kernel)(Parameters...), dim3 grid, int threads, int shared_bytes, bool early,
                        cudaStream_t stream, const Values&... values) {
  static std::map<const void*, int> allowed_bytes;
  if (int& allowed = allowed_bytes.try_emplace(reinterpret_cast<const void*>(kernel), -1).first->second;
      allowed < shared_bytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, allowed = shared_bytes));
    // Kernels can share a multiprocessor only if they split its memory alike between cache and shared.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared));
  }
  check(start_kernel(kernel, grid, threads, shared_bytes, early, stream, values...));
}

// From Hopper on, this kernel starts while those before it run, so memory stays busy between them. Until it
// calls take_turn(), it may read only weights and what the host uploaded, and write nothing.
template <class... Parameters, class... Values>
void launch_early(void (*kernel)(Parameters...), dim3 grid, int threads, int shared_bytes,
                  cudaStream_t stream, const Values&... values) {
  const bool early = device_attribute<cudaDevAttrComputeCapabilityMajor>() >= 9;
  launch_with_shared(kernel, grid, threads, shared_bytes, early, stream, values...);
}

__device__ __forceinline__ void take_turn() {
  let_next_kernel_start();
  await_last_kernel();
}

// Calls start(the next of the sizes that kernels are compiled for, as a constant).
template <class Start>
void with_head_size(int size, Start start) {
  if (size <= 64) return start(std::integral_constant<int, 64>());
  size <= 128 ? start(std::integral_constant<int, 128>()) : start(std::integral_constant<int, 256>());
}

// Device memory that only grows. An outgrown allocation is kept, because a graph may still point at it.
template <class T>
class Scratch {
 public:
  T* get(size_t count) {
    if (count > count_) {
      const size_t larger = std::max(count, 2 * count_);
      check(cudaMalloc(&data_, larger * sizeof(T)));
      count_ = larger;
    }
    fence_off(data_, count * sizeof(T), count_ * sizeof(T));
    return static_cast<T*>(data_);
  }

 private:
  void* data_ = nullptr;
  size_t count_ = 0;
};

__device__ __forceinline__ float widen(Bf16 value) { return __uint_as_float(uint32_t(value) << 16); }
__device__ __forceinline__ Bf16 narrow(float value) { return pack_bf16(value, 0); }

__device__ __forceinline__ float silu(float x) { return x / (1 + __expf(-x)); }

// Over each aligned run of Lanes lanes; every lane gets the result.
template <int Lanes, class T, class Combine>
__device__ __forceinline__ T reduce_lanes(T value, Combine combine) {
  FD_UNROLL for (int distance = Lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Every thread must call it, and every thread gets the same result.
template <class T, class Combine>
__device__ T reduce_block(T value, Combine combine) {
  __shared__ T of_warp[kWarp];
  value = reduce_lanes<kWarp>(value, combine);
  __syncthreads();
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, of_warp[warp]);
  return value;
}

struct Sum {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Largest {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return b > a ? b : a;
  }
};

int64_t run(const Pack& op, cudaStream_t stream);
void run(const Embed& op, cudaStream_t stream);
void run(const Rotation& op, cudaStream_t stream);
void run(const ProjectQkv& op, cudaStream_t stream);
void run(const Attend& op, cudaStream_t stream);
void run(const Project& op, cudaStream_t stream);
void run(const DeltaRule& op, cudaStream_t stream);
void run(const Gate& op, cudaStream_t stream);
void run(const KeepHidden& op, cudaStream_t stream);
void run(const RecallHidden& op, cudaStream_t stream);
void run(const LayerNorm& op, cudaStream_t stream);
void run(const AddBias& op, cudaStream_t stream);
void run(const AddGatedMlp& op, cudaStream_t stream);
void run(const AddExperts& op, cudaStream_t stream);
void run(const Logits& op, cudaStream_t stream);
void run(const WriteDrafts& op, cudaStream_t stream);
void run(const Sample& op, cudaStream_t stream);
void run(const PostProcessNormal& op, cudaStream_t stream);
void run(const Score& op, cudaStream_t stream);

}  // namespace fd::cuda
