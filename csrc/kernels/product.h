// Matrix products.
//
// A slice of weights is loaded into registers once and applied to every row before the next is
// touched. So the weights stream from memory at an even pace while the arithmetic runs, and an
// output's sum runs over the inputs in the same order whatever the number of rows.
#pragma once

#include "block.h"

namespace foredraft {
namespace {

constexpr int kSteps = 8;  // The vectors that a slice holds for each of its kTileVectors.

// With a row or two the loop outruns memory, and a short reach keeps the processor's own prefetcher
// engaged. With more rows, the reach has to cover memory's whole latency.
constexpr int prefetch_bytes(int rows) { return (rows <= 2 ? 32 : 136) * kCacheLine; }

struct QuantizedInputs {
  int8_t levels[kBlock];
  float scale;
  int32_t correction;  // What the weights' bias adds to the block's sum, negated.
};

template <Format kFormat, class Dot>
struct QuantizedSlice {
  static constexpr int kPerBlock = 1;
  using Inputs = QuantizedInputs;

  typename Dot::Weights weights[kSteps][kTileVectors];
  Floats scales[kTileVectors];

  FOREDRAFT_INLINE QuantizedSlice(const uint8_t* block, int, int first_output) {
    FOREDRAFT_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      scales[v] = load_halves(block + (first_output + v * kLanes) * sizeof(Half));
    }
    FOREDRAFT_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const int line = kFormat == Format::Int4 ? step % 4 : step;
      FOREDRAFT_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const int output = first_output + v * kLanes;
        Ints bytes = load<Ints>(block + kScaleBytes + (line * kPanel + output) * 4);
        if (kFormat == Format::Int4) bytes = (bytes >> (step / 4 * 4)) & 0x0F0F0F0F;
        weights[step][v] = Dot::weights(bytes);
      }
    }
  }

  template <int Rows>
  FOREDRAFT_INLINE void apply(const Inputs* inputs, float* sums) const {
    Ints dots[Rows][kTileVectors];
    FOREDRAFT_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      FOREDRAFT_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Ints four = splat(load<int32_t>(inputs[row].levels + step * 4));
        FOREDRAFT_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          if (step == 0) dots[row][v] = Dot::start(inputs[row].correction);
          dots[row][v] = Dot::step(dots[row][v], weights[step][v], four);
        }
      }
    }
    FOREDRAFT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Floats input_scale = splat(inputs[row].scale);
      FOREDRAFT_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        float* sum = sums + row * kPanel + v * kLanes;
        const Floats dot = to_floats(Dot::finish(dots[row][v], inputs[row].correction));
        store(sum, multiply_add(dot, scales[v] * input_scale, load<Floats>(sum)));
      }
    }
  }
};

// A step of a float product takes one input, widening the weights if they are narrower.
template <Format kFormat>
struct WideningStep {
  static constexpr Format kInputFormat = Format::F32;
  using Weights = Floats;

  static FOREDRAFT_INLINE Floats weights(const uint8_t* block, int input, int output) {
    if (kFormat == Format::F32) return load<Floats>(block + (input * kPanel + output) * 4);
    if (kFormat == Format::F16) return load_halves(block + (input * kPanel + output) * 2);
    const Words pairs = load<Words>(block + (input / 2 * kPanel + output) * 4);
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

  static FOREDRAFT_INLINE Words weights(const uint8_t* block, int pair, int output) {
    return load<Words>(block + (pair * kPanel + output) * 4);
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
  static constexpr int kBlockSteps = kBlock * element_bytes(Step::kInputFormat) / 4;
  static constexpr int kPerBlock = kBlockSteps / kSteps;
  struct Inputs {
    uint32_t steps[kBlockSteps];
  };

  typename Step::Weights weights[kSteps][kTileVectors];
  int first_step;

  FOREDRAFT_INLINE FloatSlice(const uint8_t* block, int slice, int first_output)
      : first_step(slice * kSteps) {
    FOREDRAFT_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      FOREDRAFT_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        weights[step][v] = Step::weights(block, first_step + step, first_output + v * kLanes);
      }
    }
  }

