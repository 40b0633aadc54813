// Writes the KV cache's pages, and multiplies by them. layout.h describes them.
#pragma once

#include "quantized_matmul.h"

namespace foredraft {
namespace {

FOREDRAFT_INLINE uint8_t* page_at(const KvHead& head, int page) {
  return head.first_page + head.page_table[page] * head.page_stride;
}

void store_kv(const KvHead& head, int entry, const float* key, const float* value) {
  const KvLayout layout = head.layout;
  uint8_t* page = page_at(head, entry / kPageSize);
  const int token = entry % kPageSize;
  for (int block = 0, first = 0; block < layout.blocks(); ++block, first += kBlockSize) {
    const int count = min_of(layout.head_dim - first, kBlockSize);
    const FloatBlock keys = FloatBlock::read<Format::F32>(key + first, count);
    const FloatBlock values = FloatBlock::read<Format::F32>(value + first, count);
    uint8_t* stored_values = page + layout.value(token, block);
    if (layout.is_int8) {
      int8_t quants[kBlockSize];
      store(page + layout.key_scale(token, block), to_half(keys.quantize_int8(quants)));
      for (int i = 0; i < kBlockSize; i += 4) {
        store(page + layout.key(token, first + i), load<uint32_t>(quants + i) ^ 0x80808080);
      }
      const float scale = values.quantize_int8(reinterpret_cast<int8_t*>(stored_values));
      store(page + layout.value_scale(token, block), to_half(scale));
    } else {
      Half halves[kBlockSize];
      keys.write<Format::F16>(halves);
      for (int i = 0; i < count; ++i) store(page + layout.key(token, first + i), halves[i]);
      values.write<Format::F16>(stored_values);
    }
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

FOREDRAFT_INLINE Floats load_numbers(const Half* from) { return load_halves(from); }
FOREDRAFT_INLINE Floats load_numbers(const int8_t* from) { return to_floats(load_bytes(from)); }

// Lines of kPanelWidth numbers in a page.
struct Lines {
  const uint8_t* data;
  int count;
  // What is read next, in another page. The processor cannot predict it, so `count` of its lines
  // are prefetched.
  const uint8_t* next;
};

template <class Number, bool Accumulate, int Rows>
__attribute__((noinline)) void multiply_tile(const Lines& given, StridedView a, StridedView out) {
  const Lines lines = given;
  // Few rows take whole lines, so that enough sums are independent to hide their latency.
  constexpr int kVectors = Rows * kPanelVectors <= 2 * kAttentionRows ? kPanelVectors : 2;
  constexpr int kParts = kPanelVectors / kVectors, kLineBytes = kPanelWidth * sizeof(Number);
  const auto* numbers = reinterpret_cast<const Number*>(lines.data);
  for (int part = 0; part < kParts; ++part) {
    const int column = part * kVectors * kLanes;
    const uint8_t* next = lines.next + part * lines.count * (kLineBytes / kParts);
    Floats tile[Rows][kVectors];
    FOREDRAFT_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i) {
      const float* sum = out[i / kVectors] + column + i % kVectors * kLanes;
      tile[i / kVectors][i % kVectors] = Accumulate ? load<Floats>(sum) : Floats{};
    }
    for (int k = 0; k < lines.count; ++k) {
      prefetch<kPrefetch.level>(next + k * (kLineBytes / kParts));
      const Number* line = numbers + k * kPanelWidth + column;
      // The shorter side of the tile is held in registers while the longer one is walked.
      if constexpr (Rows < kVectors) {
        Floats factors[Rows];
        FOREDRAFT_UNROLL
        for (int row = 0; row < Rows; ++row) factors[row] = splat(a[row][k]);
        FOREDRAFT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Floats b = load_numbers(line + v * kLanes);
          FOREDRAFT_UNROLL
          for (int row = 0; row < Rows; ++row)
            tile[row][v] = multiply_add(factors[row], b, tile[row][v]);
        }
      } else {
        Floats b[kVectors];
        FOREDRAFT_UNROLL
        for (int v = 0; v < kVectors; ++v) b[v] = load_numbers(line + v * kLanes);
        FOREDRAFT_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const Floats factor = splat(a[row][k]);
          FOREDRAFT_UNROLL
          for (int v = 0; v < kVectors; ++v)
            tile[row][v] = multiply_add(factor, b[v], tile[row][v]);
        }
      }
    }
    FOREDRAFT_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i) {
      store(out[i / kVectors] + column + i % kVectors * kLanes, tile[i / kVectors][i % kVectors]);
    }
  }
}

// Computes out = a * lines, or adds each of its terms to `out` in turn. `a` is [rows][lines.count].
template <class Number, bool Accumulate>
void multiply_lines(const Lines lines, StridedView a, int rows, StridedView out) {
  for_each_tile<kAttentionRows>(rows, [&](int first, auto count) FOREDRAFT_INLINE_LAMBDA {
    multiply_tile<Number, Accumulate, count.value>(lines, a.from(first, 0), out.from(first, 0));
  });
}

// Scores against int8 keys are a matmul with int8 weights.
using KeyMatmul = QuantizedMatmul<Format::Int8>;

