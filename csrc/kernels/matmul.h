// Multiplies one panel of weights by up to kRowChunk rows of inputs.
//
// Each block of weights is applied to every row before the next is read. So the weights stream from
// memory at an even pace while the arithmetic runs. Each output also sums over its inputs in the
// same order, however many rows there are.
//
// A format's Matmul provides:
//   InputBlock  One row's block of inputs, converted to the form that it reads.
//   accumulate  Adds the products to sums that are laid out as [row][kPanelWidth].
#pragma once

#include "float_matmul.h"
#include "quantized_matmul.h"

namespace foredraft {
namespace {

template <Format kFormat>
struct Matmul : QuantizedMatmul<kFormat> {};

template <>
struct Matmul<Format::F32> : FloatMatmul<Format::F32, LineStep<Format::F32>> {};

template <>
struct Matmul<Format::F16> : FloatMatmul<Format::F16, LineStep<Format::F16>> {};

template <>
struct Matmul<Format::BF16> : FloatMatmul<Format::BF16, Bf16Step> {};

void matmul(const MatmulArgs& args) {
  alignas(kCacheLine) float sums[kRowChunk * kPanelWidth];
  for (int i = 0; i < args.rows * kPanelWidth; i += kLanes) store(sums + i, Floats{});
  // The output and the residual are often in another core's cache, and so are slow to load.
  for (int row = 0; row < args.rows; ++row) {
    for (int output = 0; output < kPanelWidth; output += kCacheLine / sizeof(float)) {
      __builtin_prefetch(args.out + row * args.out_stride + output, 1);
      if (args.residual) __builtin_prefetch(args.residual + row * args.out_stride + output);
    }
  }
  with_format(args.format, [&](auto format) { Matmul<format.value>::accumulate(args, sums); });

  const float unit = traits(args.format).unit;
  for (int row = 0; row < args.rows; ++row) {
    for (int output = 0; output < kPanelWidth; output += kLanes) {
      const size_t at = row * args.out_stride + output;
      Floats result = load<Floats>(sums + row * kPanelWidth + output) * unit;
      if (args.residual) result += load<Floats>(args.residual + at);
      store(args.out + at, result);
    }
  }
}

size_t input_block_bytes(Format weights) {
  return with_format(weights,
                     [](auto format) { return sizeof(typename Matmul<format.value>::InputBlock); });
}

void prepare_inputs(Format weights, const float* x, int count, uint8_t* out, size_t stride) {
  with_format(weights, [&](auto format) {
    using InputBlock = typename Matmul<format.value>::InputBlock;
    for (int first = 0; first < count; first += kBlockSize, out += stride) {
      reinterpret_cast<InputBlock*>(out)->set(
          FloatBlock::read<Format::F32>(x + first, count - first));
    }
  });
}

}  // namespace
}  // namespace foredraft
