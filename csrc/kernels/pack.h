// Moves one output's weights into and out of a panel. layout.h describes the formats.
#pragma once

#include "block.h"

namespace foredraft {
namespace {

// Every format gives an output a cell of a few bytes in each line of kPanel cells.
template <Format kFormat>
struct Cells {
  static constexpr int kBytes = kFormat == Format::F16 ? 2 : 4;
  static constexpr int kCount = kBlock * weight_bits(kFormat) / 8 / kBytes;

  static FOREDRAFT_INLINE void scatter(const uint8_t* cells, const BlockPlace& block, int output) {
    for (int line = 0; line < kCount; ++line) {
      __builtin_memcpy(at(block, line, output), cells + line * kBytes, kBytes);
    }
  }

  static FOREDRAFT_INLINE void gather(const BlockPlace& block, int output, uint8_t* cells) {
    for (int line = 0; line < kCount; ++line) {
      __builtin_memcpy(cells + line * kBytes, at(block, line, output), kBytes);
    }
  }

  static FOREDRAFT_INLINE uint8_t* at(const BlockPlace& block, int line, int output) {
    return weights_at(kFormat, block, line * kPanel * kBytes) + output * kBytes;
  }
};

template <Format kFormat>
FOREDRAFT_INLINE void pack_block(const Block& block, const BlockPlace& packed, int output) {
  int8_t levels[kBlock];
  uint8_t cells[kBlock * sizeof(float)];
  if constexpr (kFormat == Format::Int8) {
    packed.scales[output] = to_half(block.to_int8(levels));
    for (int i = 0; i < kBlock; ++i) cells[i] = uint8_t(levels[i] + 128);
  } else if constexpr (kFormat == Format::Int4) {
    packed.scales[output] = to_half(block.to_int4(levels));
    for (int i = 0; i < kBlock / 2; ++i) {
      cells[i] = uint8_t((levels[i] + 8) + (levels[i + kBlock / 2] + 8) * 16);
    }
  } else {
    block.write(kFormat, cells);
  }
  Cells<kFormat>::scatter(cells, packed, output);
}

template <Format kFormat>
FOREDRAFT_INLINE void repack_block(const uint8_t* stored, const BlockPlace& packed, int output) {
  for (int i = 0; i < scale_count(kFormat); ++i, stored += sizeof(Half)) {
    packed.scales[i * kPanel + output] = load<Half>(stored);
  }
  uint8_t cells[kBlock * weight_bits(kFormat) / 8];
  for (size_t i = 0; i < sizeof cells; ++i) cells[i] = stored[i] ^ (kFormat == Format::Int8) * 128;
  Cells<kFormat>::scatter(cells, packed, output);
}

template <Format kFormat>
FOREDRAFT_INLINE void unpack_block(const BlockPlace& packed, int output, float* out) {
  uint8_t cells[kBlock * sizeof(float)];
  Cells<kFormat>::gather(packed, output, cells);
  if constexpr (kFormat == Format::Int8) {
    const float scale = from_half(packed.scales[output]);
    for (int i = 0; i < kBlock; ++i) out[i] = float(cells[i] - 128) * scale;
  } else if constexpr (weight_bits(kFormat) == 4) {
    const float scale = from_half(packed.scales[output]);
    const float offset =
        kFormat == Format::Int4 ? -8 * scale : from_half(packed.scales[kPanel + output]);
    for (int i = 0; i < kBlock / 2; ++i) {
      out[i] = float(cells[i] % 16) * scale + offset;
      out[i + kBlock / 2] = float(cells[i] / 16) * scale + offset;
    }
  } else {
    Block(kFormat, cells, kBlock).write(Format::F32, out);
  }
}

void pack_row(Format from, const uint8_t* row, int inputs, Format to, BlockPlace panel,
              int output) {
  with_format(to, [&](auto format) {
    for (int first = 0; first < inputs; first += kBlock, panel = later(format.value, panel, 1)) {
      const uint8_t* stored = row + first / kBlock * stored_block_bytes(from);
      if (scale_count(from)) {
        repack_block<format.value>(stored, panel, output);
      } else if constexpr (format.value != Format::Int4Offset) {
        pack_block<format.value>(Block(from, stored, inputs - first), panel, output);
      }
    }
  });
}

void unpack_row(Format from, BlockPlace panel, int output, int inputs, float* row) {
  with_format(from, [&](auto format) {
    for (int first = 0; first < inputs; first += kBlock, panel = later(format.value, panel, 1)) {
      unpack_block<format.value>(panel, output, row + first);
    }
  });
}

}  // namespace
}  // namespace foredraft
