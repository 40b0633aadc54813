// A weight matrix, packed into panels. A layer's experts are `count` matrices of one shape, whose
// panels follow each other.
#pragma once

#include <optional>

#include "device.h"
#include "memory.h"
#include "processor.h"

namespace foredraft {

class Matrix {
 public:
  Matrix(Format format, int outputs, int inputs, int count)
      : format(format),
        outputs(outputs),
        inputs(inputs),
        count(count),
        own_memory_(std::in_place, bytes(format, outputs, inputs, count)),
        data_(own_memory_->data()) {}

  // Reads bytes that another matrix of this shape has packed. The caller keeps them alive.
  Matrix(Format format, int outputs, int inputs, int count, const uint8_t* packed, size_t size)
      : format(format),
        outputs(outputs),
        inputs(inputs),
        count(count),
        data_(const_cast<uint8_t*>(packed)) {
    require(size == bytes(format, outputs, inputs, count), "the bytes do not fit the matrix");
    require(reinterpret_cast<uintptr_t>(packed) % kCacheLine == 0,
            "a matrix must start on a cache line");
  }

  static size_t bytes(Format format, int outputs, int inputs, int count) {
    constexpr int kLargest = 1 << 24;
    require(0 < outputs && 0 < count && int64_t(outputs) * count <= kLargest && 0 < inputs &&
                inputs <= kLargest,
            "a matrix's sides must be from 1 to 2^24");
    const size_t blocks =
        size_t(count) * ceil_div(outputs, kPanelWidth) * ceil_div(inputs, kBlockSize);
    const size_t scales = blocks * kPanelWidth * scale_count(format) * sizeof(Half);
    return kPlanes * plane_stride(format, blocks) + scales;
  }

  const uint8_t* data() const { return data_; }
  size_t size() const { return bytes(format, outputs, inputs, count); }
  bool is_writable() const { return own_memory_.has_value(); }

  int panels() const { return ceil_div(outputs, kPanelWidth); }  // Of one matrix.
  int blocks() const { return ceil_div(inputs, kBlockSize); }

  BlockPtr panel(int index) const {
    const size_t stride = plane_stride(format, size_t(count) * panels() * blocks());
    Half* scales = reinterpret_cast<Half*>(data_ + kPlanes * stride);
    return advance(format, {data_, stride, scales}, size_t(index) * blocks());
  }

  // Packs `size` bytes of whole rows, stored in the format `from`, into the outputs from `first`
  // on, which are numbered through all the matrices. Several threads may call this at once for
  // different rows.
  void fill(const Device& device, int first, Format from, const uint8_t* rows, size_t size) {
    require(is_writable(), "the matrix is read-only");
    const bool has_whole_blocks = !traits(from).is_quantized || inputs % kBlockSize == 0;
    require(can_pack(from, format) && has_whole_blocks, "rows cannot be turned into this format");
    const size_t row_bytes = size_t(inputs) * stored_block_bytes(from) / kBlockSize;
    require(
        first >= 0 && size % row_bytes == 0 && first + size / row_bytes <= size_t(count) * outputs,
        "rows do not fit the matrix");
    const FixedFloatMode mode;
    for (int row = first; size > 0; ++row, rows += row_bytes, size -= row_bytes) {
      const int output = row % outputs, index = row / outputs * panels() + output / kPanelWidth;
      device.kernels.pack_row(from, rows, inputs, format, panel(index), output % kPanelWidth);
    }
  }

  const Format format;
  const int outputs;
  const int inputs;
  const int count;

 private:
  // The planes are read side by side. A gap of a few cache lines between them keeps those reads
  // from mapping to the same cache sets.
  static size_t plane_stride(Format format, size_t blocks) {
    return blocks * bytes_per_plane(format) + 13 * kCacheLine;
  }

  std::optional<MappedMemory> own_memory_;
  uint8_t* data_;
};

}  // namespace foredraft
