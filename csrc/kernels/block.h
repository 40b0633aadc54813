// A block of kBlock numbers in registers, and its conversions. Weights and inputs share them.
#pragma once

namespace foredraft {
namespace {

constexpr int kBlockVectors = kBlock / kLanes;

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

constexpr int element_bytes(Format format) { return format == Format::F32 ? 4 : 2; }

struct Block {
  Floats parts[kBlockVectors];

  // Reads `count` plain numbers, or kBlock if there are more, and pads with zeros.
  FOREDRAFT_INLINE Block(Format format, const void* source, int count) {
    uint8_t padded[kBlock * sizeof(float)];
    const uint8_t* bytes = static_cast<const uint8_t*>(source);
    if (count < kBlock) {
      __builtin_memset(padded, 0, sizeof padded);
      __builtin_memcpy(padded, source, count * element_bytes(format));
      bytes = padded;
    }
    for (Floats& part : parts) {
      if (format == Format::F32) {
        part = load<Floats>(bytes);
      } else if (format == Format::F16) {
        part = load_halves(bytes);
      } else {
        part = Floats(__builtin_convertvector(load<Bfloats>(bytes), Words) << 16);
      }
      bytes += kLanes * element_bytes(format);
    }
  }

  FOREDRAFT_INLINE void write(Format format, void* target) const {
    uint8_t* bytes = static_cast<uint8_t*>(target);
    for (const Floats part : parts) {
      if (format == Format::F32) {
        store(bytes, part);
      } else if (format == Format::F16) {
        store_halves(bytes, part);
      } else {
        const Words to_nearest_even = Words(part) + 0x7FFF + (Words(part) >> 16 & 1);
        store(bytes, __builtin_convertvector(to_nearest_even >> 16, Bfloats));
      }
      bytes += kLanes * element_bytes(format);
    }
  }

  template <class Measure>
  FOREDRAFT_INLINE float largest(Measure measure) const {
    Floats top = measure(parts[0]);
    for (int part = 1; part < kBlockVectors; ++part) top = greater(measure(parts[part]), top);
    return max_lane(top);
  }

  // Rounds to levels in [-127, 127], with `span` at 127 if no number is larger, and returns the
  // scale. A block that is not finite gets a scale that is not either.
  FOREDRAFT_INLINE float to_int8(int8_t* levels, float span = 0) const {
    const float size = greater(span, largest([](Floats x) { return magnitude(x); }));
    const float inverse = size > 0x1p-100f ? 127 / size : 0;
    Floats zeros{};
    for (int part = 0; part < kBlockVectors; ++part) {
      store_bytes(levels + part * kLanes, round_to_ints(parts[part] * inverse));
      zeros += parts[part] * 0.0f;
    }
    return size / 127 + sum_lanes(zeros);
  }

  // Rounds to levels in [-8, 7], with the largest number at -8, and returns the scale that fits
  // those levels best by least squares.
  FOREDRAFT_INLINE float to_int4(int8_t* levels) const {
    const float high = largest([](Floats x) { return x; });
    const float low = -largest([](Floats x) { return -x; });
    const float extreme = high > -low ? high : low;
    const float inverse = greater(high, -low) > 0x1p-100f ? -8 / extreme : 0;
    Floats overlap{}, energy{};
    for (int part = 0; part < kBlockVectors; ++part) {
      const Ints rounded = round_to_ints(lesser(parts[part] * inverse, splat(7.0f)));
      store_bytes(levels + part * kLanes, rounded);
      overlap += to_floats(rounded) * parts[part];
      energy += to_floats(rounded) * to_floats(rounded);
    }
    return sum_lanes(overlap) / greater(sum_lanes(energy), 1.0f);
  }
};

}  // namespace
}  // namespace foredraft
