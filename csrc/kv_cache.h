// The memory of the paged KV cache. The Python side allocates its pages to sequences.
#pragma once

#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "device.h"
#include "memory.h"

namespace foredraft {

// Adds the type of the numbers to KvShape in foredraft/_models/cache_shapes.py.
struct KvShape {
  int kv_heads, head_dim;
  std::optional<int> window;
  bool is_int8;

  KvLayout layout() const { return {head_dim, is_int8}; }
};

// The layers that share one set of pages. All the layers and heads of a page are contiguous, so
// unused pages are never touched and take no physical memory.
class KvCache {
 public:
  KvCache(std::vector<KvShape> layers, int pages)
      : layers_(std::move(layers)),
        offsets_(offsets_of(layers_)),
        pages_(pages),
        memory_(checked_bytes()) {}

  static size_t page_bytes(const std::vector<KvShape>& layers) { return offsets_of(layers).back(); }

  const KvShape& shape(int layer) const {
    require(0 <= layer && size_t(layer) < layers_.size(), "the cache has no such layer");
    return layers_[layer];
  }

  KvHead head(int layer, int index, const int* page_table) const {
    const KvLayout layout = layers_[layer].layout();
    return {memory_.data() + offsets_[layer] + index * layout.size(), offsets_.back(), page_table,
            layout};
  }

  // Checks the pages that hold the entries [begin, end).
  void check(const std::vector<int>& page_table, int begin, int end) const {
    require(size_t(end) <= page_table.size() * kPageSize, "a segment runs past its pages");
    for (int index = begin / kPageSize; index < ceil_div(end, kPageSize); ++index) {
      require(0 <= page_table[index] && page_table[index] < pages_, "page out of range");
    }
  }

  // For each (from, to) in order, copies one of a sequence's entries in every layer and head.
  void move(Device& device, const std::vector<int>& page_table,
            const std::vector<std::pair<int, int>>& moves) {
    for (const auto& [from, to] : moves) {
      require(0 <= to && to <= from && size_t(from / kPageSize) < page_table.size(),
              "an entry must move backwards within its sequence's pages");
      check(page_table, to, from + 1);
    }
    device.pool.run(int(layers_.size()), [&](int layer, int) {
      for (int index = 0; index < layers_[layer].kv_heads; ++index) {
        const KvHead view = head(layer, index, page_table.data());
        for (const auto& [from, to] : moves) copy_entry(view, from, to);
      }
    });
  }

 private:
  // Where each layer starts within a page, in bytes. The last number is the page's size.
  static std::vector<size_t> offsets_of(const std::vector<KvShape>& layers) {
    std::vector<size_t> offsets{0};
    for (const auto& [kv_heads, head_dim, window, is_int8] : layers) {
      require(kv_heads > 0 && head_dim > 0, "a cache cannot be empty");
      require(window.value_or(1) > 0, "a window cannot be empty");
      if (double(kv_heads) * head_dim > 0x1p30) throw std::bad_alloc();
      offsets.push_back(offsets.back() + KvLayout{head_dim, is_int8}.size() * kv_heads);
    }
    return offsets;
  }

  size_t checked_bytes() const {
    require(!layers_.empty() && pages_ > 0, "a cache cannot be empty");
    if (double(offsets_.back()) * pages_ > 0x1p54) throw std::bad_alloc();
    return offsets_.back() * pages_;
  }

  static void copy_entry(const KvHead& head, int from, int to) {
    const uint8_t* source = head.first_page + head.page_table[from / kPageSize] * head.page_stride;
    uint8_t* target = head.first_page + head.page_table[to / kPageSize] * head.page_stride;
    const KvLayout layout = head.layout;
    from %= kPageSize, to %= kPageSize;
    for (int i = 0; i < layout.head_dim; ++i) {
      if (layout.is_int8) {
        target[layout.key(to, i)] = source[layout.key(from, i)];
      } else {
        store(target + layout.key(to, i), load<Half>(source + layout.key(from, i)));
      }
    }
    for (int block = 0; block < layout.blocks(); ++block) {
      std::memmove(target + layout.value(to, block), source + layout.value(from, block),
                   kBlockSize * layout.number_bytes());
      if (!layout.is_int8) continue;
      store(target + layout.key_scale(to, block),
            load<Half>(source + layout.key_scale(from, block)));
      store(target + layout.value_scale(to, block),
            load<Half>(source + layout.value_scale(from, block)));
    }
  }

  const std::vector<KvShape> layers_;
  const std::vector<size_t> offsets_;
  const int pages_;
  MappedMemory memory_;
};

}  // namespace foredraft
