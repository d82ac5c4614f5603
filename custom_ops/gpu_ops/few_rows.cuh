// The product of a few rows, which is bound by bytes, with the norm and the gate in the same pass.
#pragma once

#include "product.cuh"

namespace fd::cuda {

constexpr int kFewRows = 8;
constexpr int kFewWarps = 8;
constexpr int kFewThreads = kFewWarps * kWarp;
constexpr int kLoadsInFlight = 4;

__device__ __forceinline__ float gate(float gate, float up) { return gate / (1 + __expf(-gate)) * up; }

__device__ __forceinline__ int gate_column(int index) {
  return index / kGateRun * 2 * kGateRun + index % kGateRun;
}

// Zeros from `width` on.
__device__ __forceinline__ void load_eight(const float* row, int at, int width, float (&values)[8]) {
  if (width % 4 == 0 && at + 8 <= width) {
    FD_UNROLL for (int i = 0; i < 8; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(row + at + i);
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
  } else {
    FD_UNROLL for (int i = 0; i < 8; ++i) values[i] = at + i < width ? row[at + i] : 0;
  }
}

// Eight inputs times the norm's weights and `scale`, as bf16. Adds their squares to `squares`.
__device__ __forceinline__ uint4 read_inputs(const Inputs& inputs, const float* row, int at, float scale,
                                             float& squares) {
  float x[8], weights[8];
  load_eight(row, at, inputs.width, x);
  if (inputs.norm) {
    load_eight(inputs.norm, at, inputs.width, weights);
    FD_UNROLL for (int i = 0; i < 8; ++i) {
      squares += x[i] * x[i];
      x[i] *= weights[i] * scale;
    }
  }
  return {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3]), pack_bf16(x[4], x[5]), pack_bf16(x[6], x[7])};
}

__device__ __forceinline__ float norm_scale(const Inputs& inputs, float squares) {
  return inputs.norm ? rsqrtf(squares / inputs.width + inputs.epsilon) : 1;
}

// A block takes 16 weight rows: 16 outputs, or 8 gate rows and their 8 up rows. Its warps share out the
// inputs. Weights go straight from memory to the tensor cores, 16 bytes a lane: the order of k does not
// matter as long as weights and inputs agree on it. The norm's scale is applied to the finished sums.
// Calls emit(token, output, value) for each result.
template <class Emit>
__device__ __forceinline__ void multiply_tile(const Inputs& inputs, const Matrix& weight, int out_width,
                                              bool gated, Emit emit) {
  __shared__ float partial_sums[kFewWarps][16][kFewRows];
  __shared__ float partial_squares[kFewWarps][kFewRows];
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const int first = blockIdx.x * (gated ? 8 : 16), last = weight.outputs - 1;
  const Bf16* upper = weight.row(gated ? gate_column(first + g) : min(first + g, last));
  const Bf16* lower = weight.row(gated ? gate_column(first + g) + kGateRun : min(first + g + 8, last));
  const float* row = g < inputs.count ? inputs.row(g) : nullptr;

  float sums[4] = {}, squares = 0;
  constexpr int kRun = kLoadsInFlight * kRowUnit;
  for (int start = warp * kRun; start < weight.stride; start += kFewWarps * kRun) {
    uint4 above[kLoadsInFlight], below[kLoadsInFlight], x[kLoadsInFlight];
    FD_UNROLL for (int i = 0; i < kLoadsInFlight; ++i) {
      const int at = start + i * kRowUnit + 8 * t;
      above[i] = at < weight.stride ? load_once(upper + at) : uint4{};
      below[i] = at < weight.stride ? load_once(lower + at) : uint4{};
    }
    FD_UNROLL for (int i = 0; i < kLoadsInFlight; ++i) {
      x[i] = row ? read_inputs(inputs, row, start + i * kRowUnit + 8 * t, 1, squares) : uint4{};
    }
    FD_UNROLL for (int i = 0; i < kLoadsInFlight; ++i) {
      mma(sums, {above[i].x, below[i].x, above[i].y, below[i].y}, x[i].x, x[i].y);
      mma(sums, {above[i].z, below[i].z, above[i].w, below[i].w}, x[i].z, x[i].w);
    }
  }
  squares = reduce_lanes<4>(squares, Sum());
  if (t == 0) partial_squares[warp][g] = squares;
  FD_UNROLL for (int i = 0; i < 4; ++i) partial_sums[warp][g + i / 2 * 8][2 * t + i % 2] = sums[i];
  __syncthreads();

  const int column = threadIdx.x % 16, token = threadIdx.x / 16;
  if (token >= inputs.count || first + column >= out_width || (gated && column >= 8)) return;
  float sum = 0, up = 0, all_squares = 0;
  FD_UNROLL for (int i = 0; i < kFewWarps; ++i) {
    sum += partial_sums[i][column][token];
    up += partial_sums[i][column | 8][token];
    all_squares += partial_squares[i][token];
  }
  const float scale = norm_scale(inputs, all_squares);
  emit(token, first + column, gated ? gate(sum * scale, up * scale) : sum * scale);
}

}  // namespace fd::cuda
