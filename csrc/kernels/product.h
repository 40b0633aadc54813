// Matrix products.
//
// A slice of weights is loaded into registers once and applied to every row before the next is
// touched. So the weights stream from memory at an even pace while the arithmetic runs, and an
// output's sum runs over the inputs in the same order whatever the number of rows.
#pragma once

#include <type_traits>

#include "block.h"

namespace foredraft {
namespace {

template <Format kFormat, class Dot>
struct QuantizedSlice {
  static constexpr Tile kTile = Dot::kTile;
  static constexpr int kPerBlock = 1;
  static constexpr bool kHasNibbles = weight_bits(kFormat) == 4;
  static constexpr bool kHasOffsets = kFormat == Format::Int4Offset;
  static_assert(kTile.steps * 4 == kBlock);

  // Each block gets its own scale, so that an outlier channel coarsens only its neighbours.
  struct Inputs {
    int8_t levels[kBlock];
    float scale;
    union {
      int32_t corrections[Dot::kChains];
      float total;  // What offsets multiply. Weights that have them have no bias to correct.
    };

    FOREDRAFT_INLINE void set(const Block& block) {
      scale = block.to_int8(levels, Dot::span(block.parts));
      if constexpr (kHasOffsets) {
        total = float(sum_levels(levels)) * scale;
      } else {
        Dot::correct(levels, kHasNibbles ? 8 : 128, corrections);
      }
    }
  };

  // Weights that need no unpacking, and that registers cannot hold, are best left where they lie.
  static constexpr bool kInPlace =
      kFormat == Format::Int8 && kTile.steps * kTile.vectors >= kRegisters;

  BlockPlace lines;
  typename Dot::Weights weights[kTile.steps][kTile.vectors];
  Floats scales[kTile.vectors], offsets[kTile.vectors];

  static FOREDRAFT_INLINE typename Dot::Weights unpack(const BlockPlace& lines, int step, int v) {
    const int line = kHasNibbles ? step % 4 : step;
    const Ints bytes = load<Ints>(weights_at(kFormat, lines, line * kPanel * 4) + v * kLanes * 4);
    return Dot::weights(kHasNibbles ? (bytes >> (step / 4 * 4)) & 0x0F0F0F0F : bytes);
  }

  FOREDRAFT_INLINE QuantizedSlice(const BlockPlace& block, int, int first_output) : lines(block) {
    lines.first_piece += first_output * 4;
    FOREDRAFT_UNROLL
    for (int v = 0; v < kTile.vectors; ++v) {
      scales[v] = load_halves(block.scales + first_output + v * kLanes);
      if (kHasOffsets) offsets[v] = load_halves(block.scales + kPanel + first_output + v * kLanes);
      FOREDRAFT_UNROLL
      for (int step = 0; step < kTile.steps && !kInPlace; ++step) {
        weights[step][v] = unpack(lines, step, v);
      }
    }
  }

  template <int Rows>
  FOREDRAFT_INLINE void apply(const Inputs* inputs, float* sums) const {
    BlockPlace source = lines;
    // Stops the compiler from loading them before the loop over rows, only to spill them.
    if (kInPlace) asm volatile("" : "+r"(source.first_piece));
    Ints dots[Rows][kTile.vectors][Dot::kChains];
    FOREDRAFT_UNROLL
    for (int turn = 0; turn < kTile.steps; ++turn) {
      constexpr int kLength = kTile.steps / Dot::kChains;
      const int chain = turn / kLength, step = turn % kLength * Dot::kChains + chain;
      FOREDRAFT_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Ints four = splat(load<int32_t>(inputs[row].levels + step * 4));
        FOREDRAFT_UNROLL
        for (int v = 0; v < kTile.vectors; ++v) {
          Ints& dot = dots[row][v][chain];
          if (step == chain) dot = kHasOffsets ? Ints{} : splat(inputs[row].corrections[chain]);
          dot = Dot::step(dot, kInPlace ? unpack(source, step, v) : weights[step][v], four);
        }
      }
    }
    FOREDRAFT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Floats input_scale = splat(inputs[row].scale);
      FOREDRAFT_UNROLL
      for (int v = 0; v < kTile.vectors; ++v) {
        Ints dot{};
        FOREDRAFT_UNROLL
        for (const Ints chain : dots[row][v]) dot += Dot::widen(chain);
        float* sum = sums + row * kPanel + v * kLanes;
        Floats before = load<Floats>(sum);
        if (kHasOffsets) before = multiply_add(offsets[v], splat(inputs[row].total), before);
        store(sum, multiply_add(to_floats(dot), scales[v] * input_scale, before));
      }
    }
  }
};

