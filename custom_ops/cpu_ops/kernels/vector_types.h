// The vector types of a target with kLanes 32-bit lanes.
#pragma once

using Floats = VectorOf<float, 4 * kLanes>::Type;
using Ints = VectorOf<int32_t, 4 * kLanes>::Type;
using Words = VectorOf<uint32_t, 4 * kLanes>::Type;  // in a product, each lane is a pair of bf16 weights
using Bytes = VectorOf<uint8_t, 4 * kLanes>::Type;

template <class Value>
FD_INLINE Value load(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
FD_INLINE void store(void* to, Value value) {
  __builtin_memcpy(to, &value, sizeof value);
}

FD_INLINE Floats splat(float value) { return value - Floats{}; }
