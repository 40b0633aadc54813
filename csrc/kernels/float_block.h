// A block of kBlockSize floats in registers, with the conversions that weights and inputs both use.
#pragma once

namespace foredraft {
namespace {

typedef uint16_t Bfloats __attribute__((vector_size(kLanes * 2)));

FOREDRAFT_INLINE Half to_half(float value) {
  Half halves[kLanes];
  store_halves(halves, splat(value));
  return halves[0];
}

FOREDRAFT_INLINE float from_half(Half value) {
  const Half halves[kLanes] = {value};
  return load_halves(halves)[0];
}

// Loads and stores kLanes consecutive numbers of a float format.
template <Format kFormat>
struct FloatLanes;

template <>
struct FloatLanes<Format::F32> {
  static FOREDRAFT_INLINE Floats read(const void* from) { return load<Floats>(from); }
  static FOREDRAFT_INLINE void write(void* to, Floats x) { store(to, x); }
};

template <>
struct FloatLanes<Format::F16> {
  static FOREDRAFT_INLINE Floats read(const void* from) { return load_halves(from); }
  static FOREDRAFT_INLINE void write(void* to, Floats x) { store_halves(to, x); }
};

// A bf16 number is the top half of a float's bits.
template <>
struct FloatLanes<Format::BF16> {
  static FOREDRAFT_INLINE Floats read(const void* from) {
    return Floats(__builtin_convertvector(load<Bfloats>(from), Uints) << 16);
  }
  static FOREDRAFT_INLINE void write(void* to, Floats x) {
    const Uints to_nearest_even = Uints(x) + 0x7FFF + (Uints(x) >> 16 & 1);
    // Rounding would turn some NaNs into zero or infinity.
    const Uints bits = x == x ? to_nearest_even >> 16 : Uints{} + 0x7FC0;
    store(to, __builtin_convertvector(bits, Bfloats));
  }
};

struct FloatBlock {
  Floats vectors[kBlockVectors];

  // Reads the first kBlockSize of `count` numbers. If there are fewer, the rest are zeros.
  template <Format kFormat>
  static FOREDRAFT_INLINE FloatBlock read(const void* source, int count) {
    constexpr int kElementBytes = traits(kFormat).bits / 8;
    uint8_t padded[weight_bytes(kFormat)];
    const uint8_t* bytes = static_cast<const uint8_t*>(source);
    if (count < kBlockSize) {
      __builtin_memset(padded, 0, sizeof padded);
      __builtin_memcpy(padded, source, count * kElementBytes);
      bytes = padded;
    }
    FloatBlock block;
    for (Floats& vector : block.vectors) {
      vector = FloatLanes<kFormat>::read(bytes);
      bytes += kLanes * kElementBytes;
    }
    return block;
  }

  template <Format kFormat>
  FOREDRAFT_INLINE void write(void* target) const {
    uint8_t* bytes = static_cast<uint8_t*>(target);
    for (const Floats vector : vectors) {
      FloatLanes<kFormat>::write(bytes, vector);
      bytes += kLanes * traits(kFormat).bits / 8;
    }
  }

  template <class Transform>
  FOREDRAFT_INLINE float max_by(Transform transform) const {
    Floats top = transform(vectors[0]);
    for (int v = 1; v < kBlockVectors; ++v) top = max_of(transform(vectors[v]), top);
    return max_lane(top);
  }

  // Writes quants in [-127, 127], and returns the scale amax / 127. Here amax is the largest
  // absolute value, or `min_amax` if that is larger. A block with an infinity or a NaN gets the
  // scale NaN, so that the overflow reaches the logits and is noticed.
  FOREDRAFT_INLINE float quantize_int8(int8_t* quants, float min_amax = 0) const {
    const float amax = max_of(min_amax, max_by([](Floats x) { return abs_lanes(x); }));
    const float inverse = amax > 0x1p-100f ? 127 / amax : 0;
    Floats zero_or_nan{};
    for (int v = 0; v < kBlockVectors; ++v) {
      store_bytes(quants + v * kLanes, round_to_ints(vectors[v] * inverse));
      zero_or_nan += vectors[v] * 0.0f;
    }
    return amax / 127 + sum_lanes(zero_or_nan);
  }

  // Writes quants in [-limit, limit), where -limit stands for the number of largest magnitude.
  // Returns the scale with the least squared error for those quants, which is sum(q * x) / sum(q *
  // q).
  FOREDRAFT_INLINE float quantize_narrow(int8_t* quants, float limit) const {
    const float high = max_by([](Floats x) { return x; });
    const float low = -max_by([](Floats x) { return -x; });
    const float extreme = high > -low ? high : low;
    const float inverse = max_of(high, -low) > 0x1p-100f ? -limit / extreme : 0;
    Floats sum_qx{}, sum_qq{};
    for (int v = 0; v < kBlockVectors; ++v) {
      const Ints rounded = round_to_ints(min_of(vectors[v] * inverse, splat(limit - 1)));
      store_bytes(quants + v * kLanes, rounded);
      sum_qx += to_floats(rounded) * vectors[v];
      sum_qq += to_floats(rounded) * to_floats(rounded);
    }
    return sum_lanes(sum_qx) / max_of(sum_lanes(sum_qq), 1.0f);
  }
};

}  // namespace
}  // namespace foredraft
