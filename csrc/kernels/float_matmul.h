// The matmul for float weights. matmul.h says what it provides.
#pragma once

#include "float_block.h"
#include "prefetch.h"

namespace foredraft {
namespace {

// The steps of a float matmul. Each step multiplies kLanes outputs' weights by 32 bits of a row's
// inputs. In most steps those bits are one float, and the weights are widened to floats.
struct WideningStep {
  static constexpr Format kInputFormat = Format::F32;
  using WeightVector = Floats;

  static FOREDRAFT_INLINE Floats apply(Floats sums, Floats weights, const uint32_t* input) {
    return multiply_add(weights, splat(load<float>(input)), sums);
  }
};

// For the formats that have one input in each line.
template <Format kFormat>
struct LineStep : WideningStep {
  static_assert(interleave(kFormat) * 8 == traits(kFormat).bits);

  static FOREDRAFT_INLINE Floats load_weights(const BlockPtr& block, int input, int output) {
    return FloatLanes<kFormat>::read(weights_at(kFormat, block, input, output));
  }
};

#ifdef FOREDRAFT_HAS_BF16_DOT
// The bf16 dot product takes two inputs in each step, so the inputs are rounded to bf16 too.
struct Bf16Step {
  static constexpr Format kInputFormat = Format::BF16;
  using WeightVector = Uints;

  static FOREDRAFT_INLINE Uints load_weights(const BlockPtr& block, int pair, int output) {
    return load<Uints>(weights_at(Format::BF16, block, pair, output));
  }
  static FOREDRAFT_INLINE Floats apply(Floats sums, Uints weights, const uint32_t* pair) {
    return bf16_dot(sums, weights, splat(load<int32_t>(pair)));
  }
};
#else
// Each lane holds the weights of two inputs. A mask or a shift widens either of them to a float.
struct Bf16Step : WideningStep {
  static FOREDRAFT_INLINE Floats load_weights(const BlockPtr& block, int input, int output) {
    const Uints pairs = load<Uints>(weights_at(Format::BF16, block, input / 2, output));
    return Floats(input % 2 ? pairs & 0xFFFF0000 : pairs << 16);
  }
};
#endif

// Holds one register tile of weights.
template <class Step>
struct FloatMicrokernel {
  static constexpr RegisterTile kTile = kFloatTile;
  static constexpr int kSteps = weight_bytes(Step::kInputFormat) / sizeof(uint32_t);
  static constexpr int kTilesPerBlock = kSteps / kTile.steps;

  struct InputBlock {
    uint32_t steps[kSteps];

    FOREDRAFT_INLINE void set(const FloatBlock& block) { block.write<Step::kInputFormat>(steps); }
  };

  typename Step::WeightVector weights[kTile.steps][kTile.vectors];
  int first_step;

  FOREDRAFT_INLINE FloatMicrokernel(const BlockPtr& block, int tile_index, int first_output)
      : first_step(tile_index * kTile.steps) {
    FOREDRAFT_UNROLL
    for (int step = 0; step < kTile.steps; ++step) {
      FOREDRAFT_UNROLL
      for (int v = 0; v < kTile.vectors; ++v) {
        weights[step][v] = Step::load_weights(block, first_step + step, first_output + v * kLanes);
      }
    }
  }

  template <int NumRows>
  FOREDRAFT_INLINE void apply(const InputBlock* inputs, float* sums) const {
    Floats tile[NumRows][kTile.vectors];
    FOREDRAFT_UNROLL
    for (int step = 0; step < kTile.steps; ++step) {
      FOREDRAFT_UNROLL
      for (int row = 0; row < NumRows; ++row) {
        FOREDRAFT_UNROLL
        for (int v = 0; v < kTile.vectors; ++v) {
          float* sum = sums + row * kPanelWidth + v * kLanes;
          if (step == 0) tile[row][v] = load<Floats>(sum);
          tile[row][v] =
              Step::apply(tile[row][v], weights[step][v], inputs[row].steps + first_step + step);
          if (step == kTile.steps - 1) store(sum, tile[row][v]);
        }
      }
    }
  }
};

template <Format kFormat, class Step>
struct FloatMatmul {
  using Microkernel = FloatMicrokernel<Step>;
  using InputBlock = typename Microkernel::InputBlock;

  static void accumulate(const MatmulArgs& args, float* sums) {
    constexpr int kTiles = Microkernel::kTilesPerBlock, kTileOutputs = kFloatTile.vectors * kLanes;
    constexpr int kGroups = kPanelWidth / kTileOutputs;
    const BlockPtr panel = args.panel;
    const int rows = args.rows, blocks = args.blocks, distance = prefetch_distance(kFormat, rows);
    const auto* inputs = reinterpret_cast<const InputBlock*>(args.inputs);
    for (int index = 0; index < blocks; ++index, inputs += rows) {
      const BlockPtr block = block_at(kFormat, panel, index);
      FOREDRAFT_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        for (int group = 0; group < kGroups; ++group) {
          prefetch_part<kFormat, kTiles * kGroups>(block, distance, tile * kGroups + group);
          const int output = group * kTileOutputs;
          const Microkernel microkernel(block, tile, output);
          for_each_tile<kFloatTile.rows>(rows, [&](int row, auto count) FOREDRAFT_INLINE_LAMBDA {
            microkernel.template apply<count.value>(inputs + row,
                                                    sums + row * kPanelWidth + output);
          });
        }
      }
    }
  }
};

}  // namespace
}  // namespace foredraft
