#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "memory.h"
#include "noise.h"

namespace foredraft {

namespace {

constexpr float kMasked = -std::numeric_limits<float>::infinity();

struct ScoredToken {
  int token;
  double score;
};

bool ranks_higher(const ScoredToken& a, const ScoredToken& b) {
  return a.score > b.score || (a.score == b.score && a.token < b.token);
}

// Returns the k tokens with the highest score(token), best first. bounds[token] must be an upper
// bound on that score. A token is scored only if its bound beats the k-th best score so far.
template <class Score>
std::vector<ScoredToken> select_top(const Kernels& kernels, const float* bounds, int vocab_size,
                                    int k, Score score) {
  std::vector<ScoredToken> heap;
  float threshold = kMasked;
  for (int token = 0; k > 0; ++token) {
    token = kernels.find_above(bounds, token, vocab_size, threshold);
    if (token == vocab_size) break;
    heap.push_back({token, score(token)});
    std::push_heap(heap.begin(), heap.end(), ranks_higher);
    if (int(heap.size()) > k) {
      std::pop_heap(heap.begin(), heap.end(), ranks_higher);
      heap.pop_back();
    }
    if (int(heap.size()) == k) threshold = float(heap.front().score);
  }
  std::sort_heap(heap.begin(), heap.end(), ranks_higher);
  return heap;
}

std::vector<ScoredToken> select_by_logit(const Kernels& kernels, const float* logits,
                                         int vocab_size, int k) {
  return select_top(kernels, logits, vocab_size, k, [&](int token) { return logits[token]; });
}

TopK to_top_k(const std::vector<ScoredToken>& scored, size_t eligible, double shift = 0) {
  TopK result;
  for (const ScoredToken& each : scored) {
    result.tokens.push_back(each.token);
    result.scores.push_back(each.score - shift);
  }
  result.eligible = int(eligible);
  return result;
}

float* scratch_row(int vocab_size) {
  thread_local Scratch<float> scratch;
  return scratch.reserve(vocab_size);
}

bool in_one_binade(float a, float b) {
  return std::isnormal(a) && std::isnormal(b) && (a < 0) == (b < 0) &&
         std::ilogb(a) == std::ilogb(b);
}

// Returns the very float that `count` subtractions of `amount` give, in O(log count) steps. Release
// 0.1.0 subtracts once for each occurrence, and a product would change its texts by rounding.
//
// The floats of a binade, which lie between two powers of two, are evenly spaced. So every
// subtraction within one moves by the same step, except that the first may break a tie the other
// way. After two of them, all but the last of those that stay in the binade can be taken at once.
float subtract_repeatedly(float value, float amount, int count) {
  constexpr int kFewSteps = 32;
  while (count > kFewSteps) {
    const float start = value, first = start - amount;
    value = first - amount;
    count -= 2;
    if (value == first || std::isnan(value)) return value;
    if (!in_one_binade(start, first) || !in_one_binade(first, value)) continue;
    const double step = double(value) - first, size = std::abs(value);
    const double lower = std::ldexp(1.0, std::ilogb(value));
    const double room = (step < 0) == (value < 0) ? 2 * lower - size : size - lower;
    const int steps = int(std::clamp(room / std::abs(step) - 1, 0.0, double(count)));
    value = float(value + steps * step);
    count -= steps;
  }
  for (; count > 0; --count) value -= amount;
  return value;
}

// Applies a request's penalties, bias and masks to one row of logits, and samples from the result.
class RowSampler {
 public:
  RowSampler(const Kernels& kernels, const float* logits, int vocab_size,
             const SampleRequest& request)
      : kernels_(kernels),
        sampling_(*request.sampling),
        vocab_size_(std::clamp(sampling_.vocabulary, 0, vocab_size)),
        logits_(process_logits(logits, request)),
        max_logit_(kernels.reduce_max(logits_, vocab_size_)),
        // Both the temperature and its inverse must fit in a float.
        temperature_(std::clamp(sampling_.temperature, 1e-30, 1e30)),
        key_(noise_key(sampling_.seed, request.position)) {}

  TopK top_k(int k, bool noisy) const {
    if (!std::isfinite(max_logit_)) return {};
    if (sampling_.temperature > 0 && truncates()) return truncated_top_k(k, noisy);
    const auto best = sampling_.temperature > 0 && noisy ? top_by_noisy_score(k) : top_by_logit(k);
    return to_top_k(best, best.size());
  }

