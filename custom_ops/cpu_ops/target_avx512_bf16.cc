// AMD Zen 4 and Intel Cooper Lake onwards: one instruction multiplies and adds a pair of bf16 inputs.
#ifdef __x86_64__
#include <immintrin.h>

#include "target.h"

FD_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni,fma")
namespace fd::avx512_bf16 {

constexpr int kLanes = 16;
constexpr int kTileRows = 6;
constexpr int kTileVectors = 4;
#include "kernels/vector_types.h"

FD_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
FD_INLINE Bytes look_up(Bytes table, Bytes codes) {
  return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(codes)));
}
FD_INLINE Words zip_first(Bytes a, Bytes b) { return Words(_mm512_unpacklo_epi8(__m512i(a), __m512i(b))); }
FD_INLINE Words zip_second(Bytes a, Bytes b) { return Words(_mm512_unpackhi_epi8(__m512i(a), __m512i(b))); }

constexpr float kTopLevel = 127;
// The instruction wants one side unsigned.
constexpr int level_bias(int /*bits*/) { return 128; }
constexpr bool has_short_sums(int /*bits*/) { return false; }
constexpr int kIntegerRows = 6;
FD_INLINE Ints widen_sums(Ints pairs) {
  return Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
}
template <int Bits>
FD_INLINE Ints dot_add(Ints sums, Bytes weights, Bytes inputs) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
}

using Input = Bf16;
constexpr int kPasses = 1;

FD_INLINE void store_inputs(Input* to, Floats values) { store(to, _mm512_cvtneps_pbh(values)); }

FD_INLINE Floats load_inputs(const Input* from) {
  return Floats(__builtin_convertvector(load<VectorOf<Bf16, 32>::Type>(from), Words) << 16);
}

template <bool Crowded>
FD_INLINE Floats multiply_add(Floats sum, Words weights, const Input* pair, int /*pass*/) {
  return _mm512_dpbf16_ps(sum, __m512bh(weights), __m512bh(_mm512_set1_epi32(load<int32_t>(pair))));
}

#include "kernels/all.h"

}  // namespace fd::avx512_bf16
FD_END_TARGET
#endif
