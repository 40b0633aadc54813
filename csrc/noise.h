// The counter-based generator behind shared-noise sampling: SplitMix64, indexed and not iterated.
#pragma once

#include <cstdint>

namespace foredraft {

static constexpr uint64_t random_bits(uint64_t key, uint64_t counter) {
  uint64_t bits = key + (counter + 1) * 0x9E3779B97F4A7C15ull;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
  return bits ^ (bits >> 31);
}

// The key from which every token's noise at one position is drawn.
static constexpr uint64_t noise_key(uint64_t seed, uint64_t position) {
  return random_bits(random_bits(seed, 0), position);
}

// Small `bits` give large noise. With 52 bits, adding the half is exact, so the uniform number is
// strictly inside (0, 1) and the noise is finite.
static inline double gumbel(uint64_t bits) {
  const double uniform = (double(bits >> 12) + 0.5) * 0x1p-52;
  return -__builtin_log(-__builtin_log1p(-uniform));
}

}  // namespace foredraft
