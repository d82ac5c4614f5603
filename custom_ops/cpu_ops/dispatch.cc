// Chooses among the CPU targets at run time, so that one build runs on any processor.
#include <mutex>

#include "index_checks.h"
#include "target.h"

namespace fd {
namespace {

struct Target {
  const char* name;
  int64_t (*compute)(const Op&);
};

std::vector<Target> supported_targets() {
  std::vector<Target> targets;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    targets.push_back({"avx512_bf16", avx512_bf16::compute});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    targets.push_back({"avx2", avx2::compute});
  }
#endif
  targets.push_back({"portable", portable::compute});
  return targets;
}

const std::vector<Target> kTargets = supported_targets();

}  // namespace

int64_t run_on_target(int target, const Op& op) {
  static std::mutex pool_and_scratch;
  std::lock_guard<std::mutex> lock(pool_and_scratch);
  std::visit([](const auto& kind) { check_indices(kind); }, op);
  return kTargets[target].compute(op);
}

}  // namespace fd

const char* fd_target_name(int target) {
  return size_t(target) < fd::kTargets.size() ? fd::kTargets[target].name : nullptr;
}
