// The order in which a recurrent layer steps its state through one segment. It depends only on the
// segment, so all layers share it.
//
// Every row's state comes from its parent's by one step of the same arithmetic. So a row has the
// bits of plain decoding, whatever chunk or tree it is in.
#pragma once

#include <vector>

#include "batch.h"

namespace foredraft {

struct StatePlace {
  enum Kind {
    kZeros,    // The state before the first token.
    kSlot,     // A slot of the cache.
    kScratch,  // One of the thread's own copies.
    kNowhere,  // No row follows this one, so its state is not computed.
  };
  Kind kind;
  int index = 0;
};

struct StateStep {
  int row;      // The row of the batch, or -1 if an earlier pass ran the entry and logged it.
  int log_row;  // Read if `row` is -1, and otherwise written. It is -1 for an entry with no log.
  StatePlace from, to;
};

struct StateWalk {
  // `first_row` is the segment's first row in the batch.
  StateWalk(const Segment& segment, int first_row, int slots, int log_rows);

  std::vector<StateStep> steps;
  int scratch_states = 1;
};

}  // namespace foredraft
