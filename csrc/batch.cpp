#include "batch.h"

#include <algorithm>

#include "device.h"

namespace foredraft {

namespace {

void check(const Segment& segment) {
  const int64_t end = int64_t(segment.start) + int64_t(segment.tokens.size());
  require(!segment.tokens.empty(), "a segment has no tokens");
  require(segment.start >= 0 && end <= int64_t(segment.pages.size()) * kPageSize,
          "a segment runs past its pages");
  require(segment.num_logits >= 0 && size_t(segment.num_logits) <= segment.tokens.size(),
          "a segment wants more rows than it has");
  int64_t entry = end - int64_t(segment.parents.size());
  for (const int parent : segment.parents) {
    require(0 <= parent && parent < entry++, "a parent must come before its child");
  }
}

BatchRow make_row(const Segment& segment, int index) {
  const int tree_start = segment.tree_start();
  BatchRow row{segment.tokens[index], segment.start + index, 0, {}};
  // Walks up the draft tree, which occupies the entries from tree_start on.
  int entry = row.entry;
  for (; entry >= tree_start; entry = segment.parents[entry - tree_start]) {
    row.branch.push_back(entry);
  }
  // An ancestor whose entry equals its position extends the prefix, which is faster to read.
  for (row.prefix_length = entry + 1; !row.branch.empty() && row.branch.back() == row.prefix_length;
       ++row.prefix_length) {
    row.branch.pop_back();
  }
  std::reverse(row.branch.begin(), row.branch.end());
  return row;
}

}  // namespace

ForwardBatch::ForwardBatch(std::vector<Segment> all_segments) : segments(std::move(all_segments)) {
  for (const Segment& segment : segments) {
    check(segment);
    first_rows.push_back(int(rows.size()));
    const int count = int(segment.tokens.size());
    for (int index = 0; index < count; ++index) {
      if (index >= count - segment.num_logits) logit_rows.push_back(int(rows.size()));
      rows.push_back(make_row(segment, index));
    }
  }
}

}  // namespace foredraft
