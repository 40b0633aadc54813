// The rows of one forward pass, each with its token, its KV cache entry and its attention mask.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

namespace foredraft {

// These mirror NO_PAGE, StatePlan and Segment in foredraft/_core/records.py, which explains them.
constexpr int kNoPage = -1;

struct StatePlan {
  int source;
  int length;
  std::vector<int> log;
  std::vector<std::pair<int, int>> saves;
};

struct Segment {
  std::vector<int> pages;
  int start;
  std::vector<int> tokens;
  std::vector<int> parents;
  int num_logits;
  std::vector<int> window_pages;
  StatePlan state;

  int end() const { return start + int(tokens.size()); }
  int tree_start() const { return end() - int(parents.size()); }
};

// A row attends to the cache entries [0, prefix_length), and then to those in `branch`. The last of
// all these is its own entry.
struct BatchRow {
  int token;
  int entry;
  int prefix_length;
  std::vector<int> branch;

  int position() const { return prefix_length + int(branch.size()) - 1; }
};

struct ForwardBatch {
  explicit ForwardBatch(std::vector<Segment> segments);

  std::vector<Segment> segments;
  std::vector<int> first_rows;  // The index in `rows` at which each segment starts.
  std::vector<BatchRow> rows;
  std::vector<int> logit_rows;  // The indices of the rows whose logits are wanted.
  // What the caller looked up for each row in a table that is not loaded, one row after another.
  const float* given_rows = nullptr;
  size_t given_floats = 0;
};

}  // namespace foredraft
