// A matmul's inputs in the form that its kernel reads.
#pragma once

#include <algorithm>

#include "kernels.h"

namespace foredraft {

// The layout is [chunk][block][row]. Every chunk but the last has kRowChunk rows.
struct PreparedInputs {
  uint8_t* data;
  size_t block_bytes;
  int blocks;
  int rows;

  size_t row_bytes() const { return block_bytes * blocks; }
  int chunks() const { return ceil_div(rows, kRowChunk); }
  int rows_in(int chunk) const { return std::min(kRowChunk, rows - chunk * kRowChunk); }
  uint8_t* at(int chunk, int block, int row) const {
    return data + (size_t(chunk) * kRowChunk * blocks + block * rows_in(chunk) + row) * block_bytes;
  }
};

}  // namespace foredraft
