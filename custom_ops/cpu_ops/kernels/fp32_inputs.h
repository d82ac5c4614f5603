// For targets without a bf16 product: inputs stay fp32, and a pair of weights is widened in two passes.
#pragma once

using Input = float;
constexpr int kPasses = 2;

FD_INLINE void store_inputs(Input* to, Floats values) { store(to, values); }

FD_INLINE Floats load_inputs(const Input* from) { return load<Floats>(from); }

template <bool Crowded>
FD_INLINE Floats multiply_add(Floats sum, Words weights, const Input* pair, int pass) {
  const Words wide = pass == 0 ? weights << 16 : Crowded ? upper_halves(weights) : weights & 0xffff0000u;
  return add_product(sum, Floats(wide), splat(pair[pass]));
}
