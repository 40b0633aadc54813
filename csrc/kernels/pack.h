// Moves one output's weights into and out of a panel. layout.h describes the formats.
#pragma once

#include "block.h"

namespace foredraft {
namespace {

// Every format gives an output a cell of a few bytes in each line of kPanel cells.
template <class Cell>
FOREDRAFT_INLINE void scatter(const void* cells, int count, uint8_t* lines, int output) {
  for (int line = 0; line < count; ++line) {
    store(lines + (line * kPanel + output) * sizeof(Cell),
          load<Cell>(static_cast<const uint8_t*>(cells) + line * sizeof(Cell)));
  }
}

template <class Cell>
FOREDRAFT_INLINE void gather(const uint8_t* lines, int output, int count, void* cells) {
  for (int line = 0; line < count; ++line) {
    store(static_cast<uint8_t*>(cells) + line * sizeof(Cell),
          load<Cell>(lines + (line * kPanel + output) * sizeof(Cell)));
  }
}

FOREDRAFT_INLINE void pack_block(const Block& block, Format format, uint8_t* packed, int output) {
  int8_t levels[kBlock];
  uint8_t cells[kBlock * sizeof(float)];
  switch (format) {
    case Format::Int8:
      store(packed + output * sizeof(Half), to_half(block.to_int8(levels).scale));
      for (int i = 0; i < kBlock; ++i) cells[i] = uint8_t(levels[i] + 128);
      return scatter<uint32_t>(cells, kBlock / 4, packed + kScaleBytes, output);
    case Format::Int4:
      store(packed + output * sizeof(Half), to_half(block.to_int4(levels)));
      for (int i = 0; i < kBlock / 2; ++i) {
        cells[i] = uint8_t((levels[i] + 8) + (levels[i + kBlock / 2] + 8) * 16);
      }
      return scatter<uint32_t>(cells, kBlock / 8, packed + kScaleBytes, output);
    case Format::F16:
      block.write(format, cells);
      return scatter<Half>(cells, kBlock, packed, output);
    default:
      block.write(format, cells);
      return scatter<uint32_t>(cells, kBlock * element_bytes(format) / 4, packed, output);
  }
}

void pack_row(Format from, const uint8_t* row, int inputs, Format to, uint8_t* panel, int output) {
  for (int first = 0; first < inputs; first += kBlock, panel += block_bytes(to)) {
    pack_block(Block(from, row + first * element_bytes(from), inputs - first), to, panel, output);
  }
}

FOREDRAFT_INLINE void unpack_block(Format format, const uint8_t* packed, int output, float* out) {
  uint8_t cells[kBlock * sizeof(float)];
  const auto scale = [&] { return from_half(load<Half>(packed + output * sizeof(Half))); };
  switch (format) {
    case Format::Int8:
      gather<uint32_t>(packed + kScaleBytes, output, kBlock / 4, cells);
      for (int i = 0; i < kBlock; ++i) out[i] = float(cells[i] - 128) * scale();
      return;
    case Format::Int4:
      gather<uint32_t>(packed + kScaleBytes, output, kBlock / 8, cells);
      for (int i = 0; i < kBlock / 2; ++i) {
        out[i] = float(cells[i] % 16 - 8) * scale();
        out[i + kBlock / 2] = float(cells[i] / 16 - 8) * scale();
      }
      return;
    case Format::F16:
      gather<Half>(packed, output, kBlock, cells);
      break;
    default:
      gather<uint32_t>(packed, output, kBlock * element_bytes(format) / 4, cells);
  }
  Block(format, cells, kBlock).write(Format::F32, out);
}

void unpack_row(Format format, const uint8_t* panel, int output, int inputs, float* row) {
  for (int first = 0; first < inputs; first += kBlock, panel += block_bytes(format)) {
    unpack_block(format, panel, output, row + first);
  }
}

}  // namespace
}  // namespace foredraft