  std::vector<float> probabilities() const {
    std::vector<float> weights(vocab_size_);
    if (!std::isfinite(max_logit_)) return weights;
    double total = 0;
    if (truncates()) {
      const auto [sorted, eligible] = truncate(0);
      for (size_t i = 0; i < eligible; ++i) total += weights[sorted[i].token] = weight(sorted[i]);
    } else {
      total = exp_and_sum(weights.data());
    }
    for (float& weight : weights) weight /= float(total);
    return weights;
  }

 private:
  const float* process_logits(const float* logits, const SampleRequest& request) const {
    const bool withholds = request.position < sampling_.withheld_until;
    const bool masks = withholds || request.allowed;
    if (!request.history && sampling_.bias.empty() && !masks) return logits;
    thread_local Scratch<float> scratch;
    float* row = scratch.reserve(vocab_size_);
    std::copy_n(logits, vocab_size_, row);
    if (request.history) apply_penalties(row, *request.history);
    for (const auto& [token, bias] : sampling_.bias) {
      if (is_adjustable(row, token)) row[token] = std::min(row[token] + bias, kMaxLogit);
    }
    if (request.allowed) {
      const int covered = int(std::min(size_t(vocab_size_), 8 * request.allowed->bytes));
      kernels_.apply_mask(request.allowed->bits, covered, row);
      std::fill(row + covered, row + vocab_size_, kMasked);
    }
    if (withholds) mask_withheld(row);
    return row;
  }

  // Masks the stop tokens until min_tokens is reached, unless a grammar allows no other token.
  void mask_withheld(float* row) const {
    std::vector<std::pair<int, float>> masked;
    for (const int token : sampling_.withheld) {
      if (in_vocabulary(token)) masked.emplace_back(token, std::exchange(row[token], kMasked));
    }
    if (kernels_.reduce_max(row, vocab_size_) != kMasked) return;
    for (const auto& [token, logit] : masked) row[token] = logit;
  }

  // Merges the path with the committed tokens, so that each distinct token is penalised once.
  void apply_penalties(float* row, const History& history) const {
    std::vector<int> path = history.path;
    std::sort(path.begin(), path.end());
    size_t at = 0;
    for (auto drafted = path.begin(); drafted != path.end();) {
      const int token = *drafted;
      for (; at < history.size && history.tokens[at] < token; ++at) {
        penalise(row, history.tokens[at], history.counts[at]);
      }
      int count = at < history.size && history.tokens[at] == token ? history.counts[at++] : 0;
      for (; drafted != path.end() && *drafted == token; ++drafted) ++count;
      penalise(row, token, count);
    }
    for (; at < history.size; ++at) penalise(row, history.tokens[at], history.counts[at]);
  }

  // The repetition penalty looks at the prompt and the output. The presence and frequency penalties
  // look at the output only, in which the token occurs `count` times.
  void penalise(float* row, int token, int count) const {
    if (!is_adjustable(row, token)) return;
    const float penalty = sampling_.repetition_penalty;
    float logit = row[token];
    logit = std::clamp(logit > 0 ? logit / penalty : logit * penalty, -kMaxLogit, kMaxLogit);
    if (count > 0) {
      logit -= sampling_.presence_penalty;
      logit = subtract_repeatedly(logit, sampling_.frequency_penalty, count);
    }
    row[token] = logit;
  }

  // A logit that is not finite is left alone, because clamping it would hide an overflow.
  bool is_adjustable(const float* row, int token) const {
    return in_vocabulary(token) && std::isfinite(row[token]);
  }

  bool in_vocabulary(int token) const { return 0 <= token && token < vocab_size_; }
  bool has_top_k() const { return 0 < sampling_.top_k && sampling_.top_k < vocab_size_; }
  bool truncates() const { return has_top_k() || sampling_.top_p < 1 || sampling_.min_p > 0; }

  float weight(const ScoredToken& each) const {
    return float(std::exp((each.score - max_logit_) / temperature_));
  }

  float exp_and_sum(float* weights) const {
    return kernels_.exp_and_sum(logits_, vocab_size_, max_logit_, float(1 / temperature_), weights);
  }

