// The two sources of one block's weights for a quantized matmul. Both number the panel's vectors of
// kLanes outputs by `v`, and provide:
//   weights<Step>(v)  One step's weights, ready for the format's Dot.
//   factors(v)        The block's BlockFactors.
#pragma once

namespace foredraft {
namespace {

// A format's levels as unsigned bytes, repeated across a vector.
FOREDRAFT_INLINE Bytes level_table(Format format) {
  Bytes table{};
  for (size_t i = 0; i < sizeof table; ++i) {
    table[i] = uint8_t(traits(format).levels.values[i % 16] + traits(format).zero_point);
  }
  return table;
}

// What a block's integer sums are multiplied by, for kLanes outputs. A format with superblocks has
// multipliers and no scale, and its offsets are in units of the superblock's scale.
template <Format kFormat>
struct BlockFactors {
  Floats scale;
  Ints multipliers[parts_per_block(kFormat)];
  Floats offsets[parts_per_block(kFormat)];
};

// Reads from the matrix, and so unpacks the weights each time that they are needed.
template <Format kFormat>
struct PackedWeights {
  BlockPtr block;
  Bytes levels;
  const Floats* offset_units;  // For each vector, the superblock's offset over its scale.

  template <int Step>
  FOREDRAFT_INLINE auto weights(int v) const {
    const auto line_at = [&](int line) FOREDRAFT_INLINE_LAMBDA {
      return load<Uints>(weights_at(kFormat, block, line, v * kLanes));
    };
    const Ints quants = Ints(unpack_step<traits(kFormat).bits, Step>(line_at));
    return Dot<RangeOf<kFormat>>::load_weights(has_levels(kFormat) ? look_up(levels, quants)
                                                                   : quants);
  }

  FOREDRAFT_INLINE BlockFactors<kFormat> factors(int v) const {
    BlockFactors<kFormat> factors;
    load_factors(v, factors);
    return factors;
  }

  // Copying a struct of vectors is slow, so this fills one in place.
  FOREDRAFT_INLINE void load_factors(int v, BlockFactors<kFormat>& factors) const {
    constexpr int kParts = parts_per_block(kFormat);
    constexpr bool kHasOffset = traits(kFormat).has_offset;
    const int8_t* bytes = block.multipliers + v * kLanes;
    if constexpr (has_superblocks(kFormat)) {
      FOREDRAFT_UNROLL
      for (int part = 0; part < kParts; ++part, bytes += kPanelWidth) {
        // The types with offsets have no negative multipliers for their scales.
        factors.multipliers[part] =
            Dot<RangeOf<kFormat>>::template load_multipliers<!kHasOffset>(bytes);
        if (kHasOffset) {
          factors.offsets[part] =
              offset_units[v] * to_floats(load_bytes(bytes + kParts * kPanelWidth));
        }
      }
    } else if constexpr (traits(kFormat).scales == Scales::Exponent) {
      factors.scale = Floats((load_bytes(bytes) & 0xFF) << 23);
    } else {
      factors.scale = load_halves(block.halves + v * kLanes);
      if (kHasOffset) factors.offsets[0] = load_halves(block.halves + kPanelWidth + v * kLanes);
    }
  }
};

// A copy in the L1 cache, which is unpacked once for many rows.
template <Format kFormat>
class UnpackedWeights {
 public:
  FOREDRAFT_INLINE void set(const PackedWeights<kFormat>& packed) {
    for (int v = 0; v < kPanelVectors; ++v) {
      unrolled<kBlockSteps>([&](auto step) FOREDRAFT_INLINE_LAMBDA {
        weights_[v][step.value] = packed.template weights<step.value>(v);
      });
      packed.load_factors(v, factors_[v]);
    }
    // Stops the compiler from holding these in registers too, only to spill them.
    asm volatile("" : : "r"(this) : "memory");
  }

  template <int Step>
  FOREDRAFT_INLINE auto weights(int v) const {
    return weights_[v][Step];
  }

  FOREDRAFT_INLINE const BlockFactors<kFormat>& factors(int v) const { return factors_[v]; }

 private:
  typename Dot<RangeOf<kFormat>>::WeightVector weights_[kPanelVectors][kBlockSteps];
  BlockFactors<kFormat> factors_[kPanelVectors];
};

}  // namespace
}  // namespace foredraft
