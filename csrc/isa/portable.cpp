// Primitives for any processor, in the compiler's generic vectors.
constexpr int kLanes = 4;
#include "vector.h"

namespace foredraft {
namespace {

constexpr RegisterTile kFloatTile{.rows = 2, .vectors = 1, .steps = 8};
constexpr QuantizedTile kQuantizedTile{.rows = 1, .vectors = 1};
constexpr Prefetch kPrefetch{.level = 1, .bytes = 4096, .bytes_for_few_rows = 2048};
constexpr int kAttentionRows = 4;

typedef Half Halves __attribute__((vector_size(kLanes * 2)));

// This rounds twice, because a fused multiply-add is a slow library call on a processor without
// one.
FOREDRAFT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

FOREDRAFT_INLINE float sum_lanes(Floats x) { return (x[0] + x[2]) + (x[1] + x[3]); }

FOREDRAFT_INLINE float max_lane(Floats x) { return max_of(max_of(x[0], x[2]), max_of(x[1], x[3])); }

FOREDRAFT_INLINE bool any_above(Floats x, Floats limit) {
  const Ints above = x > limit;
  return above[0] | above[1] | above[2] | above[3];
}

// The difference between the exponent biases of 32-bit and 16-bit floats, in a float's bits.
constexpr uint32_t kExponentBiasGap = (127 - 15) << 23;

FOREDRAFT_INLINE Floats load_halves(const void* from) {
  const Uints halves = __builtin_convertvector(load<Halves>(from), Uints);
  const Uints absolute = halves & 0x7FFF;
  const Uints normal = (absolute << 13) + kExponentBiasGap;
  const Uints subnormal = Uints(to_floats(Ints(absolute)) * 0x1p-24f);
  const Uints bits = absolute < 0x400    ? subnormal
                     : absolute < 0x7C00 ? normal
                                         : normal + kExponentBiasGap;
  return Floats(bits | (halves & 0x8000) << 16);
}

FOREDRAFT_INLINE void store_halves(void* to, Floats x) {
  const Floats absolute = abs_lanes(x);
  const Uints bits = Uints(absolute);
  const Uints normal = (bits - kExponentBiasGap + 0xFFF + (bits >> 13 & 1)) >> 13;
  const Uints subnormal = Uints(round_to_ints(absolute * 0x1p24f));
  const Uints inf_or_nan = absolute == absolute ? Uints{} + 0x7C00 : Uints{} + 0x7E00;
  const Uints halves = absolute < 0x1p-14f ? subnormal : absolute < 0x1p16f ? normal : inf_or_nan;
  store(to, __builtin_convertvector(halves | (Uints(x) >> 16 & 0x8000), Halves));
}

FOREDRAFT_INLINE void store_bytes(void* to, Ints x) {
  for (int lane = 0; lane < kLanes; ++lane) static_cast<int8_t*>(to)[lane] = int8_t(x[lane]);
}

FOREDRAFT_INLINE Ints load_bytes(const void* from) {
  const auto* bytes = static_cast<const int8_t*>(from);
  return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
}

// Inlining this into every step of a matmul would take minutes to compile.
__attribute__((noinline)) Ints look_up(Bytes table, Ints indices) {
  Bytes found = Bytes(indices);
  for (size_t i = 0; i < sizeof found; ++i) found[i] = table[found[i]];
  return Ints(found);
}

}  // namespace
}  // namespace foredraft

#include "integer_dot.h"

namespace foredraft {
namespace {

// Even and odd bytes are multiplied apart, in 16-bit lanes. One product fits in 16 bits but the sum
// of two does not, so products are widened before they are added.
template <class Range>
struct Dot : Int32Dot<Range> {
  struct WeightVector {
    Shorts even, odd;
  };
  static FOREDRAFT_INLINE WeightVector load_weights(Ints quants) {
    return {Shorts(quants & 0x00FF00FF), Shorts(quants >> 8 & 0x00FF00FF)};
  }
  static FOREDRAFT_INLINE Ints step(Ints sums, const WeightVector& weights, Ints inputs) {
    const Shorts even = Shorts(Uints(inputs) << 8) >> 8, odd = Shorts(inputs) >> 8;
    return sums + add_pairs(weights.even * even) + add_pairs(weights.odd * odd);
  }

 private:
  static FOREDRAFT_INLINE Ints add_pairs(Shorts x) {
    return (Ints(Uints(x) << 16) >> 16) + (Ints(x) >> 16);
  }
};

}  // namespace
}  // namespace foredraft

#include "../kernels/table.h"
