// Where the bits of a block's quants lie, and how one output's block is written and read.
//
// A step is the quants of four consecutive inputs, one in each byte of a 32-bit word, so a block
// has eight steps. With quants of b bits it has b lines. The first b steps are the low b bits of
// those lines' bytes, so one mask extracts each. The high bits of the lines, from line 0 on, hold
// the other steps in order. At four bits, then, steps 4 to 7 are the high nibbles.
#pragma once

#include "inline.h"
#include "layout.h"

namespace foredraft {
namespace {

constexpr int kBlockSteps = kBlockSize / 4;

// Some consecutive bits of a step's quants, which are in one line.
struct BitField {
  int line;
  int line_bit, quant_bit;  // The lowest bit's place in the line's bytes, and in the quants.
  int size;

  constexpr uint32_t quant_mask() const { return ((1u << size) - 1) * 0x01010101 << quant_bit; }
};

// The field that starts at bit `quant_bit` of the quants.
constexpr BitField field_of(int bits, int step, int quant_bit) {
  if (step < bits) return {step, 0, 0, bits};
  const int spare = 8 - bits, place = (step - bits) * bits + quant_bit;
  const int left_in_line = spare - place % spare, left_in_quant = bits - quant_bit;
  return {place / spare, bits + place % spare, quant_bit,
          left_in_line < left_in_quant ? left_in_line : left_in_quant};
}

// Extracts one step. `line_at` gives a line's word, or a vector of words for neighbouring outputs.
template <int Bits, int Step, int QuantBit = 0, class LineAt>
FOREDRAFT_INLINE auto unpack_step(const LineAt& line_at) {
  constexpr BitField kField = field_of(Bits, Step, QuantBit);
  const auto part =
      line_at(kField.line) >> (kField.line_bit - kField.quant_bit) & kField.quant_mask();
  if constexpr (QuantBit + kField.size == Bits) {
    return part;
  } else {
    return part | unpack_step<Bits, Step, QuantBit + kField.size>(line_at);
  }
}

// The reverse, into lines that start as zeros.
template <int Bits, int Step, int QuantBit = 0>
FOREDRAFT_INLINE void pack_step(uint32_t quants, uint32_t* lines) {
  constexpr BitField kField = field_of(Bits, Step, QuantBit);
  constexpr uint32_t kMask = kField.quant_mask();
  lines[kField.line] |= (quants & kMask) << (kField.line_bit - kField.quant_bit);
  if constexpr (QuantBit + kField.size < Bits) {
    pack_step<Bits, Step, QuantBit + kField.size>(quants, lines);
  }
}

// One output's weights for one block of inputs. formats.h says which fields a format uses.
struct QuantizedBlock {
  uint8_t quants[kBlockSize];
  Half halves[2];
  int8_t multipliers[4];

  template <Format kFormat>
  FOREDRAFT_INLINE void write(const BlockPtr& block, int output) const {
    constexpr int kBits = traits(kFormat).bits;
    uint32_t lines[kBits] = {};
    unrolled<kBlockSteps>([&](auto step) FOREDRAFT_INLINE_LAMBDA {
      pack_step<kBits, step.value>(load<uint32_t>(quants + 4 * step.value), lines);
    });
    FOREDRAFT_UNROLL
    for (int line = 0; line < kBits; ++line) {
      store(weights_at(kFormat, block, line, output), lines[line]);
    }
    for (int i = 0; i < half_count(kFormat); ++i)
      block.halves[i * kPanelWidth + output] = halves[i];
    for (int i = 0; i < multiplier_count(kFormat); ++i) {
      block.multipliers[i * kPanelWidth + output] = multipliers[i];
    }
  }

  template <Format kFormat>
  FOREDRAFT_INLINE void read(const BlockPtr& block, int output) {
    const auto line_at = [&](int line) {
      return load<uint32_t>(weights_at(kFormat, block, line, output));
    };
    unrolled<kBlockSteps>([&](auto step) {
      store(quants + 4 * step.value, unpack_step<traits(kFormat).bits, step.value>(line_at));
    });
    for (int i = 0; i < half_count(kFormat); ++i)
      halves[i] = block.halves[i * kPanelWidth + output];
    for (int i = 0; i < multiplier_count(kFormat); ++i) {
      multipliers[i] = block.multipliers[i * kPanelWidth + output];
    }
  }
};

}  // namespace
}  // namespace foredraft
