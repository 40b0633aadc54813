// The noise for Gumbel-max sampling. It depends only on the seed, the position and the token, so
// the draft model and the target can compute the same noise independently.
#pragma once

#include <cstdint>

namespace foredraft {

constexpr uint64_t kNoiseStep = 0x9E3779B97F4A7C15ull;
constexpr uint64_t kFirstMixer = 0xBF58476D1CE4E5B9ull, kSecondMixer = 0x94D049BB133111EBull;

static constexpr uint64_t noise_state(uint64_t key, uint64_t counter) {
  return key + (counter + 1) * kNoiseStep;
}

// All of SplitMix64's mixing but the last step, which leaves the top 31 bits as they are. `Words`
// is a number or a vector of them.
template <class Words>
static constexpr Words mix_top_bits(Words bits, uint64_t first, uint64_t second) {
  bits = (bits ^ (bits >> 30)) * first;
  return (bits ^ (bits >> 27)) * second;
}

// Output number `counter` of SplitMix64 seeded with `key`, without computing the earlier outputs.
static constexpr uint64_t random_bits(uint64_t key, uint64_t counter) {
  const uint64_t bits = mix_top_bits(noise_state(key, counter), kFirstMixer, kSecondMixer);
  return bits ^ (bits >> 31);
}

// The key from which every token's noise at one position is drawn.
static constexpr uint64_t noise_key(uint64_t seed, uint64_t position) {
  return random_bits(random_bits(seed, 0), position);
}

// Turns random bits into Gumbel noise, where smaller bits give larger noise. Only 52 bits are used,
// so that adding 0.5 is exact. The uniform number is then never 0 or 1, and the noise is finite.
static inline double gumbel(uint64_t bits) {
  const double uniform = (double(bits >> 12) + 0.5) * 0x1p-52;
  return -__builtin_log(-__builtin_log1p(-uniform));
}

}  // namespace foredraft
