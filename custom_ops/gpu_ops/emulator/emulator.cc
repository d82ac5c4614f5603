#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

#include <deque>
#include <utility>

#include "../product.cuh"
#include "races.h"

// Shared memory is static here, so it lies among this library's zeroed data.
extern "C" __attribute__((visibility("hidden"))) char __bss_start[], _end[];

// The compiler's own jumps, because the C library's are slow under AddressSanitizer or refuse another stack.
// Callers must assume nothing about which registers survive one.
#define FD_SWITCHES __attribute__((noipa, no_sanitize_address))

namespace fd::cuda {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kStackBytes = 64 << 10;
constexpr int kMostSharedBytes = 99 << 10;
constexpr int kPoison = 0xff;  // NaN as a float or a bf16, and -1 as an index

struct Copy {
  void* to;
  uint4 bytes;
};

using Jump = void* [5];

struct Thread {
  Jump resume;
  char* stack;
  bool finished, has_turn;
  int exchanges;
  std::vector<Copy> open_group;
  std::deque<std::vector<Copy>> copy_groups;
};

struct Barrier {
  int living, arrived, round;
};

using EightFloats = float __attribute__((vector_size(32), aligned(4)));

struct WarpProduct {
  bool is_done;
  float sums[16][8];
};

std::vector<Thread> threads(kMostThreads);
Barrier block_barrier, warp_barriers[kMostThreads / kWarp];
const auto mailboxes = new char[kMostThreads / kWarp][2][kWarp][32];
const auto warp_products = new WarpProduct[kMostThreads / kWarp][2];
uint4 shared_memory[kMostSharedBytes / sizeof(uint4)];
RaceFinder race_finder(_end - __bss_start);
const std::function<void()>* current_kernel;
Jump scheduler;
bool progressed, awaited;
Thread* running = nullptr;
thread_local cudaGraph_t capturing = nullptr;

void expect(bool holds, const char* complaint) {
  if (holds) return;
  fprintf(stderr, "CUDA emulator: %s\n", complaint);
  abort();
}

void note_access(const void* address, size_t bytes, bool writes) {
  const auto within = [&](const char* start, size_t size) {
    return uintptr_t(address) - uintptr_t(start) < size;
  };
  if (within(__bss_start, _end - __bss_start)) {
    const size_t offset = static_cast<const char*>(address) - __bss_start;
    expect(!running || !race_finder.races(offset, bytes, threadIdx.x, writes), "a race in shared memory");
  } else if (writes && running && !running->has_turn) {
    expect(within(running->stack, kStackBytes), "a kernel that starts early writes before its turn");
  }
}

FD_SWITCHES void jump_to(Jump target) { __builtin_longjmp(target, 1); }

FD_SWITCHES void yield() {
  if (!__builtin_setjmp(running->resume)) jump_to(scheduler);
}

void release_if_complete(Barrier& barrier) {
  if (barrier.arrived == 0 || barrier.arrived < barrier.living) return;
  barrier.arrived = 0, ++barrier.round;
  if (&barrier == &block_barrier) race_finder.block_passed_barrier();
}

void wait_at(Barrier& barrier) {
  const int round = barrier.round;
  ++barrier.arrived;
  progressed = true;
  release_if_complete(barrier);
  while (barrier.round == round) yield();
}

// A coroutine serves the same thread of every block.
void serve() {
  for (;; yield()) {
    (*current_kernel)();
    running->finished = progressed = true;
    for (Barrier* barrier : {&block_barrier, &warp_barriers[threadIdx.x / kWarp]}) {
      --barrier->living;
      release_if_complete(*barrier);
    }
  }
}

FD_SWITCHES void resume(int index) {
  threadIdx = dim3(index, 0, 0), running = &threads[index];
  if (__builtin_setjmp(scheduler)) return;
  if (running->stack) jump_to(running->resume);
  running->stack = new char[kStackBytes];
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {running->stack, 0, kStackBytes};
  makecontext(&context, serve, 0);
  setcontext(&context);
}

void run_block(int shared_bytes, bool early) {
  const int count = blockDim.x;
  memset(shared_memory, kPoison, shared_bytes);
  race_finder.block_passed_barrier();
  block_barrier = {count, 0, 0};
  for (int i = 0; i < count; ++i) {
    threads[i].finished = false, threads[i].has_turn = !early, threads[i].exchanges = 0;
    threads[i].copy_groups.clear();
    warp_barriers[i / kWarp] = {std::min(kWarp, count - i / kWarp * kWarp), 0, 0};
  }
  while (block_barrier.living > 0) {
    bool any_progress = false;
    for (int first = 0; first < count; first += kWarp) {
      do {
        progressed = false;
        for (int i = first; i < std::min(count, first + kWarp); ++i) {
          if (!threads[i].finished) resume(i);
        }
        any_progress |= progressed;
      } while (progressed);
    }
    expect(any_progress, "threads wait at different barriers");
  }
  running = nullptr;
}

float half_of(uint32_t pair, int index) { return widen(pair >> 16 * index); }

cudaError_t unless_capturing() { return capturing ? cudaErrorStreamCaptureUnsupported : cudaSuccess; }

}  // namespace

