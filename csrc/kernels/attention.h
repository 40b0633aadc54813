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

#include "float_block.h"
#include "softmax.h"

namespace foredraft {
namespace {

FOREDRAFT_INLINE Half* page_at(const KvHead& head, int page) {
  return head.first_page + head.page_table[page] * head.page_stride;
}

void store_kv(const KvHead& head, int entry, const float* key, const float* value) {
  Half* page = page_at(head, entry / kPageSize);
  const int token = entry % kPageSize;
  for (int first = 0; first < head.head_dim; first += kBlockSize) {
    const int count = min_of(head.head_dim - first, kBlockSize);
    Half halves[kBlockSize];
    FloatBlock::read<Format::F32>(key + first, count).write<Format::F16>(halves);
    for (int i = 0; i < count; ++i) page[key_offset(token, first + i)] = halves[i];
    FloatBlock::read<Format::F32>(value + first, count)
        .write<Format::F16>(page + value_offset(head.head_dim, token, first));
  }
}

// A matrix of floats whose rows lie `stride` floats apart.
struct StridedView {
  float* data;
  size_t stride;
  FOREDRAFT_INLINE float* operator[](int row) const { return data + row * stride; }
  FOREDRAFT_INLINE StridedView from(int row, int column) const {
    return {(*this)[row] + column, stride};
  }
};

// Computes out = a * b, or out += a * b. `a` is [rows][depth] and `b` is [depth][kPanelWidth].
// The processor cannot predict which page comes next, so the caller passes `next_b` to prefetch.
template <bool Accumulate>
void matmul_halves(const Half* b, const Half* next_b, int depth, StridedView a, int rows,
                   StridedView out) {
  for_each_tile<kAttentionRows>(rows, [&](int first, auto count) __attribute__((always_inline)) {
    for (int column = 0; column < kPanelWidth; column += 2 * kLanes) {
      Floats tile[count.value][2];
      FOREDRAFT_UNROLL
      for (int i = 0; i < 2 * count.value; ++i) {
        const float* sum = out[first + i / 2] + column + i % 2 * kLanes;
        tile[i / 2][i % 2] = Accumulate ? load<Floats>(sum) : Floats{};
      }
      for (int k = 0; k < depth; ++k) {
        prefetch<kPrefetch.level>(next_b + k * kPanelWidth);
        const Floats low = load_halves(b + k * kPanelWidth + column);
        const Floats high = load_halves(b + k * kPanelWidth + column + kLanes);
        FOREDRAFT_UNROLL
        for (int row = 0; row < count.value; ++row) {
          const Floats a_value = splat(a[first + row][k]);
          tile[row][0] = multiply_add(a_value, low, tile[row][0]);
          tile[row][1] = multiply_add(a_value, high, tile[row][1]);
        }
      }
      FOREDRAFT_UNROLL
      for (int i = 0; i < 2 * count.value; ++i) {
        store(out[first + i / 2] + column + i % 2 * kLanes, tile[i / 2][i % 2]);
      }
    }
  });
}

// Writes scores[query][entry] for every page that holds one of the entries [begin, end).
void compute_scores(const KvHead& head, int begin, int end, StridedView queries, int count,
                    StridedView scores) {
  const int pages = ceil_div(end, kPageSize);
  const Half* first_values = page_at(head, begin / kPageSize) + key_halves_per_page(head.head_dim);
  for (int page = begin / kPageSize; page < pages; ++page) {
    const Half* next = page + 1 < pages ? page_at(head, page + 1) : first_values;
    matmul_halves<false>(page_at(head, page), next, head.head_dim, queries, count,
                         scores.from(0, page * kPageSize));
  }
}

// Adds the values of entries [begin, end) to each row's sums, times weights[row][entry - begin].
void accumulate_values(const KvHead& head, int begin, int end, StridedView weights, int count,
                       StridedView sums) {
  for (int entry = begin; entry < end;) {
    const int page = entry / kPageSize, stop = min_of(end, (page + 1) * kPageSize);
    const Half* values = page_at(head, page);
    const Half* next = stop < end ? page_at(head, page + 1) : values;
    for (int dimension = 0; dimension < head.head_dim; dimension += kPanelWidth) {
      const size_t offset = value_offset(head.head_dim, entry % kPageSize, dimension);
      matmul_halves<true>(values + offset, next + offset, stop - entry,
                          weights.from(0, entry - begin), count, sums.from(0, dimension));
    }
    entry = stop;
  }
}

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
  const size_t width = round_up(head.head_dim, kPanelWidth);
  const StridedView scaled{scratch, width};
  const StridedView sums{scaled[kQueryTile], width};
  const StridedView scores{sums[kQueryTile], score_stride(entries)};

  // Every query attends to the entries [shared_begin, shared_end), so those values are read once
  // for all of them. Each query adds its own earlier positions before that, and its later ones
  // after.
  int earliest = entries, shared_begin = 0, shared_end = entries;
  for (int q = 0; q < count; ++q) {
    for (int i = 0; i < head.head_dim; ++i) scaled[q][i] = queries[q].vector[i] * scale;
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
    for (int i = 0; i < head.head_dim; ++i) query.out[i] = sums[q][i] * normaliser;
  }
}

}  // namespace
}  // namespace foredraft