// A step of a float product takes one input, widening the weights if they are narrower.
template <Format kFormat>
struct WideningStep {
  static constexpr Format kInputFormat = Format::F32;
  using Weights = Floats;

  static FOREDRAFT_INLINE Floats weights(const BlockPlace& block, int input, int output) {
    const auto line = [&](int index, int cell) {
      return weights_at(kFormat, block, index * kPanel * cell) + output * cell;
    };
    if (kFormat == Format::F32) return load<Floats>(line(input, 4));
    if (kFormat == Format::F16) return load_halves(line(input, 2));
    const Words pairs = load<Words>(line(input / 2, 4));
    return Floats(input % 2 ? pairs & 0xFFFF0000 : pairs << 16);
  }
  static FOREDRAFT_INLINE Floats apply(Floats sums, Floats weights, const uint32_t* input) {
    return multiply_add(weights, splat(load<float>(input)), sums);
  }
};

#ifdef FOREDRAFT_HAS_PAIR_DOT
// With a bf16 dot product it takes two, and the inputs are rounded to bf16 as well.
struct Bf16Step {
  static constexpr Format kInputFormat = Format::BF16;
  using Weights = Words;

  static FOREDRAFT_INLINE Words weights(const BlockPlace& block, int pair, int output) {
    return load<Words>(weights_at(Format::BF16, block, pair * kPanel * 4) + output * 4);
  }
  static FOREDRAFT_INLINE Floats apply(Floats sums, Words weights, const uint32_t* pair) {
    return pair_dot(sums, weights, splat(load<int32_t>(pair)));
  }
};
#else
using Bf16Step = WideningStep<Format::BF16>;
#endif

template <class Step>
struct FloatSlice {
  static constexpr Tile kTile = kFloatTile;
  static constexpr int kBlockSteps = kBlock * element_bytes(Step::kInputFormat) / 4;
  static constexpr int kPerBlock = kBlockSteps / kTile.steps;
  struct Inputs {
    uint32_t steps[kBlockSteps];

    FOREDRAFT_INLINE void set(const Block& block) { block.write(Step::kInputFormat, steps); }
  };

  typename Step::Weights weights[kTile.steps][kTile.vectors];
  int first_step;

  FOREDRAFT_INLINE FloatSlice(const BlockPlace& block, int slice, int first_output)
      : first_step(slice * kTile.steps) {
    FOREDRAFT_UNROLL
    for (int step = 0; step < kTile.steps; ++step) {
      FOREDRAFT_UNROLL
      for (int v = 0; v < kTile.vectors; ++v) {
        weights[step][v] = Step::weights(block, first_step + step, first_output + v * kLanes);
      }
    }
  }

  template <int Rows>
  FOREDRAFT_INLINE void apply(const Inputs* inputs, float* sums) const {
    Floats tile[Rows][kTile.vectors];
    FOREDRAFT_UNROLL
    for (int step = 0; step < kTile.steps; ++step) {
      FOREDRAFT_UNROLL
      for (int row = 0; row < Rows; ++row) {
        FOREDRAFT_UNROLL
        for (int v = 0; v < kTile.vectors; ++v) {
          float* sum = sums + row * kPanel + v * kLanes;
          if (step == 0) tile[row][v] = load<Floats>(sum);
          tile[row][v] =
              Step::apply(tile[row][v], weights[step][v], inputs[row].steps + first_step + step);
          if (step == kTile.steps - 1) store(sum, tile[row][v]);
        }
      }
    }
  }
};

