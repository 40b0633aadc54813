// Primitives for AVX2 with FMA and F16C.
#include <immintrin.h>

constexpr int kLanes = 8;
#include "vector.h"

namespace foredraft {
namespace {

constexpr int kTileVectors = 1;
constexpr int kTileRows = 4;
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
  return greater(greater(four[0], four[2]), greater(four[1], four[3]));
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

FOREDRAFT_INLINE Ints add_pairs(__m256i shorts) {
  return Ints(_mm256_madd_epi16(shorts, _mm256_set1_epi16(1)));
}

// vpmaddubsw saturates on biased int8 weights, so the bias comes off and the sign moves to the
// inputs: 2 * 128 * 127 fits in 16 bits.
struct Int8Dot {
  struct Weights {
    __m256i signs, sizes;
  };
  static FOREDRAFT_INLINE Weights weights(Ints biased) {
    const __m256i values = __m256i(Words(biased) ^ 0x80808080);
    return {values, _mm256_abs_epi8(values)};
  }
  static FOREDRAFT_INLINE Ints start(int32_t) { return Ints{}; }
  static FOREDRAFT_INLINE Ints step(Ints sums, const Weights& weights, Ints inputs) {
    const __m256i flipped = _mm256_sign_epi8(__m256i(inputs), weights.signs);
    sums += add_pairs(_mm256_maddubs_epi16(weights.sizes, flipped));
    asm("" : "+x"(sums));  // Stops the compiler from deferring the additions and spilling.
    return sums;
  }
  static FOREDRAFT_INLINE Ints finish(Ints sums, int32_t) { return sums; }
};

// A whole block fits in 16-bit sums: 16 * 15 * 127 < 2^15.
struct Int4Dot {
  using Weights = Ints;
  static FOREDRAFT_INLINE Weights weights(Ints biased) { return biased; }
  static FOREDRAFT_INLINE Ints start(int32_t) { return Ints{}; }
  static FOREDRAFT_INLINE Ints step(Ints sums, Weights weights, Ints inputs) {
    const __m256i products = _mm256_maddubs_epi16(__m256i(weights), __m256i(inputs));
    sums = Ints(_mm256_add_epi16(__m256i(sums), products));
    asm("" : "+x"(sums));
    return sums;
  }
  static FOREDRAFT_INLINE Ints finish(Ints sums, int32_t correction) {
    return add_pairs(__m256i(sums)) + correction;
  }
};

}  // namespace
}  // namespace foredraft

#include "../kernels/table.h"
