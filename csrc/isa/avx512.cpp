// Primitives for AVX-512. This is compiled three times: by itself, with VNNI, and with BF16 too.
#include <immintrin.h>

constexpr int kLanes = 16;
#include "vector.h"

namespace foredraft {
namespace {

constexpr RegisterTile kFloatTile{.rows = 4, .vectors = 2, .steps = 8};
constexpr QuantizedTile kQuantizedTile{.rows = 8, .vectors = 2};
constexpr Prefetch kPrefetch{.level = 2, .bytes = 8192, .bytes_for_few_rows = 2048};
constexpr int kAttentionRows = 12;

FOREDRAFT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}

FOREDRAFT_INLINE float sum_lanes(Floats x) { return _mm512_reduce_add_ps(x); }
FOREDRAFT_INLINE float max_lane(Floats x) { return _mm512_reduce_max_ps(x); }

FOREDRAFT_INLINE bool any_above(Floats x, Floats limit) {
  return _mm512_cmp_ps_mask(x, limit, _CMP_GT_OQ);
}

FOREDRAFT_INLINE Floats load_halves(const void* from) {
  return _mm512_cvtph_ps(load<__m256i>(from));
}

FOREDRAFT_INLINE void store_halves(void* to, Floats x) {
  store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

FOREDRAFT_INLINE void store_bytes(void* to, Ints x) { store(to, _mm512_cvtepi32_epi8(__m512i(x))); }

FOREDRAFT_INLINE Ints load_bytes(const void* from) {
  return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from)));
}

FOREDRAFT_INLINE Ints look_up(Bytes table, Ints indices) {
  return Ints(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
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
    return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
  }
};
#else
struct Pairs {
  static FOREDRAFT_INLINE Shorts multiply(Ints weights, Ints inputs) {
    return Shorts(_mm512_maddubs_epi16(__m512i(weights), __m512i(inputs)));
  }
  static FOREDRAFT_INLINE Ints widen(Shorts sums, Ints factors) {
    return Ints(_mm512_madd_epi16(__m512i(sums), __m512i(factors)));
  }
  // Repeats kLanes bytes across a vector.
  static FOREDRAFT_INLINE Bytes load_table(const void* from) {
    return Bytes(_mm512_broadcast_i32x4(load<__m128i>(from)));
  }
};

template <class Range>
using Dot = Int16Dot<Range, Pairs>;
#endif

#ifdef __AVX512BF16__
#define FOREDRAFT_HAS_BF16_DOT
FOREDRAFT_INLINE Floats bf16_dot(Floats sums, Uints weights, Ints inputs) {
  return _mm512_dpbf16_ps(sums, __m512bh(weights), __m512bh(inputs));
}
#endif

}  // namespace
}  // namespace foredraft

#include "../kernels/table.h"