template <Format kFormat>
using Slice = std::conditional_t<
    scale_count(kFormat) != 0,
    QuantizedSlice<kFormat, std::conditional_t<kFormat == Format::Int8, Int8Dot, Int4Dot>>,
    FloatSlice<std::conditional_t<kFormat == Format::BF16, Bf16Step, WideningStep<kFormat>>>>;

// Asks for one of a block's `Shares` equal shares, from each plane in turn.
template <Format kFormat, int Shares>
FOREDRAFT_INLINE void prefetch_share(const BlockPlace& block, int share) {
  constexpr int kLines = kPlanes * piece_bytes(kFormat) / kCacheLine / Shares;
  for (int i = 0; i < scale_count(kFormat) && share == 0; ++i) {
    prefetch<kReach.level>(block.scales + i * kPanel);
  }
  FOREDRAFT_UNROLL
  for (int i = 0; i < kLines; ++i) {
    const unsigned line = share * kLines + i;
    prefetch<kReach.level>(block.first_piece + line % kPlanes * block.plane_stride +
                           line / kPlanes * kCacheLine);
  }
}

template <Format kFormat>
void multiply_as(const Product& product) {
  constexpr Tile kTile = Slice<kFormat>::kTile;
  constexpr int kPerBlock = Slice<kFormat>::kPerBlock;
  constexpr int kTileOutputs = kTile.vectors * kLanes;
  constexpr int kGroups = kPanel / kTileOutputs;

  const int rows = product.rows;
  alignas(kCacheLine) float sums[kRowChunk * kPanel];
  for (int i = 0; i < rows * kPanel; i += kLanes) store(sums + i, Floats{});

  const int reach = ceil_div(rows <= 2 ? kReach.bytes_for_few_rows : kReach.bytes,
                             kPlanes * piece_bytes(kFormat));
  BlockPlace block = product.panel;
  const auto* inputs = reinterpret_cast<const typename Slice<kFormat>::Inputs*>(product.inputs);
  for (int left = product.blocks; left > 0; --left, inputs += rows) {
    const BlockPlace ahead = later(kFormat, block, reach);
    FOREDRAFT_UNROLL
    for (int index = 0; index < kPerBlock; ++index) {
      for (int group = 0; group < kGroups; ++group) {
        prefetch_share<kFormat, kPerBlock * kGroups>(ahead, index * kGroups + group);
        const int output = group * kTileOutputs;
        const Slice<kFormat> slice(block, index, output);
        for_each_tile<kTile.rows>(rows, [&](int row, auto count) __attribute__((always_inline)) {
          slice.template apply<count.value>(inputs + row, sums + row * kPanel + output);
        });
      }
    }
    block = later(kFormat, block, 1);
  }

  for (int row = 0; row < rows; ++row) {
    for (int output = 0; output < kPanel; output += kLanes) {
      const size_t at = row * product.out_stride + output;
      Floats result = load<Floats>(sums + row * kPanel + output);
      if (product.residual) result += load<Floats>(product.residual + at);
      store(product.out + at, result);
    }
  }
}

void multiply(const Product& product) {
  with_format(product.format, [&](auto format) { multiply_as<format.value>(product); });
}

size_t input_block_bytes(Format weights) {
  return with_format(weights,
                     [](auto format) { return sizeof(typename Slice<format.value>::Inputs); });
}

void prepare_inputs(Format weights, const float* x, int count, uint8_t* out, size_t stride) {
  with_format(weights, [&](auto format) {
    using Inputs = typename Slice<format.value>::Inputs;
    for (int first = 0; first < count; first += kBlock, out += stride) {
      reinterpret_cast<Inputs*>(out)->set(Block(Format::F32, x + first, count - first));
    }
  });
}

}  // namespace
}  // namespace foredraft
