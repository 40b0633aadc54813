// How packed weights and the KV cache lie in memory. Every instruction set uses the same layouts.
#pragma once

#include "formats.h"

namespace foredraft {

constexpr int kCacheLine = 64;

static constexpr int ceil_div(int value, int unit) { return (value + unit - 1) / unit; }
static constexpr int round_up(int value, int unit) { return ceil_div(value, unit) * unit; }

// Weights.
//
// A matrix of [outputs][inputs] is cut into panels of kPanelWidth outputs, and each panel into
// blocks of kBlockSize inputs. Both sides are padded with zeros.
//
// Within a block, the outputs are interleaved. Line 0 holds the first `interleave` bytes of each
// output, line 1 holds the next, and so on. One vector load therefore reads the same inputs for
// neighbouring outputs. Each lane sums its own output, and no kernel needs a horizontal sum.
//
//   F32, F16          [input][output]
//   BF16              [input / 2][output][input % 2]
//   Int8              [input / 4][output][input % 4]
//   Int4, Int4Offset  Inputs 0 to 15 lie as in Int8, in the low nibbles. Inputs 16 to 31 lie in the
//                     high nibbles of the same bytes.
//
// A core reads several sequential streams from memory faster than it reads one. So each block's
// lines are split into kPlanes equal parts, and plane p holds part p of every block, in order. The
// scales follow the planes, as [block][scale or offset][output].
constexpr int kPanelWidth = 32;
constexpr int kPlanes = 4;

// Packed weights are kept on disk. Raise this when a change gives any matrix other bytes.
constexpr int kLayoutVersion = 1;

// The bytes that one block of a panel has in each plane.
static constexpr int bytes_per_plane(Format format) {
  return kPanelWidth * weight_bytes(format) / kPlanes;
}

// Points to one block of a panel.
struct BlockPtr {
  uint8_t* first_plane;  // The block's part of plane 0.
  size_t plane_stride;   // The bytes from one plane to the next.
  Half* scales;
};

// The address of one output's bytes in one line of a block.
static constexpr uint8_t* weights_at(Format format, const BlockPtr& block, int line, int output) {
  const int interleave = traits(format).interleave, part = bytes_per_plane(format);
  const int byte = line * kPanelWidth * interleave;
  return block.first_plane + byte / part * block.plane_stride + byte % part + output * interleave;
}

// Moves forward by `blocks` blocks. After a panel's last block comes the next panel's first.
static constexpr BlockPtr advance(Format format, const BlockPtr& block, size_t blocks) {
  return {block.first_plane + blocks * bytes_per_plane(format), block.plane_stride,
          block.scales + blocks * kPanelWidth * scale_count(format)};
}

// The KV cache.
//
// A page holds kPageSize tokens, in 16-bit floats. For each layer and KV head it has
//
//   keys    [dimension][token]
//   values  [dimension / kPanelWidth][token][dimension % kPanelWidth]
//
// Scores are sums over dimensions, and attention's outputs are sums over tokens. With this layout
// both sums run over lines of kPanelWidth numbers, so one matmul kernel computes both.
constexpr int kPageSize = kPanelWidth;

// The next two sizes are for one layer and one KV head.
static constexpr size_t key_halves_per_page(int head_dim) { return size_t(head_dim) * kPageSize; }

static constexpr size_t kv_halves_per_page(int head_dim) {
  return key_halves_per_page(head_dim) + size_t(round_up(head_dim, kPanelWidth)) * kPageSize;
}

static constexpr size_t key_offset(int token, int dimension) {
  return size_t(dimension) * kPageSize + token;
}

static constexpr size_t value_offset(int head_dim, int token, int dimension) {
  return key_halves_per_page(head_dim) +
         (size_t(dimension / kPanelWidth) * kPageSize + token) * kPanelWidth +
         dimension % kPanelWidth;
}

}  // namespace foredraft
