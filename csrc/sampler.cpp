#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "memory.h"
#include "noise.h"

namespace foredraft {

namespace {

constexpr float kExcluded = -std::numeric_limits<float>::infinity();

struct Candidate {
  int token;
  double score;
};

bool better(const Candidate& a, const Candidate& b) {
  return a.score > b.score || (a.score == b.score && a.token < b.token);
}

// The best `count` tokens by score(token), which must not exceed ceilings[token].
template <class Score>
std::vector<Candidate> select(const Kernels& kernels, const float* ceilings, int width, int count,
                              Score score) {
  std::vector<Candidate> heap;
  float threshold = kExcluded;
  for (int token = 0; count > 0; ++token) {
    token = kernels.next_above(ceilings, token, width, threshold);
    if (token == width) break;
    heap.push_back({token, score(token)});
    std::push_heap(heap.begin(), heap.end(), better);
    if (int(heap.size()) > count) {
      std::pop_heap(heap.begin(), heap.end(), better);
      heap.pop_back();
    }
    if (int(heap.size()) == count) threshold = float(heap.front().score);
  }
  std::sort_heap(heap.begin(), heap.end(), better);
  return heap;
}

std::vector<Candidate> largest(const Kernels& kernels, const float* logits, int width, int count) {
  return select(kernels, logits, width, count, [&](int token) { return logits[token]; });
}

Ranking to_ranking(const std::vector<Candidate>& candidates, size_t eligible, double shift = 0) {
  Ranking ranking;
  for (const Candidate& candidate : candidates) {
    ranking.tokens.push_back(candidate.token);
    ranking.scores.push_back(candidate.score - shift);
  }
  ranking.eligible = int(eligible);
  return ranking;
}

float* working_row(int width) {
  thread_local Scratch<float> scratch;
  return scratch.reserve(width);
}

// One row after penalties, bias and masks.
class Distribution {
 public:
  Distribution(const Kernels& kernels, const float* logits, int width, const Query& query)
      : kernels_(kernels),
        sampling_(*query.sampling),
        width_(std::clamp(sampling_.vocabulary, 0, width)),
        logits_(adjusted(logits, query)),
        top_(kernels.maximum(logits_, width_)),
        // Keeps the temperature and its inverse within a float's range.
        temperature_(std::clamp(sampling_.temperature, 1e-30, 1e30)),
        key_(noise_key(sampling_.seed, query.position)) {}

  Ranking rank(int count, bool noisy) const {
    if (!std::isfinite(top_)) return {};
    if (sampling_.temperature > 0 && truncates()) return rank_truncated(count, noisy);
    const auto best = sampling_.temperature > 0 && noisy ? noisiest(count) : likeliest(count);
    return to_ranking(best, best.size());
  }

  std::vector<float> probabilities() const {
    std::vector<float> weights(width_);
    if (!std::isfinite(top_)) return weights;
    double total = 0;
    if (truncates()) {
      const auto [sorted, eligible] = truncate(0);
      for (size_t i = 0; i < eligible; ++i) total += weights[sorted[i].token] = weight(sorted[i]);
    } else {
      total = exponentiate(weights.data());
    }
    for (float& weight : weights) weight /= float(total);
    return weights;
  }

 private:
  const float* adjusted(const float* logits, const Query& query) const {
    const bool withholds = query.position < sampling_.withheld_until;
    const bool masks = withholds || query.allowed;
    if (query.history.empty() && sampling_.bias.empty() && !masks) return logits;
    thread_local Scratch<float> scratch;
    float* row = scratch.reserve(width_);
    std::copy_n(logits, width_, row);
    penalise(row, query.history);
    for (const auto& [token, bias] : sampling_.bias) {
      if (has(token)) row[token] = std::min(row[token] + bias, kLargest);
    }
    for (int token = 0; query.allowed && token < width_; ++token) {
      if (!query.allowed->has(token)) row[token] = kExcluded;
    }
    if (withholds) withhold(row);
    return row;
  }

  // Where a grammar leaves nothing but the withheld tokens, they stay.
  void withhold(float* row) const {
    std::vector<std::pair<int, float>> taken;
    for (const int token : sampling_.withheld) {
      if (has(token)) taken.emplace_back(token, std::exchange(row[token], kExcluded));
    }
    if (kernels_.maximum(row, width_) != kExcluded) return;
    for (const auto& [token, logit] : taken) row[token] = logit;
  }

