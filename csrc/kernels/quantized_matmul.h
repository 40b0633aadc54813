// The matmul for quantized weights. matmul.h says what it provides.
//
// Inputs are quantized to int8 in the same blocks as the weights. With weight quants w and input
// quants x, each part of a block adds this to an output:
//
//   scale * input_scale * (sum(w * x) - zero_point * sum(x))  +  offset * input_scale * sum(x)
//
// The terms in sum(x) are the same for every output, so InputBlock computes them once. A
// superblock's blocks go into a temporary sum, which is multiplied once by its 16-bit scale.
#pragma once

#include "float_block.h"
#include "prefetch.h"
#include "quantized_weights.h"

namespace foredraft {
namespace {

template <Format kFormat>
class QuantizedMatmul {
  using Range = RangeOf<kFormat>;
  using Sum = Dot<Range>;
  using Sums = typename Sum::Sums;
  // A tile's sums stay in registers. It has kVectors vectors of outputs, and up to kFewRows rows.
  static constexpr int kVectors = kQuantizedTile.vectors, kFewRows = kQuantizedTile.rows;
  static constexpr int kGroups = kPanelVectors / kVectors;
  static constexpr int kParts = Range::kParts, kAccumulators = Sum::kAccumulators;
  static constexpr bool kHasOffset = traits(kFormat).has_offset;
  static_assert(!kHasOffset || (Range::kZeroPoint == 0 && kAccumulators == kParts),
                "InputBlock has room for only one of the two terms");

 public:
  // Each block has its own scale, so an outlier channel costs precision only in its own block.
  struct InputBlock {
    int8_t quants[kBlockSize];
    float scale;
    union {
      int32_t corrections[kAccumulators];  // -zero_point * sum(x), as each accumulator starts.
      float input_sums[kAccumulators];     // input_scale * sum(x), if there is an offset.
    };

    FOREDRAFT_INLINE Ints step_inputs(int step) const {
      return splat(load<int32_t>(quants + 4 * step));
    }

    FOREDRAFT_INLINE void set(const FloatBlock& block) {
      scale = block.quantize_int8(quants, Sum::min_amax(block.vectors));
      const Bytes factor = Bytes{} + uint8_t(kHasOffset ? 1 : Range::kZeroPoint);
      Sums sums[kAccumulators] = {};
      FOREDRAFT_UNROLL
      for (int step = 0; step < kBlockSteps; ++step) {
        Sums& sum = sums[accumulator_of<Range>(step, kAccumulators)];
        sum = Sum::step(sum, Sum::load_weights(Ints(factor)), step_inputs(step));
      }
      for (int i = 0; i < kAccumulators; ++i) {
        if constexpr (kHasOffset) {
          input_sums[i] = float(Sum::widen(sums[i])[0]) * scale;
        } else {
          corrections[i] = Ints(-sums[i])[0];
        }
      }
    }
  };

  // Verification has few rows, and there the work around the arithmetic counts most. So each number
  // of rows that fits one tile has a loop of its own. All the loops do the same sums.
  static void accumulate(const MatmulArgs& args, float* sums) {
    if (args.rows > kFewRows) return accumulate_tiles(args, sums);
    with_count<kFewRows>(args.rows, [&](auto rows) { accumulate_tile<rows.value>(args, sums); });
  }