  double noisy_score(int token) const {
    return double(logits_[token] - max_logit_) + temperature_ * gumbel(random_bits(key_, token));
  }

  std::vector<ScoredToken> top_by_logit(int k) const {
    return select_by_logit(kernels_, logits_, vocab_size_, k);
  }

  std::vector<ScoredToken> top_by_noisy_score(int k) const {
    float* bounds = scratch_row(vocab_size_);
    kernels_.noisy_score_bounds(logits_, vocab_size_, max_logit_, float(temperature_), key_,
                                bounds);
    return select_top(kernels_, bounds, vocab_size_, k,
                      [&](int token) { return noisy_score(token); });
  }

  // Applies top-k, top-p and min-p. Returns tokens in order of falling logit, and how many of them
  // are eligible, which means that they passed. The list has at least `min_count` tokens if that
  // many are unmasked.
  std::pair<std::vector<ScoredToken>, size_t> truncate(int min_count) const {
    if (has_top_k()) {
      const auto sorted = top_by_logit(std::max(sampling_.top_k, min_count));
      const size_t limit = std::min(sorted.size(), size_t(sampling_.top_k));
      double total = 0;
      for (size_t i = 0; i < limit; ++i) total += weight(sorted[i]);
      return {sorted, count_eligible(sorted, limit, total)};
    }
    // Usually few tokens are eligible, so this sorts a few, and more only if all of those pass.
    const double total = exp_and_sum(scratch_row(vocab_size_));
    for (int k = std::max(64, min_count);; k *= 8) {
      const auto sorted = top_by_logit(k);
      const size_t eligible = count_eligible(sorted, sorted.size(), total);
      if (eligible < size_t(k)) return {sorted, eligible};
    }
  }

  size_t count_eligible(const std::vector<ScoredToken>& sorted, size_t limit, double total) const {
    double mass = weight(sorted[0]);
    size_t eligible = 1;
    for (; eligible < limit; mass += weight(sorted[eligible++])) {
      if (sampling_.top_p < 1 && mass >= sampling_.top_p * total) break;
      if (weight(sorted[eligible]) < sampling_.min_p) break;
    }
    return eligible;
  }

  // The eligible tokens come first. The others still follow, as candidates for a draft, because the
  // target has other logits and may find them eligible.
  TopK truncated_top_k(int k, bool noisy) const {
    auto [sorted, eligible] = truncate(k);
    if (noisy) {
      for (size_t i = 0; i < eligible; ++i) sorted[i].score = noisy_score(sorted[i].token);
      std::sort(sorted.begin(), sorted.begin() + eligible, ranks_higher);
      for (size_t i = eligible; i < sorted.size(); ++i) {
        sorted[i].score = std::min(sorted[i].score - max_logit_, sorted[i - 1].score);
      }
    }
    sorted.resize(std::min(sorted.size(), size_t(k)));
    return to_top_k(sorted, std::min(eligible, sorted.size()));
  }

  static constexpr float kMaxLogit = 1e30f;

  const Kernels& kernels_;
  const Sampling& sampling_;
  const int vocab_size_;
  const float* const logits_;
  const float max_logit_;
  const double temperature_;
  const uint64_t key_;
};

}  // namespace

TopK top_k(const Kernels& kernels, const float* logits, int vocab_size,
           const SampleRequest& request, int k, bool noisy) {
  return RowSampler(kernels, logits, vocab_size, request).top_k(k, noisy);
}

std::vector<float> probabilities(const Kernels& kernels, const float* logits, int vocab_size,
                                 const SampleRequest& request) {
  return RowSampler(kernels, logits, vocab_size, request).probabilities();
}

std::pair<double, TopK> log_probabilities(const Kernels& kernels, const float* logits,
                                          int vocab_size, int token, int k) {
  const float max_logit = kernels.reduce_max(logits, vocab_size);
  const double normaliser =
      max_logit + std::log(double(kernels.exp_and_sum(logits, vocab_size, max_logit, 1,
                                                      scratch_row(vocab_size))));
  const auto best = select_by_logit(kernels, logits, vocab_size, k);
  return {logits[token] - normaliser, to_top_k(best, best.size(), normaliser)};
}

}  // namespace foredraft
