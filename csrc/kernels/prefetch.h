// Prefetches a panel's weights ahead of a matmul.
#pragma once

namespace foredraft {
namespace {

// How many blocks ahead a matmul of this many rows prefetches.
constexpr int prefetch_distance(Format format, int rows) {
  return ceil_div(rows <= 2 ? kPrefetch.bytes_for_few_rows : kPrefetch.bytes,
                  kPanelWidth * weight_bytes(format));
}

template <Format kFormat>
FOREDRAFT_INLINE void prefetch_halves(const Half* halves) {
  constexpr int kAhead = 8;  // In blocks or superblocks.
  for (int i = 0; i < half_count(kFormat); ++i) {
    prefetch<kPrefetch.level>(halves + (kAhead * half_count(kFormat) + i) * kPanelWidth);
  }
}

// Prefetches one of `Parts` equal parts of a later block, taking cache lines from each plane in
// turn. Each tile prefetches one part, which spreads the requests evenly over the arithmetic.
template <Format kFormat, int Parts>
FOREDRAFT_INLINE void prefetch_part(const BlockPtr& current, int distance, unsigned part) {
  constexpr int kPlanes = plane_count(kFormat);
  constexpr int kLines = kPlanes * bytes_per_plane(kFormat) / kCacheLine;
  const BlockPtr block = block_at(kFormat, current, distance);
  for (int i = 0; i < multiplier_count(kFormat) * kPanelWidth && part == 0; i += kCacheLine) {
    prefetch<kPrefetch.level>(block.multipliers + i);
  }
  constexpr int kLinesEach = ceil_div(kLines, Parts);
  FOREDRAFT_UNROLL
  for (int i = 0; i < kLinesEach; ++i) {
    const unsigned line = part * kLinesEach + i;
    if (kLines % Parts != 0 && line >= kLines) break;
    prefetch<kPrefetch.level>(block.first_plane + line % kPlanes * block.plane_stride +
                              line / kPlanes * kCacheLine);
  }
}

}  // namespace
}  // namespace foredraft