// Writes `query` times `scale` in the form that compute_scores reads, which is no larger than the
// query padded to whole blocks. With int8 keys, the queries' blocks are laid out as [block][query].
void prepare_query(const KvLayout layout, const float* query, float scale, int index,
                   StridedView out) {
  for (int block = 0, first = 0; block < layout.blocks(); ++block, first += kBlockSize) {
    FloatBlock values = FloatBlock::read<Format::F32>(query + first, layout.head_dim - first);
    for (Floats& vector : values.vectors) vector *= scale;
    if (layout.is_int8) {
      reinterpret_cast<KeyMatmul::InputBlock*>(out.data)[block * kQueryTile + index].set(values);
    } else {
      values.write<Format::F32>(out[index] + first);
    }
  }
}

void score_int8_page(const KvLayout layout, uint8_t* page, const uint8_t* next,
                     const KeyMatmul::InputBlock* queries, int count, StridedView out) {
  constexpr int kGroups = kPanelVectors / kQuantizedTile.vectors;
  constexpr int kBlockBytes = kPageSize * kBlockSize, kGroupBytes = kBlockBytes / kGroups;
  for_each_tile<4>(count, [&](int first, auto rows) FOREDRAFT_INLINE_LAMBDA {
    alignas(kCacheLine) float sums[rows.value * kPageSize];
    FOREDRAFT_UNROLL
    for (int i = 0; i < rows.value * kPageSize; i += kLanes) store(sums + i, Floats{});
    for (int block = 0; block < layout.blocks(); ++block) {
      const size_t scales = layout.key_scale(0, block);
      const PackedWeights<Format::Int8> keys{
          {page + block * kBlockBytes, bytes_per_plane(Format::Int8), nullptr,
           reinterpret_cast<Half*>(page + scales)},
          {},
          nullptr};
      if (first == 0) prefetch<kPrefetch.level>(next + scales);
      for (int group = 0; group < kGroups; ++group) {
        if (first == 0) {
          FOREDRAFT_UNROLL
          for (int i = 0; i < kGroupBytes; i += kCacheLine) {
            prefetch<kPrefetch.level>(next + block * kBlockBytes + group * kGroupBytes + i);
          }
        }
        KeyMatmul::apply<rows.value>(keys, group * kQuantizedTile.vectors,
                                     queries + block * kQueryTile + first, sums);
      }
    }
    FOREDRAFT_UNROLL
    for (int i = 0; i < rows.value * kPageSize; i += kLanes) {
      store(out[first + i / kPageSize] + i % kPageSize, load<Floats>(sums + i));
    }
  });
}

// Writes scores[query][entry] for every page that holds one of the entries [begin, end).
void compute_scores(const KvHead& head, int begin, int end, StridedView queries, int count,
                    StridedView scores) {
  const KvLayout layout = head.layout;
  const int pages = ceil_div(end, kPageSize);
  const uint8_t* first_values = page_at(head, begin / kPageSize) + layout.value(0, 0);
  for (int page = begin / kPageSize; page < pages; ++page) {
    uint8_t* keys = page_at(head, page);
    const uint8_t* next = page + 1 < pages ? page_at(head, page + 1) : first_values;
    const StridedView out = scores.from(0, page * kPageSize);
    if (layout.is_int8) {
      score_int8_page(layout, keys, next,
                      reinterpret_cast<const KeyMatmul::InputBlock*>(queries.data), count, out);
    } else {
      multiply_lines<Half, false>({keys, layout.head_dim, next}, queries, count, out);
    }
  }
}

// Adds the values of entries [begin, end) to each row's sums, times weights[row][entry - begin].
void accumulate_values(const KvHead& head, int begin, int end, StridedView weights, int count,
                       StridedView sums) {
  const KvLayout layout = head.layout;
  for (int entry = begin, stop; entry < end; entry = stop) {
    const int page = entry / kPageSize, token = entry % kPageSize;
    stop = min_of(end, (page + 1) * kPageSize);
    const uint8_t* values = page_at(head, page);
    const uint8_t* next = stop < end ? page_at(head, page + 1) : values;
    const StridedView factors = weights.from(0, entry - begin);
    for (int block = 0; block < layout.blocks(); ++block) {
      const size_t offset = layout.value(token, block);
      const Lines lines{values + offset, stop - entry, next + offset};
      const StridedView out = sums.from(0, block * kBlockSize);
      if (!layout.is_int8) {
        multiply_lines<Half, true>(lines, factors, count, out);
        continue;
      }
      // A token's scale is the same along its line, so it goes into the token's weight.
      const size_t scales_offset = layout.value_scale(0, block);
      prefetch<kPrefetch.level>(next + scales_offset);
      alignas(kCacheLine) float scales[kPageSize], scaled[kQueryTile][kPageSize];
      FloatBlock::read<Format::F16>(values + scales_offset, kPageSize).write<Format::F32>(scales);
      for (int row = 0; row < count; ++row) {
        for (int k = 0; k < lines.count; ++k) scaled[row][k] = factors[row][k] * scales[token + k];
      }
      multiply_lines<int8_t, true>(lines, {scaled[0], kPageSize}, count, out);
    }
  }
}

}  // namespace
}  // namespace foredraft
