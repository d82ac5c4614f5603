// Runs the CUDA kernels on a CPU, so that their logic is tested where there is no GPU. Only tests build it.
//
// Blocks run one after another, and a block's threads are coroutines that switch at barriers. That checks
// indexing, masking, fragment layouts, graph capture and races in shared memory. It says nothing of speed, of
// cuBLASLt, of races in global memory, or of host code that reads device memory.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include <algorithm>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __forceinline__ inline
#define FD_OUT_OF_LINE
#define __launch_bounds__(...)
#define __shared__ static
#define FD_UNROLL
#define FD_UNROLL_BY(count)

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

using cudaStream_t = struct Stream*;
constexpr cudaStream_t cudaStreamPerThread = nullptr;
using cudaGraph_t = std::vector<std::function<void()>>*;
using cudaGraphExec_t = cudaGraph_t;
enum cudaError_t { cudaSuccess, cudaErrorStreamCaptureUnsupported };
enum {
  cudaMemcpyHostToDevice,
  cudaMemcpyDeviceToHost,
  cudaStreamCaptureModeThreadLocal,
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributePreferredSharedMemoryCarveout,
  cudaSharedmemCarveoutMaxShared,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrComputeCapabilityMajor,
};

namespace fd::cuda {

// Runs `work` now, or adds it to the graph that is being captured.
void enqueue(std::function<void()> work);
void run_grid(dim3 grid, int threads, int shared_bytes, bool early, const std::function<void()>& kernel);
// Waits for the warp, and returns the 32 values that its lanes passed, 32 bytes apart.
const char* exchange(const void* mine, size_t bytes);
void* dynamic_shared();
uint32_t pack_bf16(float low, float high);
void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);
void load_matrices(uint32_t (&words)[4], const void* row, bool transposed);
void copy_async(void* shared, const void* global, bool real, bool once = false);
void end_copy_group();
void await_copies(size_t pending);

template <class To, class From>
To same_bits(const From* from) {
  To to;
  memcpy(&to, from, sizeof to);
  return to;
}

template <class... Parameters, class... Arguments>
cudaError_t start_kernel(void (*kernel)(Parameters...), dim3 grid, int threads, int shared_bytes, bool early,
                         cudaStream_t, const Arguments&... arguments) {
  enqueue([=] { run_grid(grid, threads, shared_bytes, early, [&] { kernel(arguments...); }); });
  return cudaSuccess;
}

void await_last_kernel();
inline void let_next_kernel_start() {}
inline void prefetch(const void*) {}

template <bool Transposed>
void load_matrices(uint32_t (&words)[4], const void* row) {
  load_matrices(words, row, Transposed);
}

template <int Pending>
void await_copies() {
  await_copies(Pending);
}

inline uint4 load_once(const void* from) { return *static_cast<const uint4*>(from); }

using std::max;
using std::min;
void __syncthreads();
void __syncwarp();
inline float __uint_as_float(uint32_t bits) { return same_bits<float>(&bits); }
inline uint32_t __float_as_uint(float value) { return same_bits<uint32_t>(&value); }
inline int __ffs(uint32_t bits) { return __builtin_ffs(bits); }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline float fast_exp2(float x) { return exp2f(x); }
inline float __expf(float x) { return expf(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline int atomicExch(int* at, int value) { return std::swap(*at, value), value; }
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t places) {
  uint32_t bytes = 0;
  for (int i = 0; i < 4; ++i)
    bytes |= ((uint64_t(high) << 32 | low) >> 8 * (places >> 4 * i & 7) & 255) << 8 * i;
  return bytes;
}
inline void atomicAdd(float* at, float value) { *at += value; }
inline int atomicAdd(int* at, int value) { return atomicExch(at, *at + value); }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  return same_bits<T>(exchange(&value, sizeof value) + 32 * (lane % 32));
}

inline uint32_t __ballot_sync(unsigned, bool vote) {
  const char* votes = exchange(&vote, sizeof vote);
  uint32_t bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= uint32_t(votes[32 * lane]) << lane;
  return bits;
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  return same_bits<T>(exchange(&value, sizeof value) + 32 * (threadIdx.x % 32 ^ distance));
}

cudaError_t cudaMalloc(void** data, size_t bytes);
cudaError_t cudaStreamSynchronize(cudaStream_t);
cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                              size_t rows, int, cudaStream_t);
cudaError_t cudaStreamBeginCapture(cudaStream_t, int);
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph);
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t);

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, int kind, cudaStream_t stream) {
  return cudaMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}
inline cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  return enqueue([=] { memset(to, value, bytes); }), cudaSuccess;
}
inline cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph, int) {
  return *ready = graph, cudaSuccess;
}
inline cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return *free = *total = 4ull << 30, cudaSuccess;
}
// Few multiprocessors, so that small tests have several tiles a block, and sm_89's small shared memory.
inline cudaError_t cudaDeviceGetAttribute(int* value, int attribute, int) {
  return *value = attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin ? 99 << 10 : 9, cudaSuccess;
}
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaGraphDestroy(cudaGraph_t) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "not permitted while a graph is being captured"; }
template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, int, int) {
  return cudaSuccess;
}

}  // namespace fd::cuda
