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
// This and the next add in assembly, or the compiler moves sums about and runs out of registers.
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

FD_INLINE Floats add_product(Floats sum, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}
// Its mask stays in memory.
FD_INLINE Words upper_halves(Words pairs) {
  constexpr uint32_t k = 0xffff0000u;
  static constexpr Words kMask{k, k, k, k, k, k, k, k};
  Words upper;
  asm("vpand %2, %1, %0" : "=x"(upper) : "x"(pairs), "m"(kMask));
  return upper;
}
#include "kernels/fp32_inputs.h"

#include "kernels/all.h"

}  // namespace fd::avx2
FD_END_TARGET
#endif
