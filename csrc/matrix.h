// A weight matrix, packed into panels. A layer's experts are `count` matrices of one shape, whose
// panels follow each other.
#pragma once

#include <cstring>
#include <optional>

#include "device.h"
#include "memory.h"
#include "processor.h"
#include "stored_blocks.h"

namespace foredraft {

class Matrix {
 public:
  Matrix(Format format, int outputs, int inputs, int count)
      : format(format),
        outputs(outputs),
        inputs(inputs),
        count(count),
        own_memory_(std::in_place, bytes(format, outputs, inputs, count)),
        data_(own_memory_->data()),
        first_block_(find_first_block()) {}

  // Reads bytes that another matrix of this shape has packed. The caller keeps them alive.
  Matrix(Format format, int outputs, int inputs, int count, const uint8_t* packed, size_t size)
      : format(format),
        outputs(outputs),
        inputs(inputs),
        count(count),
        data_(const_cast<uint8_t*>(packed)) {
    require(size == bytes(format, outputs, inputs, count), "the bytes do not fit the matrix");
    first_block_ = find_first_block();
    require(reinterpret_cast<uintptr_t>(packed) % kCacheLine == 0,
            "a matrix must start on a cache line");
  }

  static size_t bytes(Format format, int outputs, int inputs, int count) {
    constexpr int kLargest = 1 << 24;
    require(0 < outputs && 0 < count && int64_t(outputs) * count <= kLargest && 0 < inputs &&
                inputs <= kLargest,
            "a matrix's sides must be from 1 to 2^24");
    require(!has_superblocks(format) || inputs % (kSuperblockBlocks * kBlockSize) == 0,
            "this format's rows must be whole superblocks");
    const size_t blocks =
        size_t(count) * ceil_div(outputs, kPanelWidth) * ceil_div(inputs, kBlockSize);
    return halves_offset(format, blocks) +
           blocks / blocks_per_scale(format) * kPanelWidth * half_count(format) * sizeof(Half);
  }

  const uint8_t* data() const { return data_; }
  size_t size() const { return bytes(format, outputs, inputs, count); }
  bool is_writable() const { return own_memory_.has_value(); }

  int panels() const { return ceil_div(outputs, kPanelWidth); }  // Of one matrix.
  int blocks() const { return ceil_div(inputs, kBlockSize); }

  BlockPtr panel(int index) const {
    return block_at(format, first_block_, size_t(index) * blocks());
  }

  // Packs `size` bytes of whole rows, stored in the format `from`, into the outputs from `first`
  // on, which are numbered through all the matrices. Several threads may call this at once for
  // different rows. stored_blocks.h describes the codebook.
  void fill(const Device& device, int first, Format from, const uint8_t* rows, size_t size,
            const Codebook& codebook) {
    require(is_writable(), "the matrix is read-only");
    const bool has_whole_blocks = !is_quantized(from) || inputs % kBlockSize == 0;
    require(can_pack(from, format) && has_whole_blocks, "rows cannot be turned into this format");
    check_codebook(from, codebook);
    const size_t row_bytes =
        size_t(inputs) * traits(from).stored_bytes / (kBlockSize * blocks_per_scale(from));
    require(
        first >= 0 && size % row_bytes == 0 && first + size / row_bytes <= size_t(count) * outputs,
        "rows do not fit the matrix");
    const FixedFloatMode mode;
    for (int row = first; size > 0; ++row, rows += row_bytes, size -= row_bytes) {
      const int output = row % outputs, index = row / outputs * panels() + output / kPanelWidth;
      if (is_quantized(from)) {
        pack_stored_blocks(format, rows, codebook, blocks(), panel(index), output % kPanelWidth);
      } else {
        device.kernels.pack_floats(from, rows, inputs, format, panel(index), output % kPanelWidth);
      }
    }
  }

  // Copies one output's weights from a matrix of the same format and inputs.
  void copy_row(const Matrix& source, int from, int to) {
    const BlockPtr a = source.panel(from / kPanelWidth), b = panel(to / kPanelWidth);
    from %= kPanelWidth, to %= kPanelWidth;
    const size_t step = bytes_per_plane(format);
    for (int line = 0; line < line_count(format); ++line) {
      const uint8_t* in = weights_at(format, a, line, from);
      uint8_t* out = weights_at(format, b, line, to);
      if (interleave(format) == 2) {
        copy_strided<uint16_t>(in, out, step, blocks());
      } else {
        copy_strided<uint32_t>(in, out, step, blocks());
      }
    }
    copy_strided<int8_t>(a.multipliers + from, b.multipliers + to, kPanelWidth,
                         blocks() * multiplier_count(format));
    copy_strided<Half>(a.halves + from, b.halves + to, kPanelWidth * sizeof(Half),
                       blocks() / blocks_per_scale(format) * half_count(format));
  }

  const Format format;
  const int outputs;
  const int inputs;
  const int count;

 private:
  BlockPtr find_first_block() const {
    const size_t all = size_t(count) * panels() * blocks();
    return {data_, plane_stride(format, all),
            reinterpret_cast<int8_t*>(data_ + multipliers_offset(format, all)),
            reinterpret_cast<Half*>(data_ + halves_offset(format, all))};
  }

  template <class T>
  static void copy_strided(const void* in, void* out, size_t stride, int count) {
    for (size_t at = 0; at < count * stride; at += stride) {
      std::memcpy(static_cast<uint8_t*>(out) + at, static_cast<const uint8_t*>(in) + at, sizeof(T));
    }
  }

  // The planes are read side by side. A gap of a few cache lines between them keeps those reads
  // from mapping to the same cache sets.
  static size_t plane_stride(Format format, size_t blocks) {
    return blocks * bytes_per_plane(format) + 13 * kCacheLine;
  }

  static size_t multipliers_offset(Format format, size_t blocks) {
    return plane_count(format) * plane_stride(format, blocks);
  }

  static size_t halves_offset(Format format, size_t blocks) {
    const size_t lines =
        (blocks * kPanelWidth * multiplier_count(format) + kCacheLine - 1) / kCacheLine;
    return multipliers_offset(format, blocks) + lines * kCacheLine;
  }

  std::optional<MappedMemory> own_memory_;
  uint8_t* data_;
  BlockPtr first_block_;
};

}  // namespace foredraft
