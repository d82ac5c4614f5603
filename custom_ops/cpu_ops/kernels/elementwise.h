// The ops that work a row at a time.
#pragma once

#include "product.h"

inline void run(const LayerNorm& op) {
  const int width = op.input.width;
  for_each_row(op.count, [&](int row) {
    const float* input = op.input.row(row);
    float* out = op.out.row(row);
    Floats sums{};
    for (int i = 0; i < width; i += kLanes) sums += load_first(input + i, width - i);
    const float mean = sum_of(sums) / width;
    for (int i = 0; i < width; i += kLanes)
      store_first(out + i, load_first(input + i, width - i) - mean, width - i);
    const float scale = norm_scale(out, width, op.epsilon);
    for (int i = 0; i < width; i += kLanes) {
      const Floats scaled = load_first(out + i, width - i) * scale * load_first(op.norm.data + i, width - i);
      store_first(out + i, scaled + load_first(op.shift.data + i, width - i), width - i);
    }
  });
}

FD_INLINE Floats gelu(Gelu form, Floats x) {
  if (form == Gelu::kNone) return x;
  if (form != Gelu::kErf) return times_sigmoid(x, x * (gelu_linear(form) + gelu_cubic(form) * x * x));
  // Only two layers of a resampler use it, which is too little to repay a vector form.
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = erf_gelu(x[lane]);
  return x;
}

inline void run(const Gate& op) {
  const int width = op.values.width;
  for_each_row(op.count, [&](int row) {
    float* values = op.values.row(row);
    for (int i = 0; i < width; i += kLanes) {
      const Floats gates = load_first(op.gates.row(row) + i, width - i);
      store_first(values + i, times_sigmoid(load_first(values + i, width - i), gates), width - i);
    }
  });
}

inline void run(const AddBias& op) {
  const int width = op.values.width;
  for_each_row(op.count, [&](int row) {
    float* values = op.values.row(row);
    for (int i = 0; i < width; i += kLanes) {
      const Floats x = load_first(values + i, width - i) + load_first(op.bias.data + i, width - i);
      store_first(values + i, gelu(op.gelu, x), width - i);
    }
  });
}