  template <int Rows>
  FOREDRAFT_INLINE void apply(const Inputs* inputs, float* sums) const {
    Floats tile[Rows][kTileVectors];
    FOREDRAFT_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      FOREDRAFT_UNROLL
      for (int row = 0; row < Rows; ++row) {
        FOREDRAFT_UNROLL
        for (int v = 0; v < kTileVectors; ++v) {
          float* sum = sums + row * kPanel + v * kLanes;
          if (step == 0) tile[row][v] = load<Floats>(sum);
          tile[row][v] =
              Step::apply(tile[row][v], weights[step][v], inputs[row].steps + first_step + step);
          if (step == kSteps - 1) store(sum, tile[row][v]);
        }
      }
    }
  }
};

template <Format kFormat, class Slice>
void multiply_as(const Product& product) {
  constexpr int kTileOutputs = kTileVectors * kLanes;
  constexpr int kGroups = kPanel / kTileOutputs;
  constexpr int kBlockLines = block_bytes(kFormat) / kCacheLine;
  constexpr int kSliceLines = ceil_div(kBlockLines, Slice::kPerBlock * kGroups);

  const int rows = product.rows;
  alignas(kCacheLine) float sums[kRowChunk * kPanel];
  for (int i = 0; i < rows * kPanel; i += kLanes) store(sums + i, Floats{});

  const uint8_t* block = product.panel;
  const auto* inputs = reinterpret_cast<const typename Slice::Inputs*>(product.inputs);
  for (int left = product.blocks; left > 0; --left, block += block_bytes(kFormat), inputs += rows) {
    const uint8_t* ahead = block + prefetch_bytes(rows);
    for (int index = 0; index < Slice::kPerBlock; ++index) {
      for (int output = 0; output < kPanel; output += kTileOutputs) {
        FOREDRAFT_UNROLL
        for (int line = 0; line < kSliceLines; ++line, ahead += kCacheLine) {
          prefetch(ahead);
        }
        const Slice slice(block, index, output);
        for_each_tile<kTileRows>(rows, [&](int row, auto count) __attribute__((always_inline)) {
          slice.template apply<count.value>(inputs + row, sums + row * kPanel + output);
        });
      }
    }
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
  switch (product.format) {
    case Format::F32:
      return multiply_as<Format::F32, FloatSlice<WideningStep<Format::F32>>>(product);
    case Format::F16:
      return multiply_as<Format::F16, FloatSlice<WideningStep<Format::F16>>>(product);
    case Format::BF16:
      return multiply_as<Format::BF16, FloatSlice<Bf16Step>>(product);
    case Format::Int8:
      return multiply_as<Format::Int8, QuantizedSlice<Format::Int8, Int8Dot>>(product);
    case Format::Int4:
      return multiply_as<Format::Int4, QuantizedSlice<Format::Int4, Int4Dot>>(product);
  }
}

constexpr Format input_format(Format weights) {
  if (weights == Format::Int8 || weights == Format::Int4) return Format::Int8;
  return weights == Format::BF16 ? Bf16Step::kInputFormat : Format::F32;
}

size_t input_block_bytes(Format weights) {
  const Format format = input_format(weights);
  return format == Format::Int8 ? sizeof(QuantizedInputs) : kBlock * element_bytes(format);
}

// Each block gets its own scale, so that an outlier channel coarsens only its neighbours.
void prepare_inputs(Format weights, const float* x, int count, uint8_t* out, size_t stride) {
  const Format format = input_format(weights);
  const int bias = weights == Format::Int4 ? 8 : 128;
  for (int first = 0; first < count; first += kBlock, out += stride) {
    const Block block(Format::F32, x + first, count - first);
    if (format == Format::Int8) {
      auto& inputs = *reinterpret_cast<QuantizedInputs*>(out);
      const Block::Rounded rounded = block.to_int8(inputs.levels);
      inputs.scale = rounded.scale;
      inputs.correction = -bias * int32_t(rounded.level_sum);
    } else {
      block.write(format, out);
    }
  }
}

}  // namespace
}  // namespace foredraft
