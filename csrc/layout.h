// How packed weights and the KV cache lie in memory. Every instruction set uses the same layouts.
#pragma once

#include "formats.h"
#include "inline.h"

namespace foredraft {

constexpr int kCacheLine = 64;

static constexpr int ceil_div(int value, int unit) { return (value + unit - 1) / unit; }
static constexpr int round_up(int value, int unit) { return ceil_div(value, unit) * unit; }

// Weights.
//
// A matrix of [outputs][inputs] is cut into panels of kPanelWidth outputs, and each panel into
// blocks of kBlockSize inputs. Both sides are padded with zeros.
//
// Within a block, the outputs are interleaved. Line 0 holds the first few bytes of each output,
// line 1 holds the next, and so on. One vector load therefore reads the same inputs for
// neighbouring outputs. Each lane sums its own output, and no kernel needs a horizontal sum.
//
//   F32, F16   [input][output]
//   BF16       [input / 2][output][input % 2]
//   Quantized  [line][output][input % 4]. bit_packing.h says where each quant's bits are.
//
// A core reads several sequential streams from memory faster than it reads one. So each block's
// lines are split into equal parts, and plane p holds part p of every block, in order. After the
// planes come the multipliers, as [block][multiplier][output], and then the 16-bit floats, as
// [block or superblock][scale or offset][output].
constexpr int kPanelWidth = 32;

// Packed weights are kept on disk. Raise this when a change gives any matrix other bytes.
constexpr int kLayoutVersion = 2;

// The bytes that one output has in a line.
static constexpr int interleave(Format format) { return format == Format::F16 ? 2 : 4; }

static constexpr int line_count(Format format) { return weight_bytes(format) / interleave(format); }

static constexpr int plane_count(Format format) {
  return line_count(format) % 4 == 0 ? 4 : line_count(format);
}

// The bytes that one block of a panel has in each plane.
static constexpr int bytes_per_plane(Format format) {
  return kPanelWidth * weight_bytes(format) / plane_count(format);
}

// Points to one block of a panel.
struct BlockPtr {
  uint8_t* first_plane;  // The block's part of plane 0.
  size_t plane_stride;   // The bytes from one plane to the next.
  int8_t* multipliers;
  Half* halves;
};

// The address of one output's bytes in one line of a block.
static constexpr uint8_t* weights_at(Format format, const BlockPtr& block, int line, int output) {
  const int byte = line * kPanelWidth * interleave(format), part = bytes_per_plane(format);
  return block.first_plane + byte / part * block.plane_stride + byte % part +
         output * interleave(format);
}

// Finds a block, given the first of a panel. After a panel's last block comes the next one's first.
static constexpr BlockPtr block_at(Format format, const BlockPtr& panel, size_t index) {
  const size_t scale = has_superblocks(format) ? index / kSuperblockBlocks : index;
  return {panel.first_plane + index * bytes_per_plane(format), panel.plane_stride,
          panel.multipliers + index * kPanelWidth * multiplier_count(format),
          panel.halves + scale * kPanelWidth * half_count(format)};
}

// The KV cache.
//
// A page holds kPageSize tokens. For each layer and KV head it has
//
//   keys    [dimension][token]
//   values  [dimension / kBlockSize][token][dimension % kBlockSize]
//
// Scores are sums over dimensions, and attention's outputs are sums over tokens. With this layout
// both sums run over lines of kPanelWidth numbers, so one matmul kernel computes both.
//
// The numbers are 16-bit floats, or bytes. With bytes, each token has a 16-bit scale for each block
// of its dimensions. The keys' scales follow the keys, and the values' follow the values, both as
// [block][token]. The values are signed. Each block of keys is a block of Int8 weights whose
// outputs are the tokens, with its planes end to end.
constexpr int kPageSize = kPanelWidth;
static_assert(kPanelWidth == kBlockSize);

// Offsets in bytes within one KV head's part of a page. Kernels use these, so they are always
// inlined.
struct KvLayout {
  int head_dim;
  bool is_int8;

  FOREDRAFT_INLINE int blocks() const { return ceil_div(head_dim, kBlockSize); }
  FOREDRAFT_INLINE size_t number_bytes() const { return is_int8 ? 1 : sizeof(Half); }

  FOREDRAFT_INLINE size_t key(int token, int dimension) const {
    if (is_int8) return (size_t(dimension / 4) * kPageSize + token) * 4 + dimension % 4;
    return (size_t(dimension) * kPageSize + token) * sizeof(Half);
  }
  FOREDRAFT_INLINE size_t key_scale(int token, int block) const {
    return key(0, is_int8 ? blocks() * kBlockSize : head_dim) + scale(token, block);
  }
  FOREDRAFT_INLINE size_t value(int token, int block) const {
    return key_scale(0, blocks()) +
           (size_t(block) * kPageSize + token) * kBlockSize * number_bytes();
  }
  FOREDRAFT_INLINE size_t value_scale(int token, int block) const {
    return value(0, blocks()) + scale(token, block);
  }
  FOREDRAFT_INLINE size_t size() const { return value_scale(0, blocks()); }

 private:
  FOREDRAFT_INLINE size_t scale(int token, int block) const {
    return is_int8 ? (size_t(block) * kPageSize + token) * sizeof(Half) : 0;
  }
};

}  // namespace foredraft
