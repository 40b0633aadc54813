// Packs rows of GGUF's quantized types, keeping every weight's value.
#pragma once

#include "layout.h"

namespace foredraft {

// The types from IQ1_S to IQ3_S store indices into a fixed list of short vectors. This is that
// list, one vector after another. Each byte is a number's rank: its index among the list's distinct
// numbers, in ascending order.
struct Codebook {
  const uint8_t* ranks;
  size_t size;
};

// Throws unless the codebook suits the format. A format without one needs an empty codebook.
void check_codebook(Format format, const Codebook& codebook);

void pack_stored_blocks(Format format, const uint8_t* row, const Codebook& codebook, int blocks,
                        const BlockPtr& panel, int output);

}  // namespace foredraft
