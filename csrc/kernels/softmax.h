// Loops over a row of scores, which attention's softmax and the sampler share.
#pragma once

#include "../noise.h"

namespace foredraft {
namespace {

constexpr float kLn2 = 0.69314718f;

// Computes exp(x) to within two units in the last place, but gives 0 below -87 and exp(88)
// above 88. It writes x = power * ln 2 + rest, so that exp(x) = 2^power * exp(rest), and sums a
// series for exp(rest).
FOREDRAFT_INLINE Floats exp_lanes(Floats x) {
  const Floats clamped = min_of(splat(88.0f), max_of(splat(-87.0f), x));
  const Ints power = round_to_ints(clamped * (1 / kLn2));
  // ln 2 is split in two. The first part has so few bits that its product with `power` is exact.
  Floats rest = multiply_add(to_floats(power), splat(-0.693359375f), clamped);
  rest = multiply_add(to_floats(power), splat(2.12194440e-4f), rest);
  constexpr float kTaylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
  Floats series = splat(1 / 5040.f);
  FOREDRAFT_UNROLL
  for (const float term : kTaylor) series = multiply_add(series, rest, splat(term));
  const Floats result = series * Floats((Uints(power) + 127) << 23);
  return x < -87.0f ? Floats{} : result;
}

float reduce_max(const float* x, int count) {
  const auto top_of = [](Floats lanes, Floats top) {
    return max_of(min_of(lanes, splat(kInfinity)), top);
  };
  // Two maxima are kept, so that neither waits for the other.
  Floats top = splat(-kInfinity), other = top;
  int i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    top = top_of(load<Floats>(x + i), top);
    other = top_of(load<Floats>(x + i + kLanes), other);
  }
  for (; i < count; i += kLanes) top = top_of(load_partial(x + i, count - i, -kInfinity), top);
  return max_lane(max_of(top, other));
}

float exp_and_sum(const float* x, int count, float shift, float factor, float* out) {
  Floats sums{};
  const auto weights_of = [&](Floats lanes) FOREDRAFT_INLINE_LAMBDA {
    const Floats weights = exp_lanes((lanes - shift) * factor);
    sums += weights;
    return weights;
  };
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(out + i, weights_of(load<Floats>(x + i)));
  if (i < count) {
    store_partial(out + i, count - i, weights_of(load_partial(x + i, count - i, -kInfinity)));
  }
  return sum_lanes(sums);
}

void apply_mask(const uint8_t* bits, int count, float* x) {
  Ints lane_bits;
  for (int lane = 0; lane < kLanes; ++lane) lane_bits[lane] = 1 << lane;
  int i = 0;
  for (; i + 32 <= count; i += 32) {
    const Ints word = splat(load<int32_t>(bits + i / 8));
    FOREDRAFT_UNROLL
    for (int bit = 0; bit < 32; bit += kLanes) {
      const Floats lanes = load<Floats>(x + i + bit);
      store(x + i + bit, (word >> bit & lane_bits) == 0 ? splat(-kInfinity) : lanes);
    }
  }
  for (; i < count; ++i) x[i] = bits[i / 8] >> i % 8 & 1 ? x[i] : -kInfinity;
}

int find_above(const float* x, int start, int count, float threshold) {
  const Floats limit = splat(threshold);
  while (start + kLanes <= count && !any_above(load<Floats>(x + start), limit)) start += kLanes;
  while (start < count && !(x[start] > threshold)) ++start;
  return start;
}

// The Gumbel noise of a uniform number u is -ln(-ln(1 - u)), which is at most -ln(u). If u's bits
// start with z zeros, that in turn is at most (z + 1) * ln 2, which needs no logarithm. The sampler
// then computes the exact noise only for the few tokens whose bound is high enough to matter.
void noisy_score_bounds(const float* __restrict x, int count, float shift, float temperature,
                        uint64_t key, float* __restrict out) {
  typedef uint64_t Words __attribute__((vector_size(sizeof(Floats))));
  constexpr float kRoundingMargin = 0.01f;
  // A vector has half as many 64-bit words as floats, so even and odd tokens have one each.
  Words even;
  for (int i = 0; i < kLanes / 2; ++i) even[i] = noise_state(key, 2 * i);
  // The compiler would turn a product with a known factor into many slower shifts and additions.
  uint64_t first = kFirstMixer, second = kSecondMixer;
  asm volatile("" : "+r"(first), "+r"(second));
  const auto bounds_of = [&](Floats logits) FOREDRAFT_INLINE_LAMBDA {
    const Words odd = mix_top_bits(even + kNoiseStep, first, second);
    const Words both = mix_top_bits(even, first, second) >> 32 | (odd & 0xFFFFFFFF00000000);
    even += kLanes * kNoiseStep;
    // The float's exponent gives z + 1, and unlike a count of zeros it vectorises everywhere.
    const Ints halvings = 24 + 127 - (Ints(to_floats(Ints(Uints(both) >> 8))) >> 23);
    return (logits - shift) + temperature * (to_floats(halvings) * kLn2 + kRoundingMargin);
  };
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(out + i, bounds_of(load<Floats>(x + i)));
  if (i < count) store_partial(out + i, count - i, bounds_of(load_partial(x + i, count - i, 0)));
}

}  // namespace
}  // namespace foredraft
