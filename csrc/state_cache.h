// The memory of recurrent layers: slots for whole states, and log rows for the nodes of draft
// trees. The Python side allocates both to sequences.
#pragma once

#include "device.h"
#include "memory.h"

namespace foredraft {

// A number of floats in a slot and in a log row: a layer's size, or the offset at which it starts.
struct StateFloats {
  size_t slot, log_row;
};

// One slot or log row holds every layer's part, so those never used take no physical memory.
class StateCache {
 public:
  StateCache(StateFloats size, int slots, int log_rows)
      : size(size), slots(slots), log_rows(log_rows), memory_(checked_bytes()) {}

  float* slot(int index) const {
    return reinterpret_cast<float*>(memory_.data()) + index * size.slot;
  }
  float* log_row(int index) const { return slot(slots) + index * size.log_row; }

  const StateFloats size;
  const int slots, log_rows;

 private:
  size_t checked_bytes() const {
    require(slots > 0 && log_rows > 0, "a cache cannot be empty");
    if (double(size.slot) * slots + double(size.log_row) * log_rows > 0x1p48) {
      throw std::bad_alloc();
    }
    return (size.slot * slots + size.log_row * log_rows) * sizeof(float);
  }

  MappedMemory memory_;
};

// A convolution's state is cut into tiles of kConvolutionTile channels. A tile holds the inputs of
// the last taps - 1 tokens, oldest first. A log row holds one token's inputs.
struct ConvolutionShape {
  int channels, taps;

  int tiles() const { return ceil_div(channels, kConvolutionTile); }
  size_t tile_floats() const { return size_t(taps - 1) * kConvolutionTile; }
  StateFloats size() const {
    require(channels > 0 && taps > 0, "a convolution cannot be empty");
    return {tiles() * tile_floats(), size_t(tiles()) * kConvolutionTile};
  }
};

// The columns of a delta rule's state are independent, so each head is cut into tiles of
// [key_dim][kPanelWidth], which fit in the L1 cache. For each head, a log row holds the update u,
// the key and the decay, in that order.
struct DeltaShape {
  int key_heads, value_heads, key_dim, value_dim;
  bool cyclic_heads;

  int key_head_of(int head) const {
    return cyclic_heads ? head % key_heads : head / (value_heads / key_heads);
  }
  int tiles_per_head() const { return ceil_div(value_dim, kPanelWidth); }
  int tiles() const { return value_heads * tiles_per_head(); }
  size_t tile_floats() const { return size_t(key_dim) * kPanelWidth; }
  size_t logged_key_offset() const { return round_up(value_dim, kPanelWidth); }
  size_t log_floats_per_head() const {
    return logged_key_offset() + round_up(key_dim + 1, kCacheLine / sizeof(float));
  }
  StateFloats size() const {
    require(key_heads > 0 && value_heads > 0 && value_heads % key_heads == 0 && key_dim > 0 &&
                value_dim > 0,
            "a delta rule's heads do not fit each other");
    return {tiles() * tile_floats(), value_heads * log_floats_per_head()};
  }
};

}  // namespace foredraft
