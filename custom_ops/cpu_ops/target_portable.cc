// Any processor: 128-bit vectors in the compiler's own notation, which become NEON on Arm and SSE2 on x86.
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "target.h"

namespace fd::portable {

constexpr int kLanes = 4;
constexpr int kTileRows = 4;
#ifdef __aarch64__
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = 2;
#endif
#include "kernels/vector_types.h"

#ifdef __aarch64__
FD_INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
FD_INLINE Bytes look_up(Bytes table, Bytes codes) { return vqtbl1q_u8(table, codes); }
#else
FD_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
FD_INLINE Bytes look_up(Bytes table, Bytes codes) {
  Bytes found{};
  FD_UNROLL for (uint8_t code = 0; code < 16; ++code) found |= Bytes(codes == code) & table[code];
  return found;
}
#endif

template <int From>
FD_INLINE Words zip(Bytes a, Bytes b) {
  return Words(Bytes{a[From], b[From], a[From + 1], b[From + 1], a[From + 2], b[From + 2], a[From + 3],
                     b[From + 3], a[From + 4], b[From + 4], a[From + 5], b[From + 5], a[From + 6],
                     b[From + 6], a[From + 7], b[From + 7]});
}
FD_INLINE Words zip_first(Bytes a, Bytes b) { return zip<0>(a, b); }
FD_INLINE Words zip_second(Bytes a, Bytes b) { return zip<8>(a, b); }

constexpr float kTopLevel = 127;
constexpr int level_bias(int /*bits*/) { return 0; }
constexpr bool has_short_sums(int /*bits*/) { return false; }
constexpr int kIntegerRows = 4;
FD_INLINE Ints widen_sums(Ints pairs) { return (Ints(Words(pairs) << 16) >> 16) + (pairs >> 16); }
template <int Bits>
FD_INLINE Ints dot_add(Ints sums, Bytes weights, Bytes inputs) {
  using Shorts = VectorOf<int16_t, sizeof(Bytes)>::Type;
  const auto even = [](Bytes bytes) FD_ALWAYS { return Shorts(Words(bytes) << 8) >> 8; };
  return sums +
         widen_sums(Ints(even(weights) * even(inputs) + (Shorts(weights) >> 8) * (Shorts(inputs) >> 8)));
}

FD_INLINE Floats add_product(Floats sum, Floats a, Floats b) { return fma(a, b, sum); }
FD_INLINE Words upper_halves(Words pairs) { return pairs & 0xffff0000u; }
#include "kernels/fp32_inputs.h"

#include "kernels/all.h"

}  // namespace fd::portable
