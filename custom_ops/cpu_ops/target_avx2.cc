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

#include "kernels/fp32_inputs.h"

#include "kernels/all.h"

}  // namespace fd::avx2
FD_END_TARGET
#endif