void enqueue(std::function<void()> work) { capturing ? capturing->push_back(std::move(work)) : work(); }

void run_grid(dim3 grid, int count, int shared_bytes, bool early, const std::function<void()>& kernel) {
  expect(count > 0 && count <= kMostThreads && grid.x * grid.y * grid.z > 0 && grid.y < 65536 &&
             grid.z < 65536 && shared_bytes <= kMostSharedBytes,
         "a launch is outside the limits of sm_89");
  gridDim = grid, blockDim = dim3(count), current_kernel = &kernel;
  fence_off(shared_memory, shared_bytes, sizeof shared_memory);
  awaited = !early;
  for (unsigned i = 0; i < grid.x * grid.y * grid.z; ++i) {
    blockIdx = dim3(i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y);
    run_block(shared_bytes, early);
  }
  expect(awaited, "a kernel that starts early never waits");
}

void await_last_kernel() { awaited = running->has_turn = true; }

void __syncthreads() { wait_at(block_barrier); }

// Unlike the other warp-wide instructions, it orders memory.
void __syncwarp() {
  const int warp = threadIdx.x / kWarp;
  if (warp_barriers[warp].arrived == kWarp - 1) race_finder.warp_passed_barrier(warp);
  exchange("", 0);
}

void* dynamic_shared() { return shared_memory; }

// Two mailboxes take turns, since no lane can be more than one exchange ahead.
const char* exchange(const void* mine, size_t bytes) {
  const int warp = threadIdx.x / kWarp;
  auto& mailbox = mailboxes[warp][running->exchanges++ % 2];
  expect(warp_barriers[warp].living == kWarp, "a warp-wide instruction lacks some lanes");
  memcpy(mailbox[threadIdx.x % kWarp], mine, bytes);
  wait_at(warp_barriers[warp]);
  return mailbox[0];
}

uint32_t pack_bf16(float low, float high) {
  const auto round = [](float value) {
    const uint32_t bits = __float_as_uint(value);
    return value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

// The first lane to go on multiplies for the whole warp, which is several times quicker than each for itself.
void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  struct Fragments {
    uint32_t a[4], b[2];
  };
  const Fragments mine{{a[0], a[1], a[2], a[3]}, {b0, b1}};
  WarpProduct& product = warp_products[threadIdx.x / kWarp][running->exchanges % 2];
  product.is_done = false;
  const char* lanes = exchange(&mine, sizeof mine);
  if (!std::exchange(product.is_done, true)) {
    float left[16][16], right[16][8];
    for (int lane = 0; lane < kWarp; ++lane) {
      const auto held = same_bits<Fragments>(lanes + 32 * lane);
      for (int i = 0; i < 4; ++i) {
        const int k = lane % 4 * 2 + i / 2 * 8 + i % 2;
        left[lane / 4][k] = half_of(held.a[i / 2 * 2], i % 2);
        left[lane / 4 + 8][k] = half_of(held.a[i / 2 * 2 + 1], i % 2);
        right[k][lane / 4] = half_of(held.b[i / 2], i % 2);
      }
    }
    for (int row = 0; row < 16; ++row) {
      EightFloats sum{};
      for (int k = 0; k < 16; ++k) sum += left[row][k] * *reinterpret_cast<EightFloats*>(right[k]);
      memcpy(product.sums[row], &sum, sizeof sum);
    }
  }
  for (int i = 0; i < 4; ++i)
    sums[i] += product.sums[threadIdx.x % kWarp / 4 + i / 2 * 8][threadIdx.x % 4 * 2 + i % 2];
}

void load_matrices(uint32_t (&words)[4], const void* row, bool transposed) {
  note_access(row, sizeof(uint4), false);
  const uint4 mine = load_once(row);
  const char* rows = exchange(&mine, sizeof mine);
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto at = [&](int i, int j) -> uint32_t {
      return same_bits<Bf16>(rows + 32 * (8 * matrix + (transposed ? j : i)) + 2 * (transposed ? i : j));
    };
    words[matrix] = at(g, 2 * t) | at(g, 2 * t + 1) << 16;
  }
}

