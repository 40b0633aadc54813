// Turns a row of logits into its top-k tokens, a distribution or logprobs.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "kernels.h"

namespace foredraft {

// Mirrors Sampling in foredraft/_core/records.py, which explains the fields.
struct Sampling {
  int vocabulary;
  uint64_t seed;
  double temperature;
  int top_k;
  double top_p;
  double min_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  std::vector<std::pair<int, float>> bias;
  std::vector<int> withheld;
  int withheld_until;
};

// A bit for each token id, lowest first, set if the token is allowed. Ids past the end are not.
struct Mask {
  const uint8_t* bits;
  size_t bytes;
};

// Mirrors History in foredraft/_core/history.py. It borrows `tokens` and `counts`.
struct History {
  const int* tokens;
  const int* counts;
  size_t size;
  std::vector<int> path;
};

struct SampleRequest {
  int row;
  const Sampling* sampling;
  int position;
  std::optional<History> history;
  std::optional<Mask> allowed;
};

struct TopK {
  std::vector<int> tokens;     // Best first. It is empty if the logits are not finite.
  std::vector<double> scores;  // In units of logits.
  int eligible = 0;            // How many of the tokens passed top-k, top-p and min-p.
};

// Returns the k tokens with the highest logit + temperature * Gumbel noise, so the first of them is
// a sample. If `noisy` is false, the noise is left out.
TopK top_k(const Kernels& kernels, const float* logits, int vocab_size,
           const SampleRequest& request, int k, bool noisy);

// Returns the distribution from which top_k samples. The temperature must be positive.
std::vector<float> probabilities(const Kernels& kernels, const float* logits, int vocab_size,
                                 const SampleRequest& request);

// Returns the logprob of `token`, and the k likeliest tokens with their logprobs.
std::pair<double, TopK> log_probabilities(const Kernels& kernels, const float* logits,
                                          int vocab_size, int token, int k);

}  // namespace foredraft
