// Activations times a weight. A weight is plain [output][input] bf16, with rows padded by zeros.
#pragma once

#include "device.cuh"

namespace fd::cuda {

// What a warp reads of a row at once.
constexpr int kRowUnit = 32;

FD_INLINE int padded(int inputs) { return ceil_div(inputs, kRowUnit) * kRowUnit; }

struct Matrix {
  explicit Matrix(const Weight& weight)
      : data(reinterpret_cast<const Bf16*>(weight.bytes.data)),
        outputs(weight.outputs),
        stride(padded(weight.inputs)) {
    require(weight.bytes.width >= int64_t(sizeof(Bf16)) * outputs * stride, "a weight",
            "is smaller than its shape");
  }

  FD_INLINE const Bf16* row(int output) const { return data + int64_t(output) * stride; }

  const Bf16* data;
  int outputs;
  int stride;
};

// The rows of `values`, or the picked ones, through RMSNorm if there is a `norm`.
struct Inputs {
  const float* values;
  int count;
  int width;
  const float* norm = nullptr;
  float epsilon = 0;
  const Pick* picks = nullptr;

  FD_INLINE const float* row(int index) const {
    return values + int64_t(picks ? picks[index].row : index) * width;
  }
};

enum class Write { kReplace, kAdd, kGated };

void multiply(const Inputs& inputs, const Weight& weight, float* out, Write write, cudaStream_t stream);

// out[rows][weight.outputs] = (add ? out : 0) + inputs[rows][weight.stride] x weight, on cuBLASLt.
void multiply_many(const Bf16* inputs, int rows, const Matrix& weight, void* out, bool bf16_out, bool add,
                   cudaStream_t stream);

}  // namespace fd::cuda
