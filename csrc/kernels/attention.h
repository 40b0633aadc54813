// Paged attention with tree masks and sliding windows.
//
// A score is one chain of multiply-adds over the head's dimensions, whichever lane its key lies in.
// Each query's scores are then put in order of position, and its output is one chain over the
// positions. So a node of a tree gets the bits that plain decoding would give it, and entries that
// it cannot see take no part in the arithmetic.
#pragma once

#include "block.h"
#include "scan.h"

namespace foredraft {
namespace {

FOREDRAFT_INLINE Half* page_at(const CachedHead& head, int page) {
  return head.first_page + head.pages[page] * head.page_stride;
}

void store_entry(const CachedHead& head, int entry, const float* key, const float* value) {
  Half* page = page_at(head, entry / kPage);
  const int token = entry % kPage;
  for (int first = 0; first < head.size; first += kBlock) {
    const int count = lesser(head.size - first, kBlock);
    Half halves[kBlock];
    Block(Format::F32, key + first, count).write(Format::F16, halves);
    for (int i = 0; i < count; ++i) page[key_offset(token, first + i)] = halves[i];
    Block(Format::F32, value + first, count)
        .write(Format::F16, page + value_offset(head.size, token, first));
  }
}

struct Rows {
  float* data;
  size_t stride;
  FOREDRAFT_INLINE float* operator[](int row) const { return data + row * stride; }
  FOREDRAFT_INLINE Rows from(int row, int column) const { return {(*this)[row] + column, stride}; }
};

// out[row][0, kPanel) (+)= sum over steps of factors[row][step] * lines[step][0, kPanel).
// Pages are scattered, so the caller names the lines that will be read next.
template <bool Accumulate>
void combine_lines(const Half* lines, const Half* next_lines, int steps, Rows factors, int rows,
                   Rows out) {
  for_each_tile<kAttentionRows>(rows, [&](int first, auto count) __attribute__((always_inline)) {
    for (int column = 0; column < kPanel; column += 2 * kLanes) {
      Floats tile[count.value][2];
      FOREDRAFT_UNROLL
      for (int i = 0; i < 2 * count.value; ++i) {
        const float* sum = out[first + i / 2] + column + i % 2 * kLanes;
        tile[i / 2][i % 2] = Accumulate ? load<Floats>(sum) : Floats{};
      }
      for (int step = 0; step < steps; ++step) {
        prefetch<kReach.level>(next_lines + step * kPanel);
        const Floats low = load_halves(lines + step * kPanel + column);
        const Floats high = load_halves(lines + step * kPanel + column + kLanes);
        FOREDRAFT_UNROLL
        for (int row = 0; row < count.value; ++row) {
          const Floats factor = splat(factors[first + row][step]);
          tile[row][0] = multiply_add(factor, low, tile[row][0]);
          tile[row][1] = multiply_add(factor, high, tile[row][1]);
        }
      }
      FOREDRAFT_UNROLL
      for (int i = 0; i < 2 * count.value; ++i) {
        store(out[first + i / 2] + column + i % 2 * kLanes, tile[i / 2][i % 2]);
      }
    }
  });
}

void score_keys(const CachedHead& head, int begin, int end, Rows queries, int count, Rows scores) {
  const int pages = ceil_div(end, kPage);
  const Half* first_values = page_at(head, begin / kPage) + page_key_halves(head.size);
  for (int page = begin / kPage; page < pages; ++page) {
    const Half* next = page + 1 < pages ? page_at(head, page + 1) : first_values;
    combine_lines<false>(page_at(head, page), next, head.size, queries, count,
                         scores.from(0, page * kPage));
  }
}

// Adds the values of entries [begin, end), weighted by weights[row][entry - begin].
void add_values(const CachedHead& head, int begin, int end, Rows weights, int count, Rows sums) {
  for (int entry = begin; entry < end;) {
    const int page = entry / kPage, stop = lesser(end, (page + 1) * kPage);
    const Half* values = page_at(head, page);
    const Half* next = stop < end ? page_at(head, page + 1) : values;
    for (int dimension = 0; dimension < head.size; dimension += kPanel) {
      const size_t offset = value_offset(head.size, entry % kPage, dimension);
      combine_lines<true>(values + offset, next + offset, stop - entry,
                          weights.from(0, entry - begin), count, sums.from(0, dimension));
    }
    entry = stop;
  }
}

// The same for one query's positions [begin, end), with its weights by position.
void add_positions(const CachedHead& head, const AttentionQuery& query, int begin, int end,
                   Rows weights, Rows sums) {
  add_values(head, begin, lesser(end, query.trunk), weights.from(0, begin), 1, sums);
  for (int position = greater(begin, query.trunk); position < end; ++position) {
    const int entry = query.branch[position - query.trunk];
    add_values(head, entry, entry + 1, weights.from(0, position), 1, sums);
  }
}

// Turns scores by cache entry into unnormalised weights by position, and returns their sum.
float weigh(const AttentionQuery& query, float* scores) {
  for (int i = greater(query.first - query.trunk, 0); i < query.branch_length; ++i) {
    scores[query.trunk + i] = scores[query.branch[i]];
  }
  scores += query.first;
  const int visible = query.trunk + query.branch_length - query.first;
  const int padded = round_up(visible, kLanes);
  for (int i = visible; i < padded; ++i) scores[i] = -kInfinity;
  return exponentiate(scores, padded, maximum(scores, padded), 1, scores);
}

void attend(const CachedHead& head, const AttentionQuery* queries, int count, int entries,
            float scale, float* scratch) {
  const size_t width = round_up(head.size, kPanel);
  const Rows scaled{scratch, width};
  const Rows sums{scaled[kQueryTile], width};
  const Rows scores{sums[kQueryTile], score_stride(entries)};

  // Every query sees entries [shared_begin, shared_end), whose values are read once for all.
  int earliest = entries, shared_begin = 0, shared_end = entries;
  for (int q = 0; q < count; ++q) {
    for (int i = 0; i < head.size; ++i) scaled[q][i] = queries[q].vector[i] * scale;
    for (size_t i = 0; i < width; i += kLanes) store(sums[q] + i, Floats{});
    earliest = lesser(earliest, queries[q].first);
    shared_begin = greater(shared_begin, queries[q].first);
    shared_end = lesser(shared_end, queries[q].trunk);
  }
  if (shared_begin >= shared_end) shared_begin = shared_end = 0;
  score_keys(head, earliest, entries, scaled, count, scores);

  float totals[kQueryTile];
  for (int q = 0; q < count; ++q) totals[q] = weigh(queries[q], scores[q]);

  for (int q = 0; q < count; ++q) {
    add_positions(head, queries[q], queries[q].first, shared_begin, scores.from(q, 0),
                  sums.from(q, 0));
  }
  add_values(head, shared_begin, shared_end, scores.from(0, shared_begin), count, sums);
  for (int q = 0; q < count; ++q) {
    const AttentionQuery& query = queries[q];
    add_positions(head, query, greater(query.first, shared_end), query.trunk + query.branch_length,
                  scores.from(q, 0), sums.from(q, 0));
    const float normaliser = 1 / totals[q];
    for (int i = 0; i < head.size; ++i) query.out[i] = sums[q][i] * normaliser;
  }
}

}  // namespace
}  // namespace foredraft
