// The arithmetic of quantized weights, for every device. It is included inside a target's namespace, and
// `Value` is a float or a vector of them.
//
// Inputs are taken in groups of 64. Each group of weights and of activations goes through the same Hadamard
// transform, which leaves their product as it was and spreads any outlier over its group. A group of weights
// then looks Gaussian, so one table of levels suits them all. It has one bf16 scale.
#pragma once

constexpr int kGroup = 64;

// Scales by 8, so both sides together scale a product by kGroup.
template <int Count, class Value>
FD_INLINE void hadamard(Value (&values)[Count]) {
  FD_UNROLL for (int distance = 1; distance < Count; distance *= 2) {
    FD_UNROLL for (int pair = 0; pair < Count / 2; ++pair) {
      const int i = pair / distance * 2 * distance + pair % distance;
      const Value first = values[i], second = values[i + distance];
      values[i] = first + second, values[i + distance] = first - second;
    }
  }
}

template <class Value>
FD_INLINE Value nearest_integer(Value value) {
  return value + 0x1.8p23f - 0x1.8p23f;
}

// The 4-bit levels are a cubic of the steps -7 to 8, denser near zero. A group's largest weight is near 127.
template <class Value>
FD_INLINE constexpr Value level_at(Value step) {
  return step * (step * step * (127 * 0.34f / 512) + 127 * 0.66f / 8);
}
constexpr int kLowestStep = -7;

// A target that lowers the top level stretches its scales to match.
FD_INLINE constexpr int level_of(int code, float top = 127) {
  const float level = level_at(float(code + kLowestStep)) * (top / 127.f);
  return int(level + (level < 0 ? -0.5f : 0.5f));
}

// The step whose level is nearest to 127 * share, by a polynomial through the midpoints.
template <class Value>
FD_INLINE Value step_near(Value share) {
  const Value zero{};
  share = share > 1.f ? zero + 1.f : share;
  share = share < -0.8f ? zero - 0.8f : share;
  const Value square = share * share;
  return nearest_integer(share * fma(fma(square, zero + 3.4414f, zero - 6.7995f), square, zero + 11.5849f));
}

// Replaces a group's weights with their codes, which are int8 levels or steps counted from the lowest, and
// returns the scale. round_scale() rounds to bf16.
template <class Value, class Round>
FD_INLINE Value quantize_group(Value (&weights)[kGroup], int bits, Round round_scale) {
  const Value zero{};
  hadamard(weights);
  Value highest = zero, lowest = zero;
  FD_UNROLL for (const Value& weight : weights) {
    highest = weight > highest ? weight : highest, lowest = weight < lowest ? weight : lowest;
  }
  Value peak = highest >= -lowest ? highest : lowest;
  const Value exists = peak * peak > 1e-36f ? zero + 1.f : zero;
  peak = exists > 0.f ? peak : zero + 1.f;
  if (bits == 8) {
    const Value scale = round_scale(peak / 127.f), gain = 1.f / scale;
    FD_UNROLL for (Value& weight : weights) weight = nearest_integer(weight * gain);
    return scale * exists / float(kGroup);
  }
  // Tries a few sizes of step, and keeps the one whose least-squares scale leaves the least error.
  Value best_fit = zero, best_gain = zero, best_scale = zero;
  for (int trial = 0; trial < 6; ++trial) {
    const Value gain = (0.86f + 0.045f * trial) / peak;
    Value product = zero, squares = zero + 1e-9f;
    FD_UNROLL for (const Value& weight : weights) {
      const Value level = level_at(step_near(weight * gain));
      product = fma(level, weight, product), squares = fma(level, level, squares);
    }
    const Value scale = product / squares, fit = scale * product;
    best_gain = fit > best_fit ? gain : best_gain, best_scale = fit > best_fit ? scale : best_scale;
    best_fit = fit > best_fit ? fit : best_fit;
  }
  FD_UNROLL for (Value& weight : weights) weight = step_near(weight * best_gain) - float(kLowestStep);
  return round_scale(best_scale) * exists / float(kGroup);
}
