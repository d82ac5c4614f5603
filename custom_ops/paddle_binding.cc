// Binds the C interface to Paddle. It only unpacks tensors, and is the one file that includes Paddle.
//
// post_process_normal is registered as a Paddle operator. The ops that run in every layer are plain
// functions of the same module, because an operator call costs ten times as much.
#include <cstring>
#include <string>
#include <vector>

#include "paddle/extension.h"
#include "paddle/phi/core/dense_tensor.h"
#include "pybind11/numpy.h"

#include "common/c_api.h"

namespace {

namespace py = pybind11;

FdArgument number(double value) { return {nullptr, -1, 0, value}; }

FdArgument array(const void* data, int64_t rows, int64_t bytes) {
  return {const_cast<void*>(data), rows, rows ? bytes / rows : 0, 0};
}

FdArgument unpack(const paddle::Tensor& tensor) {
  const auto* dense = static_cast<const phi::DenseTensor*>(tensor.impl().get());
  if (!tensor.is_dense_tensor() || dense->dims().size() < 1 || !dense->meta().is_contiguous()) {
    throw std::invalid_argument("a tensor must be dense and contiguous");
  }
  return array(dense->data(), dense->dims()[0], dense->numel() * phi::SizeOf(dense->dtype()));
}

FdArgument unpack(py::handle value) {
  if (PyLong_Check(value.ptr()) || PyFloat_Check(value.ptr())) return number(value.cast<double>());
  if (!py::isinstance<py::array>(value)) return unpack(value.cast<paddle::Tensor>());
  const auto host = py::reinterpret_borrow<py::array>(value);
  if (!(host.flags() & py::array::c_style)) throw std::invalid_argument("an array must be contiguous");
  return array(host.data(), host.shape(0), host.nbytes());
}

int64_t run(int target, int op, const std::vector<FdArgument>& arguments) {
  int64_t result = 0;
  const char* error = fd_run(target, op, arguments.data(), arguments.size(), &result);
  if (error) throw std::invalid_argument(error);
  return result;
}

int op_named(const char* name) {
  int op = 0;
  while (std::strcmp(fd_op_name(op), name) != 0) ++op;
  return op;
}

void post_process_normal(const paddle::Tensor& picks, const paddle::Tensor& markers,
                         const paddle::Tensor& texts, paddle::Tensor& slots, paddle::Tensor& history,
                         paddle::Tensor& outcomes, int count) {
  static const int op = op_named("post_process_normal");
  run(0, op,
      {number(count), unpack(picks), unpack(markers), unpack(texts), unpack(slots), unpack(history),
       unpack(outcomes)});
}

}  // namespace

PD_BUILD_OP(post_process_normal)
    .Inputs({"picks", "markers", "texts", "slots", "history", "outcomes"})
    .Attrs({"count: int"})
    .Outputs({"slots_out", "history_out", "outcomes_out"})
    .SetInplaceMap({{"slots", "slots_out"}, {"history", "history_out"}, {"outcomes", "outcomes_out"}})
    .SetKernelFn(PD_KERNEL(post_process_normal));

// `targets` maps each target's name to its ops by name.
PYBIND11_MODULE(PADDLE_EXTENSION_NAME, module) {
  py::dict targets;
  for (int target = 0; fd_target_name(target); ++target) {
    py::dict ops;
    for (int op = 0; fd_op_name(op); ++op) {
      ops[fd_op_name(op)] = py::cpp_function([target, op](const py::args& values) {
        std::vector<FdArgument> arguments;
        arguments.reserve(values.size());
        for (py::handle value : values) arguments.push_back(unpack(value));
        py::gil_scoped_release unlocked;
        return run(target, op, arguments);
      });
    }
    targets[fd_target_name(target)] = ops;
  }
  module.attr("targets") = targets;
}
