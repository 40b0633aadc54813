// Primitives for 64-bit Arm with the dot product extension.
#include <arm_neon.h>

constexpr int kLanes = 4;
#include "vector.h"

namespace foredraft {
namespace {

constexpr RegisterTile kFloatTile{.rows = 4, .vectors = 2, .steps = 8};
constexpr QuantizedTile kQuantizedTile{.rows = 6, .vectors = 4};
constexpr Prefetch kPrefetch{.level = 1, .bytes = 4096, .bytes_for_few_rows = 2048};
constexpr int kAttentionRows = 12;

FOREDRAFT_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

FOREDRAFT_INLINE float sum_lanes(Floats x) { return vaddvq_f32(x); }
FOREDRAFT_INLINE float max_lane(Floats x) { return vmaxvq_f32(x); }

FOREDRAFT_INLINE bool any_above(Floats x, Floats limit) { return vmaxvq_u32(vcgtq_f32(x, limit)); }

FOREDRAFT_INLINE Floats load_halves(const void* from) {
  return vcvt_f32_f16(load<float16x4_t>(from));
}

FOREDRAFT_INLINE void store_halves(void* to, Floats x) { store(to, vcvt_f16_f32(x)); }

FOREDRAFT_INLINE void store_bytes(void* to, Ints x) {
  const int16x4_t shorts = vmovn_s32(x);
  store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}

FOREDRAFT_INLINE Ints load_bytes(const void* from) {
  const int8x8_t bytes = vreinterpret_s8_s32(vdup_n_s32(load<int32_t>(from)));
  return vmovl_s16(vget_low_s16(vmovl_s8(bytes)));
}

FOREDRAFT_INLINE Ints look_up(Bytes table, Ints indices) {
  return Ints(vqtbl1q_u8(table, Bytes(indices)));
}

}  // namespace
}  // namespace foredraft

#include "integer_dot.h"

namespace foredraft {
namespace {

// sdot multiplies signed bytes. Quants below 128 are those already. The others have the zero point
// 128, which flipping their top bit subtracts.
template <class Range>
struct Dot : Int32Dot<Range> {
  static FOREDRAFT_INLINE Ints load_weights(Ints quants) {
    static_assert(Range::kMaxQuant < 128 || Range::kZeroPoint == 128);
    return Range::kMaxQuant < 128 ? quants : Ints(Uints(quants) ^ 0x80808080);
  }
  static FOREDRAFT_INLINE Ints step(Ints sums, Ints weights, Ints inputs) {
    return vdotq_s32(sums, vreinterpretq_s8_s32(weights), vreinterpretq_s8_s32(inputs));
  }
};

}  // namespace
}  // namespace foredraft

#include "../kernels/table.h"
