// A target is one build of all the kernels: CUDA, or the CPU kernels for one instruction set.
#pragma once

#include "ops.h"

namespace fd {

struct Target {
  const char* name;
  int64_t (*compute)(const Op& op, void* stream);
};

// Those that this processor can run, fastest first.
std::vector<Target> cpu_targets();

namespace cuda {
bool is_available();
int64_t compute(const Op& op, void* stream);
}  // namespace cuda

// Calls run(op) for the op's own type. An op that returns nothing has the result 0.
template <class Run>
int64_t visit_op(const Op& op, Run run) {
  return std::visit(
      [&](const auto& kind) -> int64_t {
        if constexpr (std::is_void_v<decltype(run(kind))>) {
          run(kind);
          return 0;
        } else {
          return run(kind);
        }
      },
      op);
}

}  // namespace fd
