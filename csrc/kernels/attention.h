// Paged attention with tree masks and sliding windows.
//
// A node of a draft tree must get the same bits as plain decoding would give it, though its
// ancestors are cached in other entries than their positions. Two rules ensure that:
//
// - A score is summed over the head's dimensions in order, within one lane. So it does not depend
//   on where in a page its key lies.
// - A query's scores are gathered into order of position before the softmax, and its values are
//   summed in that order. Masked entries are left out, and not given a weight of zero.
#pragma once

#include "kv_pages.h"
#include "softmax.h"

namespace foredraft {
namespace {

// Adds the values of one query's positions [begin, end) to its sums, times weights[0][position].
void accumulate_positions(const KvHead& head, const AttentionQuery& query, int begin, int end,
                          StridedView weights, StridedView sums) {
  accumulate_values(head, begin, min_of(end, query.prefix_length), weights.from(0, begin), 1, sums);
  for (int position = max_of(begin, query.prefix_length); position < end; ++position) {
    const int entry = query.branch[position - query.prefix_length];
    accumulate_values(head, entry, entry + 1, weights.from(0, position), 1, sums);
  }
}

// Replaces scores that are indexed by cache entry with unnormalised softmax weights that are
// indexed by position. Returns the sum of the weights.
float softmax_by_position(const AttentionQuery& query, float* scores) {
  for (int i = max_of(query.window_start - query.prefix_length, 0); i < query.branch_length; ++i) {
    scores[query.prefix_length + i] = scores[query.branch[i]];
  }
  scores += query.window_start;
  const int visible = query.prefix_length + query.branch_length - query.window_start;
  const int padded = round_up(visible, kLanes);
  for (int i = visible; i < padded; ++i) scores[i] = -kInfinity;
  const float top = max_of(query.sink, reduce_max(scores, padded));
  return exp_and_sum(scores, padded, top, 1, scores) + exp_lanes(splat(query.sink - top))[0];
}

void attention(const KvHead& head, const AttentionQuery* queries, int count, int entries,
               float scale, float* scratch) {
  const size_t width = round_up(head.layout.head_dim, kPanelWidth);
  const StridedView scaled{scratch, width};
  const StridedView sums{scaled[kQueryTile], width};
  const StridedView scores{sums[kQueryTile], score_stride(entries)};

  // Every query attends to the entries [shared_begin, shared_end), so those values are read once
  // for all of them. Each query adds its own earlier positions before that, and its later ones
  // after.
  int earliest = entries, shared_begin = 0, shared_end = entries;
  for (int q = 0; q < count; ++q) {
    prepare_query(head.layout, queries[q].vector, scale, q, scaled);
    for (size_t i = 0; i < width; i += kLanes) store(sums[q] + i, Floats{});
    earliest = min_of(earliest, queries[q].window_start);
    shared_begin = max_of(shared_begin, queries[q].window_start);
    shared_end = min_of(shared_end, queries[q].prefix_length);
  }
  if (shared_begin >= shared_end) shared_begin = shared_end = 0;
  compute_scores(head, earliest, entries, scaled, count, scores);

  float totals[kQueryTile];
  for (int q = 0; q < count; ++q) totals[q] = softmax_by_position(queries[q], scores[q]);

  for (int q = 0; q < count; ++q) {
    accumulate_positions(head, queries[q], queries[q].window_start, shared_begin, scores.from(q, 0),
                         sums.from(q, 0));
  }
  accumulate_values(head, shared_begin, shared_end, scores.from(0, shared_begin), count, sums);
  for (int q = 0; q < count; ++q) {
    const AttentionQuery& query = queries[q];
    accumulate_positions(head, query, max_of(query.window_start, shared_end),
                         query.prefix_length + query.branch_length, scores.from(q, 0),
                         sums.from(q, 0));
    const float normaliser = 1 / totals[q];
    for (int i = 0; i < head.layout.head_dim; ++i) query.out[i] = sums[q][i] * normaliser;
  }
}

}  // namespace
}  // namespace foredraft