// The target is spoilt at once and filled only at the wait, so reading it too early or too late shows.
void copy_async(void* shared, const void* global, bool real, bool) {
  note_access(shared, sizeof(uint4), true);
  running->open_group.push_back({shared, real ? load_once(global) : uint4{}});
  memset(shared, kPoison, sizeof(uint4));
}

void end_copy_group() { running->copy_groups.push_back(std::move(running->open_group)); }

void await_copies(size_t pending) {
  for (auto& groups = running->copy_groups; groups.size() > pending; groups.pop_front()) {
    for (const Copy& copy : groups.front()) {
      note_access(copy.to, sizeof(uint4), true);
      *static_cast<uint4*>(copy.to) = copy.bytes;
    }
  }
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  *data = memset(operator new(bytes, std::align_val_t(256)), kPoison, bytes);
  return unless_capturing();
}

cudaError_t cudaStreamSynchronize(cudaStream_t) { return unless_capturing(); }

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                              size_t rows, int, cudaStream_t) {
  for (size_t row = 0; row < rows; ++row) {
    memcpy(static_cast<char*>(to) + row * to_pitch, static_cast<const char*>(from) + row * from_pitch, width);
  }
  return unless_capturing();
}

cudaError_t cudaStreamBeginCapture(cudaStream_t, int) {
  capturing = new std::vector<std::function<void()>>;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  *graph = capturing;
  capturing = nullptr;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
  for (const auto& work : *graph) work();
  return cudaSuccess;
}

// Stands in for blas.cu.
void multiply_many(const Bf16* inputs, int rows, const Matrix& weight, void* out, bool bf16_out, bool add,
                   cudaStream_t) {
  enqueue([=] {
    for (int64_t i = 0; i < int64_t(rows) * weight.outputs; ++i) {
      const Bf16* x = inputs + i / weight.outputs * weight.stride;
      const Bf16* w = reinterpret_cast<const Bf16*>(weight.row(i % weight.outputs));
      float sum = add ? static_cast<float*>(out)[i] : 0;
      for (int k = 0; k < weight.stride; ++k) sum += widen(x[k]) * widen(w[k]);
      if (bf16_out) {
        static_cast<Bf16*>(out)[i] = narrow(sum);
      } else {
        static_cast<float*>(out)[i] = sum;
      }
    }
  });
}

// The kernels are compiled with -fsanitize=thread, and these stand in for that library.
#ifndef __SANITIZE_ADDRESS__
#define FD_HOOKS(bytes)                                                \
  void __tsan_read##bytes(void* at) { note_access(at, bytes, false); } \
  void __tsan_write##bytes(void* at) { note_access(at, bytes, true); }
extern "C" {
FD_HOOKS(1)
FD_HOOKS(2)
FD_HOOKS(4)
FD_HOOKS(8)
FD_HOOKS(16)
void __tsan_read_range(void* at, size_t bytes) { note_access(at, bytes, false); }
void __tsan_write_range(void* at, size_t bytes) { note_access(at, bytes, true); }
void __tsan_vptr_update(void*, void*) {}
void __tsan_init() {}
}
#endif

}  // namespace fd::cuda