  // Repetition counts the prompt too; presence and frequency count the output alone.
  void penalise(float* row, const std::vector<int>& history) const {
    if (history.empty()) return;
    enum Seen : uint8_t { kNever, kAnywhere, kInOutput };
    std::vector<Seen> seen(width_, kNever);
    for (size_t position = 0; position < history.size(); ++position) {
      const int token = history[position];
      if (!has(token)) continue;
      float& logit = row[token];
      if (seen[token] == kNever) {
        const float penalty = sampling_.repetition_penalty;
        logit = std::clamp(logit > 0 ? logit / penalty : logit * penalty, -kLargest, kLargest);
        seen[token] = kAnywhere;
      }
      if (int(position) < sampling_.prompt_length) continue;
      if (seen[token] != kInOutput) logit -= sampling_.presence_penalty;
      logit -= sampling_.frequency_penalty;
      seen[token] = kInOutput;
    }
  }

  bool has(int token) const { return 0 <= token && token < width_; }
  bool has_top_k() const { return 0 < sampling_.top_k && sampling_.top_k < width_; }
  bool truncates() const { return has_top_k() || sampling_.top_p < 1 || sampling_.min_p > 0; }

  float weight(const Candidate& candidate) const {
    return float(std::exp((candidate.score - top_) / temperature_));
  }

  float exponentiate(float* weights) const {
    return kernels_.exponentiate(logits_, width_, top_, float(1 / temperature_), weights);
  }

  double noisy_score(int token) const {
    return double(logits_[token] - top_) + temperature_ * gumbel(random_bits(key_, token));
  }

  std::vector<Candidate> likeliest(int count) const {
    return largest(kernels_, logits_, width_, count);
  }

  std::vector<Candidate> noisiest(int count) const {
    float* ceilings = working_row(width_);
    kernels_.noise_ceiling(logits_, width_, top_, float(temperature_), key_, ceilings);
    return select(kernels_, ceilings, width_, count, [&](int token) { return noisy_score(token); });
  }

  // At least `at_least` tokens by falling logit, and how many of them survive truncation.
  std::pair<std::vector<Candidate>, size_t> truncate(int at_least) const {
    if (has_top_k()) {
      const auto sorted = likeliest(std::max(sampling_.top_k, at_least));
      const size_t limit = std::min(sorted.size(), size_t(sampling_.top_k));
      double total = 0;
      for (size_t i = 0; i < limit; ++i) total += weight(sorted[i]);
      return {sorted, survivors(sorted, limit, total)};
    }
    // The survivors are usually few, so sort a few and widen only if they all survive.
    const double total = exponentiate(working_row(width_));
    for (int count = std::max(64, at_least);; count *= 8) {
      const auto sorted = likeliest(count);
      const size_t eligible = survivors(sorted, sorted.size(), total);
      if (eligible < size_t(count)) return {sorted, eligible};
    }
  }

  size_t survivors(const std::vector<Candidate>& sorted, size_t limit, double total) const {
    double mass = weight(sorted[0]);
    size_t count = 1;
    for (; count < limit; mass += weight(sorted[count++])) {
      if (sampling_.top_p < 1 && mass >= sampling_.top_p * total) break;
      if (weight(sorted[count]) < sampling_.min_p) break;
    }
    return count;
  }

  // Tokens that were cut follow the survivors: another model's truncation may well keep them.
  Ranking rank_truncated(int count, bool noisy) const {
    auto [sorted, eligible] = truncate(count);
    if (noisy) {
      for (size_t i = 0; i < eligible; ++i) sorted[i].score = noisy_score(sorted[i].token);
      std::sort(sorted.begin(), sorted.begin() + eligible, better);
      for (size_t i = eligible; i < sorted.size(); ++i) {
        sorted[i].score = std::min(sorted[i].score - top_, sorted[i - 1].score);
      }
    }
    sorted.resize(std::min(sorted.size(), size_t(count)));
    return to_ranking(sorted, std::min(eligible, sorted.size()));
  }

  static constexpr float kLargest = 1e30f;

  const Kernels& kernels_;
  const Sampling& sampling_;
  const int width_;
  const float* const logits_;
  const float top_;
  const double temperature_;
  const uint64_t key_;
};

}  // namespace

Ranking rank(const Kernels& kernels, const float* logits, int width, const Query& query, int count,
             bool noisy) {
  return Distribution(kernels, logits, width, query).rank(count, noisy);
}

std::vector<float> probabilities(const Kernels& kernels, const float* logits, int width,
                                 const Query& query) {
  return Distribution(kernels, logits, width, query).probabilities();
}

std::pair<double, Ranking> log_probabilities(const Kernels& kernels, const float* logits, int width,
                                             int token, int count) {
  const float top = kernels.maximum(logits, width);
  const double normaliser =
      top + std::log(double(kernels.exponentiate(logits, width, top, 1, working_row(width))));
  const auto best = largest(kernels, logits, width, count);
  return {logits[token] - normaliser, to_ranking(best, best.size(), normaliser)};
}

}  // namespace foredraft
