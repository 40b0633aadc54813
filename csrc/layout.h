// How weights and cached keys lie in memory. The layouts are the same for every instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace foredraft {

// A matrix is cut into panels of kPanel outputs, and a panel into blocks of kBlock inputs. A
// panel's blocks follow each other, so a product reads its weights as one forward stream, and
// outputs lie across a vector's lanes, so nothing needs a horizontal sum.
constexpr int kPanel = 32;
constexpr int kBlock = 32;

// What a block holds:
//   Int8  half scale[output], then uint8 [input / 4][output][input % 4], biased by 128
//   Int4  the same, biased by 8, with inputs 16..31 in the high nibbles of inputs 0..15
//   BF16  [input / 2][output][input % 2]
//   F16, F32  [input][output]
enum class Format { F32, F16, BF16, Int8, Int4 };

using Half = uint16_t;

constexpr int kCacheLine = 64;
constexpr int kScaleBytes = kPanel * sizeof(Half);

// The functions here are static so that a copy compiled for a wide instruction set can never be
// linked into code that has to run everywhere.
static constexpr size_t block_bytes(Format format) {
  switch (format) {
    case Format::F32:
      return kPanel * kBlock * 4;
    case Format::Int8:
      return kScaleBytes + kPanel * kBlock;
    case Format::Int4:
      return kScaleBytes + kPanel * kBlock / 2;
    default:
      return kPanel * kBlock * 2;
  }
}

static constexpr int ceil_div(int value, int unit) { return (value + unit - 1) / unit; }
static constexpr int round_up(int value, int unit) { return ceil_div(value, unit) * unit; }

// A product takes this many rows at a time, which keeps their sums in the first-level cache.
constexpr int kRowChunk = 64;

// A page of the cache holds kPage tokens. For each layer and head it has keys as [dimension][token]
// and then values as [dimension / kPanel][token][dimension % kPanel], so that both of attention's
// products run over rows of kPanel halves.
constexpr int kPage = kPanel;

static constexpr size_t page_key_halves(int head_size) { return size_t(head_size) * kPage; }

static constexpr size_t page_head_halves(int head_size) {
  return page_key_halves(head_size) + size_t(round_up(head_size, kPanel)) * kPage;
}

static constexpr size_t key_offset(int token, int dimension) {
  return size_t(dimension) * kPage + token;
}

static constexpr size_t value_offset(int head_size, int token, int dimension) {
  return page_key_halves(head_size) + (size_t(dimension / kPanel) * kPage + token) * kPanel +
         dimension % kPanel;
}

}  // namespace foredraft