  // Adds one block to the sums of `Rows` rows, for the kVectors vectors of outputs from `first` on.
  template <int Rows, class Source>
  static FOREDRAFT_INLINE void apply(const Source& source, int first, const InputBlock* inputs,
                                     float* sums) {
    Sums dots[Rows][kVectors][kAccumulators];
    // The accumulators are filled one after the other.
    unrolled<kBlockSteps>([&](auto index) FOREDRAFT_INLINE_LAMBDA {
      constexpr int kEach = kBlockSteps / kAccumulators;
      constexpr int kAccumulator = index.value / kEach, kTurn = index.value % kEach;
      constexpr int kStep = kParts > 1 ? index.value : kTurn * kAccumulators + kAccumulator;
      static_assert(accumulator_of<Range>(kStep, kAccumulators) == kAccumulator);
      asm volatile("" ::: "memory");  // Stops the compiler from loading later steps and spilling.
      typename Sum::WeightVector weights[kVectors];
      FOREDRAFT_UNROLL
      for (int v = 0; v < kVectors; ++v) weights[v] = source.template weights<kStep>(first + v);
      FOREDRAFT_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Ints four_inputs = inputs[row].step_inputs(kStep);
        FOREDRAFT_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Sums& dot = dots[row][v][kAccumulator];
          if (kTurn == 0) {
            dot = kHasOffset ? Sums{} : Sums(splat(inputs[row].corrections[kAccumulator]));
          }
          dot = Sum::step(dot, weights[v], four_inputs);
        }
      }
    });
    FOREDRAFT_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const BlockFactors<kFormat>& factors = source.factors(first + v);
      FOREDRAFT_UNROLL
      for (int row = 0; row < Rows; ++row) {
        float* sum = sums + row * kPanelWidth + (first + v) * kLanes;
        store(sum, add_block(load<Floats>(sum), dots[row][v], inputs[row], factors));
      }
    }
  }

 private:
  using Packed = PackedWeights<kFormat>;

  template <int Rows>
  static __attribute__((noinline)) void accumulate_tile(const MatmulArgs& args, float* totals) {
    constexpr int kDistance = prefetch_distance(kFormat, Rows);
    for_each_block<Rows>(
        args, Rows, totals,
        [&](const Packed& packed, const InputBlock* inputs, float* sums) FOREDRAFT_INLINE_LAMBDA {
          unrolled<kGroups>([&](auto group) FOREDRAFT_INLINE_LAMBDA {
            prefetch_part<kFormat, kGroups>(packed.block, kDistance, group.value);
            apply<Rows>(packed, group.value * kVectors, inputs, sums);
          });
        });
  }

  static __attribute__((noinline)) void accumulate_tiles(const MatmulArgs& args, float* totals) {
    const int rows = args.rows;
    UnpackedWeights<kFormat> unpacked;
    for_each_block<kRowChunk>(
        args, rows, totals,
        [&](const Packed& packed, const InputBlock* inputs, float* sums) FOREDRAFT_INLINE_LAMBDA {
          prefetch_part<kFormat, 1>(packed.block, prefetch_distance(kFormat, kRowChunk), 0);
          if constexpr (traits(kFormat).bits == 8) {
            apply_to_rows(packed, rows, inputs, sums);
          } else {
            unpacked.set(packed);
            apply_to_rows(unpacked, rows, inputs, sums);
          }
        });
  }

  template <class Source>
  static FOREDRAFT_INLINE void apply_to_rows(const Source& source, int rows,
                                             const InputBlock* inputs, float* sums) {
    // Tiles of three and four rows make up any number above five, and are about as fast as any.
    constexpr int kLarge = kFewRows >= 5 ? 4 : 1, kSmall = kFewRows >= 5 ? 3 : 1;
    const int rows_in_small_tiles = kSmall * (round_up(rows, kLarge) - rows);
    for (int first = 0; first < kPanelVectors; first += kVectors) {
      int row = 0;
      for (; row < rows_in_small_tiles; row += kSmall) {
        apply<kSmall>(source, first, inputs + row, sums + row * kPanelWidth);
      }
      for (; row < rows; row += kLarge)
        apply<kLarge>(source, first, inputs + row, sums + row * kPanelWidth);
    }
  }

  // Calls visit(a block's weights, its inputs, the sums to add it to) across the panel.
  template <int MaxRows, class Visit>
  static FOREDRAFT_INLINE void for_each_block(const MatmulArgs& args, int rows, float* totals,
                                              const Visit& visit) {
    constexpr int kBlocks = blocks_per_scale(kFormat);
    Floats offset_units[kPanelVectors];
    alignas(kCacheLine) float sums[has_superblocks(kFormat) ? MaxRows * kPanelWidth : 1];
    if constexpr (has_superblocks(kFormat)) {
      for (int i = 0; i < rows * kPanelWidth; i += kLanes) store(sums + i, Floats{});
    }
    Packed packed{args.panel, has_levels(kFormat) ? level_table(args.format) : Bytes{},
                  offset_units};
    const auto* inputs = reinterpret_cast<const InputBlock*>(args.inputs);
    for (int left = args.blocks; left > 0; left -= kBlocks) {
      const Half* halves = packed.block.halves;
      prefetch_halves<kFormat>(halves);
      for (int v = 0; v < kPanelVectors && has_superblocks(kFormat) && kHasOffset; ++v) {
        offset_units[v] =
            load_halves(halves + kPanelWidth + v * kLanes) / load_halves(halves + v * kLanes);
      }
      _Pragma("GCC unroll 1") for (int block = 0; block < kBlocks; ++block, inputs += rows) {
        visit(packed, inputs, has_superblocks(kFormat) ? sums : totals);
        packed.block = block_at(kFormat, packed.block, 1);
      }
      if constexpr (has_superblocks(kFormat)) {
        add_superblock(halves, rows, sums, totals);
        packed.block.halves += kPanelWidth * half_count(kFormat);
      }
    }
  }

  // Adds a superblock's sums to the totals, and clears them.
  static FOREDRAFT_INLINE void add_superblock(const Half* scales, int rows, float* sums,
                                              float* totals) {
    FOREDRAFT_UNROLL
    for (int output = 0; output < kPanelWidth; output += kLanes) {
      const Floats scale = load_halves(scales + output);
      for (int at = output; at < rows * kPanelWidth; at += kPanelWidth) {
        store(totals + at, multiply_add(load<Floats>(sums + at), scale, load<Floats>(totals + at)));
        store(sums + at, Floats{});
      }
    }
  }

  static FOREDRAFT_INLINE Floats add_block(Floats sum, const Sums (&dots)[kAccumulators],
                                           const InputBlock& input,
                                           const BlockFactors<kFormat>& factors) {
    FOREDRAFT_UNROLL
    for (int part = 0; part < kParts && kHasOffset; ++part) {
      sum = multiply_add(factors.offsets[part], splat(input.input_sums[part]), sum);
    }
    Ints dot{};
    FOREDRAFT_UNROLL
    for (int i = 0; i < kAccumulators; ++i) {
      dot += has_superblocks(kFormat) ? Sum::widen(dots[i], factors.multipliers[i % kParts])
                                      : Sum::widen(dots[i]);
    }
    const Floats scale = splat(input.scale);
    return multiply_add(to_floats(dot), has_superblocks(kFormat) ? scale : factors.scale * scale,
                        sum);
  }
};

}  // namespace
}  // namespace foredraft
