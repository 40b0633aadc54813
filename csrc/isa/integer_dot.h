// The two ways to sum products of bytes. An instruction set picks one of them as its `Dot`.
//
// A Dot is a template over the quants' Range, and provides:
//   Sums           A vector of sums, with 32 bits for each output.
//   kAccumulators  The number of Sums over which a block's steps are spread.
//   load_weights   Converts a vector of unsigned quants to a WeightVector.
//   step           For each output, adds four quants times four signed inputs to a sum.
//   widen          Converts Sums to one 32-bit number for each output, times any multipliers.
//   load_multipliers  Reads a byte for each output, in the form that `widen` takes.
//   min_amax       A floor on the magnitude that is quantized to 127 in a block of inputs. Raising
//                  it shrinks the inputs' quants, so that narrow sums cannot overflow.
#pragma once

namespace foredraft {
namespace {

template <Format kFormat>
struct RangeOf {
  static constexpr int kZeroPoint = traits(kFormat).zero_point;
  // The largest byte that is multiplied, and the largest magnitude once the zero point is removed.
  static constexpr int kMaxQuant =
      has_levels(kFormat) ? 2 * kZeroPoint : (1 << traits(kFormat).bits) - 1;
  static constexpr int kMaxLevel = kZeroPoint ? kZeroPoint : kMaxQuant;
  static constexpr int kParts = parts_per_block(kFormat);
};

// Which of a Dot's accumulators takes a step. Parts with different scales cannot share one.
template <class Range>
constexpr int accumulator_of(int step, int accumulators) {
  return Range::kParts > 1 ? step * Range::kParts / kBlockSteps : step % accumulators;
}

// For processors that add four products of bytes straight into 32 bits. They supply `step`.
template <class Range>
struct Int32Dot {
  using Sums = Ints;
  using WeightVector = Ints;
  static constexpr int kAccumulators = Range::kParts;

  static FOREDRAFT_INLINE Ints load_weights(Ints quants) { return quants; }
  static FOREDRAFT_INLINE Ints widen(Ints sums) { return sums; }
  static FOREDRAFT_INLINE Ints widen(Ints sums, Ints multipliers) { return sums * multipliers; }
  template <bool IsSigned>
  static FOREDRAFT_INLINE Ints load_multipliers(const int8_t* from) {
    return load_bytes(from);
  }
  static FOREDRAFT_INLINE float min_amax(const Floats*) { return 0; }
};

#ifdef __x86_64__
// For x86 without VNNI. `Pairs` multiplies bytes, and adds each pair of products into 16 bits.
// Widening those sums costs as much again, so they are accumulated in 16 bits and widened once for
// each block.
//
// With wide quants, 16 bits suffice only if the inputs are quantized a little more coarsely, which
// usually costs them less than one bit, and at most about two. min_amax raises a block's scale
// until its quants x meet two limits:
//
// - |x0 + x1| <= 128 for each pair, if the weights' quants go up to 255. A pair's sum saturates.
// - kMaxLevel * sum(|x|) < 2^15 over the inputs that share a 16-bit sum. That sum may wrap on the
//   way, but with the zero point's correction it ends in range.
template <class Range, class Pairs>
struct Int16Dot {
  using Sums = Shorts;
  using WeightVector = Ints;
  static constexpr int kAccumulators = Range::kMaxLevel < 32 ? Range::kParts : 2;

  static FOREDRAFT_INLINE Ints load_weights(Ints quants) { return quants; }

  static FOREDRAFT_INLINE Shorts step(Shorts sums, Ints weights, Ints inputs) {
    sums = Shorts(UnsignedShorts(sums) + UnsignedShorts(Pairs::multiply(weights, inputs)));
    asm("" : "+v"(sums));  // Stops the compiler from deferring the additions and spilling.
    return sums;
  }

  static FOREDRAFT_INLINE Ints widen(Shorts sums) { return Pairs::widen(sums, splat(0x10001)); }
  static FOREDRAFT_INLINE Ints widen(Shorts sums, Ints multipliers) {
    return Pairs::widen(sums, multipliers);
  }

  // Both of an output's 16-bit sums get its byte. An index of 0x80 looks up a zero.
  template <bool IsSigned>
  static FOREDRAFT_INLINE Ints load_multipliers(const int8_t* from) {
    Uints indices;
    for (int lane = 0; lane < kLanes; ++lane) {
      indices[lane] = IsSigned ? lane * 0x01000100 | 0x00800080 : lane * 0x00010001 | 0x80008000;
    }
    const Ints pairs = look_up(Pairs::load_table(from), Ints(indices));
    return IsSigned ? Ints(Shorts(pairs) >> 8) : pairs;
  }

  static FOREDRAFT_INLINE float min_amax(const Floats* vectors) {
    constexpr int kTerms = kBlockSize / 2 / kAccumulators, kLimit = 32767 / Range::kMaxLevel;
    if constexpr (127 * kTerms <= kLimit) return 0;
    Step pairs{}, abs_sums[kAccumulators] = {};
    FOREDRAFT_UNROLL
    for (int step = 0; step < kBlockSteps; ++step) {
      const Step x = load<Step>(reinterpret_cast<const float*>(vectors) + 4 * step);
      if (2 * 127 * Range::kMaxQuant > 32767) pairs = max_of(magnitudes(add_pairs(x)), pairs);
      abs_sums[accumulator_of<Range>(step, kAccumulators)] += magnitudes(x);
    }
    // Rounding can add a half to each quant.
    constexpr float kFactor = 127.f / (kLimit - kTerms / 2);
    for (const Step sums : abs_sums) pairs = max_of(add_pairs(sums) * kFactor, pairs);
    return max_of(pairs[0], pairs[2]);
  }

 private:
  typedef float Step __attribute__((vector_size(16)));
  typedef uint32_t StepBits __attribute__((vector_size(16)));
  typedef uint16_t UnsignedShorts __attribute__((vector_size(sizeof(Shorts))));

  static FOREDRAFT_INLINE Step magnitudes(Step x) { return Step(StepBits(x) & 0x7FFFFFFF); }
  static FOREDRAFT_INLINE Step add_pairs(Step x) { return x + Step{x[1], x[0], x[3], x[2]}; }
};
#endif

}  // namespace
}  // namespace foredraft
