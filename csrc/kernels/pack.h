// Moves one output's weights into and out of a panel. layout.h describes the layout.
#pragma once

#include "float_block.h"

namespace foredraft {
namespace {

// One output's weights for one block of inputs, in a float format.
template <Format kFormat>
struct StoredFloats {
  static constexpr int kInterleave = interleave(kFormat);

  uint8_t bytes[weight_bytes(kFormat)];

  template <Format>
  FOREDRAFT_INLINE void write(const BlockPtr& block, int output) const {
    for (int line = 0; line < line_count(kFormat); ++line) {
      __builtin_memcpy(weights_at(kFormat, block, line, output), bytes + line * kInterleave,
                       kInterleave);
    }
  }

  template <Format>
  FOREDRAFT_INLINE void read(const BlockPtr& block, int output) {
    for (int line = 0; line < line_count(kFormat); ++line) {
      __builtin_memcpy(bytes + line * kInterleave, weights_at(kFormat, block, line, output),
                       kInterleave);
    }
  }
};

template <Format kFormat>
FOREDRAFT_INLINE auto empty_block() {
  if constexpr (is_quantized(kFormat)) {
    return QuantizedBlock{};
  } else {
    return StoredFloats<kFormat>{};
  }
}

template <Format kFormat>
FOREDRAFT_INLINE auto encode(const FloatBlock& values) {
  auto block = empty_block<kFormat>();
  if constexpr (is_quantized(kFormat)) {
    constexpr int kZeroPoint = traits(kFormat).zero_point;
    int8_t levels[kBlockSize];
    block.halves[0] = to_half(kFormat == Format::Int8 ? values.quantize_int8(levels)
                                                      : values.quantize_narrow(levels, kZeroPoint));
    for (int i = 0; i < kBlockSize; ++i) block.quants[i] = uint8_t(levels[i] + kZeroPoint);
  } else {
    values.write<kFormat>(block.bytes);
  }
  return block;
}

template <Format kFormat>
FOREDRAFT_INLINE void decode(Format, const StoredFloats<kFormat>& block, float* out) {
  FloatBlock::read<kFormat>(block.bytes, kBlockSize).template write<Format::F32>(out);
}

void decode(Format format, const QuantizedBlock& block, float* out) {
  const FormatTraits& own = traits(format);
  const int parts = parts_per_block(format), part_size = kBlockSize / parts;
  for (int part = 0; part < parts; ++part) {
    float scale = from_half(block.halves[0]), offset = from_half(block.halves[1]);
    if (has_superblocks(format)) {
      scale *= block.multipliers[part];
      offset *= block.multipliers[parts + part];
    } else if (own.scales == Scales::Exponent) {
      scale = Floats(splat(uint8_t(block.multipliers[0]) << 23))[0];
    }
    for (int i = part * part_size; i < (part + 1) * part_size; ++i) {
      const int quant = block.quants[i];
      const int level = has_levels(format) ? own.levels.values[quant] : quant - own.zero_point;
      out[i] = (float(level) * scale + offset) * own.unit;
    }
  }
}

template <Format kFrom, Format kTo>
void pack_floats_for(const uint8_t* row, int inputs, const BlockPtr& panel, int output) {
  for (int first = 0; first < inputs; first += kBlockSize, row += weight_bytes(kFrom)) {
    encode<kTo>(FloatBlock::read<kFrom>(row, inputs - first))
        .template write<kTo>(block_at(kTo, panel, first / kBlockSize), output);
  }
}

void pack_floats(Format from, const uint8_t* row, int inputs, Format to, BlockPtr panel,
                 int output) {
  with_format(from, [&](auto source) {
    constexpr Format kFrom = decltype(source)::value;
    if constexpr (!is_quantized(kFrom)) {
      with_format(to, [&](auto target) {
        constexpr Format kTo = decltype(target)::value;
        if constexpr (can_pack(kFrom, kTo)) pack_floats_for<kFrom, kTo>(row, inputs, panel, output);
      });
    }
  });
}

void unpack_row(Format format, BlockPtr panel, int output, int inputs, float* row) {
  with_format(format, [&](auto fixed) {
    auto block = empty_block<fixed.value>();
    for (int first = 0; first < inputs; first += kBlockSize) {
      block.template read<fixed.value>(block_at(fixed.value, panel, first / kBlockSize), output);
      decode(format, block, row + first);
    }
  });
}

}  // namespace
}  // namespace foredraft
