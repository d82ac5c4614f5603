// Activations times a weight. A weight is [output][input], with rows padded by zeros. A quantized one holds
// the codes of common/quantization.h, and after them its scales as [output][group].
#pragma once

#include "device.cuh"

namespace fd::cuda {

#include "../common/quantization.h"

// What a warp reads of a bf16 row at once.
constexpr int kRowUnit = 32;

// A row has a multiple of this many scales, so that they can be copied 16 bytes at a time.
constexpr int kScaleUnit = 8;

FD_INLINE int padded(int inputs, int bits = 16) {
  const int unit = bits == 16 ? kRowUnit : kGroup;
  return ceil_div(inputs, unit) * unit;
}

struct Matrix {
  Matrix(const void* memory, int outputs, int inputs, int bits = 16)
      : data(static_cast<uint8_t*>(const_cast<void*>(memory))),
        outputs(outputs),
        inputs(inputs),
        stride(padded(inputs, bits)),
        bits(bits),
        scales(reinterpret_cast<Bf16*>(row(outputs))) {}

  explicit Matrix(const Weight& weight)
      : Matrix(weight.bytes.data, weight.outputs, weight.inputs, weight.bits) {
    require(weight.bytes.width >= bytes(), "a weight", "is smaller than its shape");
  }

  FD_INLINE int groups() const { return bits == 16 ? 0 : stride / kGroup; }
  FD_INLINE int scale_stride() const { return ceil_div(groups(), kScaleUnit) * kScaleUnit; }
  FD_INLINE int row_bytes() const { return stride / 8 * bits; }
  int64_t bytes() const { return int64_t(outputs) * (row_bytes() + scale_stride() * sizeof(Bf16)); }
  FD_INLINE uint8_t* row(int output) const { return data + int64_t(output) * row_bytes(); }
  FD_INLINE Bf16* row_scales(int output) const { return scales + int64_t(output) * scale_stride(); }

  // One of a stack of `count` matrices.
  FD_INLINE Matrix part(int index, int count) const {
    Matrix one = *this;
    one.outputs = outputs / count;
    one.data = row(index * one.outputs), one.scales = row_scales(index * one.outputs);
    return one;
  }

  uint8_t* data;
  int outputs, inputs, stride, bits;
  Bf16* scales;
};

// The rows of `values`, or the picked ones, through RMSNorm if there is a `norm`.
struct Inputs {
  const float* values;
  int count;
  int width;
  const float* norm = nullptr;
  float epsilon = 0;
  const Pick* picks = nullptr;
  const Bf16* staged = nullptr;  // from stage(): the same rows, ready to multiply
  int first = 0;

  FD_INLINE int64_t index_of(int index) const { return picks ? picks[first + index].row : first + index; }
  FD_INLINE const float* row(int index) const { return values + index_of(index) * width; }

  FD_INLINE Inputs from(int row, int most) const {
    Inputs some = *this;
    some.first += row, some.count = count - row < most ? count - row : most;
    return some;
  }
};

enum class Write { kReplace, kAdd, kGated };

__device__ __forceinline__ float gate(float gate, float up) { return silu(gate) * up; }

// Norms the inputs and rounds them to bf16. They last until the next call.
Inputs stage(const Inputs& inputs, cudaStream_t stream);

// The weight in bf16. A quantized one's lasts until the next call.
Matrix widened(const Matrix& weight, cudaStream_t stream);

void multiply(const Inputs& inputs, const Weight& weight, float* out, Write write, cudaStream_t stream);

// out[rows][weight.outputs] = (add ? out : 0) + inputs[rows][weight.stride] x weight, on cuBLASLt.
void multiply_many(const Bf16* inputs, int rows, const Matrix& weight, void* out, bool bf16_out, bool add,
                   cudaStream_t stream);

}  // namespace fd::cuda
