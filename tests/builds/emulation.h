// Plain loops for the instructions of AVX-VNNI and AVX-512 that the kernels use, as Intel's manual
// defines them. The `emulated` build includes this before every file.
#include <cpuid.h>
#include <immintrin.h>

// The dispatcher is told that the processor has every instruction set.
#define __builtin_cpu_supports(name) true
#define __get_cpuid_count(leaf, subleaf, eax, ebx, ecx, edx) (*(eax) = ~0u)

#ifdef FOREDRAFT_ISA
#define asm(...)  // No register holds 512 bits here.

#ifdef __AVX2__
namespace emulation {
namespace {

template <class T, int Bytes>
struct Lanes {
  T at[Bytes / sizeof(T)];
};

template <class T, class Vector>
Lanes<T, sizeof(Vector)> lanes(Vector vector) {
  return __builtin_bit_cast(Lanes<T, sizeof(Vector)>, vector);
}

template <class Vector, class T, class Lane>
Vector each(Lane lane) {
  Lanes<T, sizeof(Vector)> result;
  for (int i = 0; i < int(sizeof(Vector) / sizeof(T)); ++i) result.at[i] = T(lane(i));
  return __builtin_bit_cast(Vector, result);
}

template <class Vector>
Vector dpbusd(Vector sums, Vector a, Vector b) {
  const auto s = lanes<int>(sums);
  const auto u = lanes<unsigned char>(a);
  const auto x = lanes<signed char>(b);
  return each<Vector, int>([&](int i) {
    int sum = s.at[i];
    for (int k = 4 * i; k < 4 * i + 4; ++k) sum += u.at[k] * x.at[k];
    return sum;
  });
}

inline __m512i maddubs(__m512i a, __m512i b) {
  const auto u = lanes<unsigned char>(a);
  const auto x = lanes<signed char>(b);
  return each<__m512i, short>([&](int i) {
    const int sum = u.at[2 * i] * x.at[2 * i] + u.at[2 * i + 1] * x.at[2 * i + 1];
    return sum > 32767 ? 32767 : sum < -32768 ? -32768 : sum;
  });
}

inline __m512i madd(__m512i a, __m512i b) {
  const auto x = lanes<short>(a), y = lanes<short>(b);
  return each<__m512i, int>(
      [&](int i) { return x.at[2 * i] * y.at[2 * i] + x.at[2 * i + 1] * y.at[2 * i + 1]; });
}

inline __m512i broadcast_i32x4(__m128i four) {
  return each<__m512i, int>([&](int i) { return lanes<int>(four).at[i % 4]; });
}

inline __m512i shuffle_epi8(__m512i table, __m512i indices) {
  const auto from = lanes<signed char>(table), index = lanes<signed char>(indices);
  return each<__m512i, signed char>(
      [&](int i) { return index.at[i] < 0 ? 0 : from.at[i / 16 * 16 + index.at[i] % 16]; });
}

inline __m512i cvtepi8_epi32(__m128i bytes) {
  return each<__m512i, int>([&](int i) { return lanes<signed char>(bytes).at[i]; });
}

inline __m128i cvtepi32_epi8(__m512i ints) {
  const auto from = lanes<int>(ints);
  return each<__m128i, signed char>([&](int i) { return from.at[i]; });
}

inline __m512 cvtph_ps(__m256i halves) {
  const auto from = lanes<unsigned short>(halves);
  return each<__m512, float>([&](int i) { return _cvtsh_ss(from.at[i]); });
}

inline __m256i cvtps_ph(__m512 x, int) {
  return each<__m256i, unsigned short>(
      [&](int i) { return _cvtss_sh(x[i], _MM_FROUND_TO_NEAREST_INT); });
}

inline __m512 fmadd(__m512 a, __m512 b, __m512 c) {
  return each<__m512, float>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}

inline float reduce_add(__m512 x) {
  for (int i = 1; i < 16; ++i) x[0] += x[i];
  return x[0];
}

inline float reduce_max(__m512 x) {
  for (int i = 1; i < 16; ++i) x[0] = x[0] > x[i] ? x[0] : x[i];
  return x[0];
}

inline int greater_mask(__m512 a, __m512 b, int) {
  int mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (a[i] > b[i]) << i;
  return mask;
}

}  // namespace
}  // namespace emulation

#define _mm256_dpbusd_avx_epi32 emulation::dpbusd
#define _mm512_dpbusd_epi32 emulation::dpbusd
#define _mm512_maddubs_epi16 emulation::maddubs
#define _mm512_madd_epi16 emulation::madd
#define _mm512_broadcast_i32x4 emulation::broadcast_i32x4
#define _mm512_shuffle_epi8 emulation::shuffle_epi8
#define _mm512_cvtepi8_epi32 emulation::cvtepi8_epi32
#define _mm512_cvtepi32_epi8 emulation::cvtepi32_epi8
#define _mm512_cvtph_ps emulation::cvtph_ps
#define _mm512_cvtps_ph emulation::cvtps_ph
#define _mm512_fmadd_ps emulation::fmadd
#define _mm512_reduce_add_ps emulation::reduce_add
#define _mm512_reduce_max_ps emulation::reduce_max
#define _mm512_cmp_ps_mask emulation::greater_mask
#endif
#endif
