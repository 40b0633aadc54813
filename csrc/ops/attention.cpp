// The operations that write and read the KV cache.
#include <algorithm>
#include <cmath>

#include "../program.h"

namespace foredraft {

namespace {

// One task of attention: up to kQueryTile of the queries that read one sequence's KV head. Those
// queries are numbered row by row, and `first` is the tile's first number.
struct AttentionTile {
  int segment, head, first, count;
  int first_row;     // The batch's row for the segment's first query.
  int first_output;  // The same row's index in the queries and in the result.
};

std::vector<AttentionTile> make_attention_tiles(const ForwardBatch& batch, bool logit_rows_only,
                                                int kv_heads, int queries_per_kv_head,
                                                int threads) {
  // With few KV heads, the threads divide each head's queries, and read the same keys.
  const int parts = ceil_div(threads, kv_heads * std::max(int(batch.segments.size()), 1));
  std::vector<AttentionTile> tiles;
  for (int head = 0; head < kv_heads; ++head) {
    for (int s = 0, first_output = 0; s < int(batch.segments.size()); ++s) {
      const int all_rows = int(batch.segments[s].tokens.size());
      const int rows = logit_rows_only ? batch.segments[s].num_logits : all_rows;
      const int queries = rows * queries_per_kv_head;
      const int size = std::min(kQueryTile, ceil_div(queries, parts));
      for (int first = 0; first < queries; first += size) {
        tiles.push_back({s, head, first, std::min(size, queries - first),
                         batch.first_rows[s] + all_rows - rows, first_output});
      }
      first_output += rows;
    }
  }
  return tiles;
}

int window_start(const BatchRow& row, std::optional<int> window) {
  return window ? std::max(row.position() + 1 - *window, 0) : 0;
}

const std::vector<int>& pages_for(const Segment& segment, const KvShape& shape) {
  return shape.window ? segment.window_pages : segment.pages;
}

// Checks each page that a row can read or write.
void check_pages(const ForwardBatch& batch, const KvCache& cache, const KvShape& shape) {
  for (size_t s = 0; s < batch.segments.size(); ++s) {
    const Segment& segment = batch.segments[s];
    int first = segment.start;
    for (size_t i = 0; i < segment.tokens.size(); ++i) {
      first = std::min(first, window_start(batch.rows[batch.first_rows[s] + i], shape.window));
    }
    cache.check(pages_for(segment, shape), first, segment.end());
  }
}

}  // namespace

// All new keys and values are cached before any query runs. A row then reads its own from the
// cache too, so they are rounded just as they will be for later rows.
void Program::write_kv(int keys, int values, std::shared_ptr<KvCache> cache, int layer) {
  Buffer &k = buffer(keys), &v = buffer(values);
  const KvShape shape = cache->shape(layer);
  require(k.width == int64_t(shape.kv_heads) * shape.head_dim && v.width == k.width,
          "heads do not fit the cache");
  operations_.push_back([=, &k, &v](const ForwardBatch& batch) {
    require_rows(k, batch.rows.size());
    require_rows(v, batch.rows.size());
    check_pages(batch, *cache, shape);
    device_->pool.run(shape.kv_heads, [&](int head, int) {
      const int column = head * shape.head_dim;
      for (size_t s = 0; s < batch.segments.size(); ++s) {
        const Segment& segment = batch.segments[s];
        const KvHead view = cache->head(layer, head, pages_for(segment, shape).data());
        for (int i = 0, row = batch.first_rows[s]; i < int(segment.tokens.size()); ++i, ++row) {
          kernels_.store_kv(view, segment.start + i, k[row] + column, v[row] + column);
        }
      }
    });
  });
}

void Program::attention(int queries, std::shared_ptr<KvCache> cache, int layer, float scale,
                        std::vector<float> sinks, bool logit_rows_only, bool is_causal, int out) {
  Buffer &q = buffer(queries), &y = output(out, q.width, {queries});
  const KvShape shape = cache->shape(layer);
  require(q.width % (int64_t(shape.kv_heads) * shape.head_dim) == 0, "heads do not fit the cache");
  const int heads = q.width / shape.head_dim, queries_per_kv_head = heads / shape.kv_heads;
  if (sinks.empty()) sinks.assign(heads, -INFINITY);
  require(sinks.size() == size_t(heads), "each head needs one sink");

  operations_.push_back([=, &q, &y](const ForwardBatch& batch) {
    require_rows(q, logit_rows_only ? batch.logit_rows.size() : batch.rows.size());
    check_pages(batch, *cache, shape);
    y.resize(q.rows);
    const std::vector<AttentionTile> tiles = make_attention_tiles(
        batch, logit_rows_only, shape.kv_heads, queries_per_kv_head, device_->pool.size());
    device_->pool.run(int(tiles.size()), [&](int task, int thread) {
      const AttentionTile& tile = tiles[task];
      AttentionQuery tile_queries[kQueryTile];
      int entries = 0;
      for (int i = 0; i < tile.count; ++i) {
        const int index = (tile.first + i) / queries_per_kv_head;
        const int head = tile.head * queries_per_kv_head + (tile.first + i) % queries_per_kv_head;
        const BatchRow& row = batch.rows[tile.first_row + index];
        tile_queries[i] = {q[tile.first_output + index] + head * shape.head_dim,
                           y[tile.first_output + index] + head * shape.head_dim,
                           sinks[head],
                           window_start(row, shape.window),
                           row.prefix_length,
                           row.branch.data(),
                           int(row.branch.size())};
        entries = is_causal ? row.entry + 1 : batch.segments[tile.segment].end();
        if (!is_causal) tile_queries[i].prefix_length = entries, tile_queries[i].branch_length = 0;
      }
      const int* pages = pages_for(batch.segments[tile.segment], shape).data();
      kernels_.attention(
          cache->head(layer, tile.head, pages), tile_queries, tile.count, entries, scale,
          thread_floats_[thread].reserve(attention_scratch_floats(entries, shape.head_dim)));
    });
  });
}

}  // namespace foredraft
