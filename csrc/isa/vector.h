// Vector types, and the operations on them that the compiler provides for any processor. An
// instruction set's file defines kLanes, includes this header, and then adds its own primitives.
//
// Kernels live in an anonymous namespace and call no standard templates. The linker keeps only one
// copy of a shared template, and that copy might use instructions that the processor lacks.
#pragma once

#include "../bit_packing.h"
#include "../kernels.h"

namespace foredraft {
namespace {

typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Uints __attribute__((vector_size(kLanes * 4)));
typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes * 4)));

constexpr float kInfinity = __builtin_inff();
constexpr int kBlockVectors = kBlockSize / kLanes;
constexpr int kPanelVectors = kPanelWidth / kLanes;

// Into which level of cache a matmul prefetches its weights, and how many bytes ahead.
struct Prefetch {
  int level;
  int bytes;
  // With one or two rows the matmul waits for memory anyway, and the processor's own prefetcher
  // keeps ahead of it. So the distance is shorter then.
  int bytes_for_few_rows;
};

template <int Level>
FOREDRAFT_INLINE void prefetch(const void* line) {
  __builtin_prefetch(line, 0, 4 - Level);
}

// min_of and max_of both return `b` if `a` is NaN.
template <class T>
FOREDRAFT_INLINE T min_of(T a, T b) {
  return a < b ? a : b;
}

template <class T>
FOREDRAFT_INLINE T max_of(T a, T b) {
  return a > b ? a : b;
}

// Subtracting zero changes no float, not even -0, so the compiler emits a plain broadcast.
FOREDRAFT_INLINE Floats splat(float value) { return value - Floats{}; }
FOREDRAFT_INLINE Ints splat(int32_t value) { return value + Ints{}; }
FOREDRAFT_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
FOREDRAFT_INLINE Floats abs_lanes(Floats x) { return Floats(Uints(x) & 0x7FFFFFFF); }

// For |x| < 2^22, adding 1.5 * 2^23 leaves the integer nearest to x in the float's low bits.
constexpr float kRoundingMagic = 0x1.8p23f;
FOREDRAFT_INLINE Ints round_to_ints(Floats x) {
  return Ints(Uints(x + kRoundingMagic) - Uints(splat(kRoundingMagic)));
}

// Loads at most `count` lanes, and sets the others to `filler`.
FOREDRAFT_INLINE Floats load_partial(const float* from, int count, float filler) {
  if (count >= kLanes) return load<Floats>(from);
  Floats lanes = splat(filler);
  for (int lane = 0; lane < count; ++lane) lanes[lane] = from[lane];
  return lanes;
}

FOREDRAFT_INLINE void store_partial(float* to, int count, Floats lanes) {
  if (count >= kLanes) return store(to, lanes);
  for (int lane = 0; lane < count; ++lane) to[lane] = lanes[lane];
}

// The part of a matmul that is held in registers: `steps` by `vectors` vectors of weights, and the
// sums of `rows` rows. A vector covers kLanes outputs, and a step covers 32 bits of a row's inputs.
struct RegisterTile {
  int rows, vectors, steps;
};

// A quantized matmul's tile always has the steps of one whole block.
struct QuantizedTile {
  int rows, vectors;
};

// Calls visit(Constant<count>{}) if `count` is from 1 to Max.
template <int Max, class Visit>
FOREDRAFT_INLINE void with_count(int count, const Visit& visit) {
  unrolled<Max>([&](auto index) FOREDRAFT_INLINE_LAMBDA {
    if (count == index.value + 1) visit(Constant<index.value + 1>{});
  });
}

// Splits `rows` into tiles, and calls visit(first row, Constant<rows in the tile>{}) for each. The
// last tile may be short. Its size is a constant too, so that its sums stay in registers.
template <int TileRows, class Visit>
FOREDRAFT_INLINE void for_each_tile(int rows, Visit visit) {
  int first = 0;
  for (; first + TileRows <= rows; first += TileRows) visit(first, Constant<TileRows>{});
  with_count<TileRows - 1>(rows - first,
                           [&](auto count) FOREDRAFT_INLINE_LAMBDA { visit(first, count); });
}

}  // namespace
}  // namespace foredraft
