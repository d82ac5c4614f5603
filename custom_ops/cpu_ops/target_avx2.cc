// Intel Haswell and AMD Zen onwards.
#ifdef __x86_64__
#include <immintrin.h>

#include "target.h"

FD_BEGIN_TARGET("avx2,fma")
namespace fd::avx2 {

constexpr int kLanes = 8;
constexpr int kTileRows = 5;
constexpr int kTileVectors = 2;
#include "kernels/vector_types.h"

FD_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
FD_INLINE Bytes look_up(Bytes table, Bytes codes) {
  return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(codes)));
}
FD_INLINE Words zip_first(Bytes a, Bytes b) { return Words(_mm256_unpacklo_epi8(__m256i(a), __m256i(b))); }
FD_INLINE Words zip_second(Bytes a, Bytes b) { return Words(_mm256_unpackhi_epi8(__m256i(a), __m256i(b))); }

// The instruction wants one side unsigned, and leaves 16-bit sums of pairs. 4-bit levels are drawn so small
// that those need not be widened at each step, on the scale where they come nearest to whole numbers. The
// signs of 8-bit ones move to the inputs.
constexpr float kTopLevel = 34.6f;
constexpr int level_bias(int bits) { return bits == 4 ? 28 : 0; }
constexpr bool has_short_sums(int bits) { return bits == 4; }
constexpr int kIntegerRows = 5;
FD_INLINE Ints widen_sums(Ints pairs) {
  return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
}
// In assembly, or the compiler reorders the additions and runs out of registers.
template <int Bits>
FD_INLINE Ints dot_add(Ints sums, Bytes weights, Bytes inputs) {
  const __m256i levels = __m256i(weights), quads = __m256i(inputs);
  if (Bits == 4) {
    asm volatile("vpaddw %1, %0, %0" : "+x"(sums) : "x"(_mm256_maddubs_epi16(levels, quads)));
  } else {
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(levels), _mm256_sign_epi8(quads, levels));
    asm volatile("vpaddd %1, %0, %0" : "+x"(sums) : "x"(widen_sums(Ints(pairs))));
  }
  return sums;
}

#include "kernels/fp32_inputs.h"

#include "kernels/all.h"

}  // namespace fd::avx2
FD_END_TARGET
#endif
