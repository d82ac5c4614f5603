// What a target file includes before it switches instruction set. Everything here is therefore compiled
// for any processor, so the linker cannot hand one target's copy of a library function to another.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "../common/post_process.h"
#include "../common/routing.h"
#include "../common/sampling_rules.h"
#include "../common/targets.h"
#include "thread_pool.h"

#define FD_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define FD_BEGIN_TARGET(features) \
  FD_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define FD_END_TARGET FD_PRAGMA(clang attribute pop)
#else
#define FD_BEGIN_TARGET(features) FD_PRAGMA(GCC push_options) FD_PRAGMA(GCC target(features))
#define FD_END_TARGET FD_PRAGMA(GCC pop_options)
#endif
#define FD_UNROLL FD_PRAGMA(GCC unroll 16)
#define FD_ALWAYS __attribute__((always_inline))

namespace fd {

template <class T, int Bytes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Bytes)));
};

// Cache-aligned working memory that only grows, and whose contents do not survive growth.
template <class T>
class Scratch {
 public:
  T* get(size_t count) {
    const size_t lines = count * sizeof(T) / sizeof(Line) + 1;
    if (lines > lines_.size()) lines_ = std::vector<Line>(lines);
    fence_off(lines_.data(), count * sizeof(T), lines_.size() * sizeof(Line));
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> lines_;
};

namespace avx512_bf16 {
int64_t compute(const Op& op);
}
namespace avx2 {
int64_t compute(const Op& op);
}
namespace portable {
int64_t compute(const Op& op);
}

}  // namespace fd
