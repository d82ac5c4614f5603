#include "c_api.h"

#include <array>
#include <utility>

#include "ops.h"

namespace fd {
namespace {

struct OpEntry {
  const char* name;
  Op (*read)(const Arguments&);
};

template <class Kind>
Op read_op(const Arguments& arguments) {
  const Kind op{{arguments}};
  require(op.exhausted(), "the call", "has too many arguments");
  return op;
}

template <class... Kinds>
constexpr auto list_ops(const std::variant<Kinds...>*) {
  return std::array{OpEntry{Kinds::kName, read_op<Kinds>}...};
}

constexpr auto kOps = list_ops(static_cast<const Op*>(nullptr));

}  // namespace
}  // namespace fd

const char* fd_op_name(int op) { return size_t(op) < fd::kOps.size() ? fd::kOps[op].name : nullptr; }

const char* fd_run(int target, int op, const FdArgument* arguments, int count, int64_t* result) {
  if (!fd_op_name(op) || !fd_target_name(target)) return "no such op or target";
  try {
    *result = fd::run_on_target(target, fd::kOps[op].read({arguments, count}));
    return nullptr;
  } catch (const std::exception& error) {
    thread_local std::string message;
    message = std::string(fd_op_name(op)) + ": " + error.what();
    return message.c_str();
  }
}
