// Primitives for AVX2 with FMA and F16C. This is compiled twice, with and without AVX-VNNI.
#include <immintrin.h>

constexpr int kLanes = 8;
#include "vector.h"

namespace foredraft {
namespace {

constexpr RegisterTile kFloatTile{.rows = 2, .vectors = 2, .steps = 4};
constexpr QuantizedTile kQuantizedTile{.rows = 6, .vectors = 2};
constexpr Prefetch kPrefetch{.level = 1, .bytes = 4096, .bytes_for_few_rows = 2048};
constexpr int kAttentionRows = 6;

FOREDRAFT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

FOREDRAFT_INLINE float sum_lanes(Floats x) {
  const __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  return (four[0] + four[2]) + (four[1] + four[3]);
}

FOREDRAFT_INLINE float max_lane(Floats x) {
  const __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  return max_of(max_of(four[0], four[2]), max_of(four[1], four[3]));
}

FOREDRAFT_INLINE bool any_above(Floats x, Floats limit) {
  return _mm256_movemask_ps(_mm256_cmp_ps(x, limit, _CMP_GT_OQ));
}

FOREDRAFT_INLINE Floats load_halves(const void* from) {
  return _mm256_cvtph_ps(load<__m128i>(from));
}

FOREDRAFT_INLINE void store_halves(void* to, Floats x) {
  store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

FOREDRAFT_INLINE void store_bytes(void* to, Ints x) {
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

FOREDRAFT_INLINE Ints load_bytes(const void* from) {
  return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

FOREDRAFT_INLINE Ints look_up(Bytes table, Ints indices) {
  return Ints(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

}  // namespace
}  // namespace foredraft

#include "integer_dot.h"

namespace foredraft {
namespace {

#ifdef FOREDRAFT_VNNI
template <class Range>
struct Dot : Int32Dot<Range> {
  static FOREDRAFT_INLINE Ints step(Ints sums, Ints weights, Ints inputs) {
    return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(inputs)));
  }
};
#else
struct Pairs {
  static FOREDRAFT_INLINE Shorts multiply(Ints weights, Ints inputs) {
    return Shorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)));
  }
  static FOREDRAFT_INLINE Ints widen(Shorts sums, Ints factors) {
    return Ints(_mm256_madd_epi16(__m256i(sums), __m256i(factors)));
  }
  // Repeats kLanes bytes across a vector.
  static FOREDRAFT_INLINE Bytes load_table(const void* from) {
    return Bytes(_mm256_set1_epi64x(load<int64_t>(from)));
  }
};

template <class Range>
using Dot = Int16Dot<Range, Pairs>;
#endif

}  // namespace
}  // namespace foredraft

#include "../kernels/table.h"
