// Elementary functions and reductions. Reductions have one order, whatever the batch.
#pragma once

constexpr float kInfinity = std::numeric_limits<float>::infinity();

FD_INLINE Floats load_floats(const float* from) { return load<Floats>(from); }

// Lanes from `count` on are zero.
FD_INLINE Floats load_first(const float* from, int count) {
  if (count >= kLanes) return load_floats(from);
  float lanes[kLanes] = {};
  std::copy_n(from, count, lanes);
  return load_floats(lanes);
}

FD_INLINE void store_first(float* to, Floats values, int count) {
  if (count >= kLanes) return store(to, values);
  for (int lane = 0; lane < count; ++lane) to[lane] = values[lane];
}

FD_INLINE Ints lane_numbers() {
  static constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(kNumbers);
}

template <int Distance, size_t... Lanes>
FD_INLINE Floats swap_lanes(Floats values, std::index_sequence<Lanes...>) {
  return Floats{values[Lanes ^ Distance]...};
}

FD_INLINE Floats larger(Floats a, Floats b) { return b > a ? b : a; }
FD_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

template <int Lanes = kLanes, class Vector, class Combine>
FD_INLINE float reduce(Vector values, Combine combine) {
  if constexpr (Lanes == 2) {
    return combine(values[0], values[1]);
  } else {
    typename VectorOf<float, 2 * Lanes>::Type halves[2];
    __builtin_memcpy(halves, &values, sizeof values);
    return reduce<Lanes / 2>(combine(halves[0], halves[1]), combine);
  }
}

FD_INLINE float sum_of(Floats values) {
  return reduce(values, [](auto a, auto b) FD_ALWAYS { return a + b; });
}

FD_INLINE float max_of(Floats values) {
  return reduce(values, [](auto a, auto b) FD_ALWAYS { return b > a ? b : a; });
}

FD_INLINE float dot(const float* a, const float* b, int size) {
  Floats sums[4] = {};
  int i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
    FD_UNROLL for (int j = 0; j < 4; ++j) {
      sums[j] = fma(load_floats(a + i + j * kLanes), load_floats(b + i + j * kLanes), sums[j]);
    }
  }
  for (; i < size; i += kLanes)
    sums[0] = fma(load_first(a + i, size - i), load_first(b + i, size - i), sums[0]);
  return sum_of(sums[0] + sums[1] + (sums[2] + sums[3]));
}

// What RMSNorm multiplies by.
FD_INLINE float norm_scale(const float* values, int width, float epsilon) {
  Floats squares{};
  for (int i = 0; i < width; i += kLanes) {
    const Floats x = load_first(values + i, width - i);
    squares = fma(x, x, squares);
  }
  return 1 / std::sqrt(sum_of(squares) / width + epsilon);
}

FD_INLINE void rms_norm(const float* from, float* to, int width, const float* norm, float epsilon) {
  const float scale = norm_scale(from, width, epsilon);
  for (int i = 0; i < width; i += kLanes) {
    store_first(to + i, load_first(from + i, width - i) * scale * load_first(norm + i, width - i), width - i);
  }
}

// For x up to 88. Exactly 1 at 0, and exactly 0 below -87 and for NaN.
FD_INLINE Floats exp(Floats x) {
  const Floats rounder = splat(0x1.8p23f);
  const Floats shifted = fma(x, splat(1.44269504f), rounder), power = shifted - rounder;
  const Floats rest = fma(power, splat(-1.42860677e-6f), fma(power, splat(-0.693145752f), x));
  Floats series = splat(1.f / 720);
  for (float term : {1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = fma(series, rest, splat(term));
  return x >= -87.f ? series * Floats((Words(shifted) + 127) << 23) : Floats{};
}

FD_INLINE Floats times_sigmoid(Floats x, Floats gate) { return x / (1.f + exp(-larger(gate, splat(-88.f)))); }
FD_INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

FD_INLINE float to_float(Bf16 value) {
  const uint32_t bits = uint32_t(value) << 16;
  return load<float>(&bits);
}

// Rounds to nearest even, into each lane's low half.
FD_INLINE Words to_bf16(Floats values) {
  return (Words(values) + 0x7fffu + (Words(values) >> 16 & 1u)) >> 16;
}
