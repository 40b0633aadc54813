"""Ranks candidates for the target's next token as its sampler would, if they had its logits."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from operator import itemgetter

from foredraft._core.noise import gumbel_noise
from foredraft._core.records import Mask, Sampling, allows
from foredraft._types.options import MAX_DRAFT_TOKENS

# The repetition penalty divides a logit, so it needs the size of a typical one.
_TYPICAL_LOGIT = 20.0
# A token that the draft model does not list has this logit, and is a candidate if its bias makes up
# for half of it.
_UNLISTED_LOGIT = -10.0
_MOST_BIASED = 8

_Scores = list[tuple[int, float]]  # Tokens with their scores, best first.


class NoiseWeight:
    """The share of the sampler's noise with which the target's choice is predicted best.

    It would be 1 for a perfect draft model. A weak one is less sure than the target, so the whole
    noise would overturn its choices too often. Each sampled token gives a step of gradient ascent.
    """

    _LEARNING_RATE = 0.01

    def __init__(self) -> None:
        self.value = 0.6

    def learn(self, chances: Mapping[int, float], noise: Mapping[int, float], chosen: int) -> None:
        if chosen in noise and (total := sum(chances.values())):
            expected = sum(chance * noise[token] for token, chance in chances.items()) / total
            self.value = min(
                max(self.value + self._LEARNING_RATE * (noise[chosen] - expected), 0), 1
            )


class Ranker:
    """It has one sequence's sampling settings, and the counts that its penalties need."""

    def __init__(self, sampling: Sampling, noise_weight: NoiseWeight | None) -> None:
        """There is no `noise_weight` if the target does not sample with the shared noise."""
        self._sampling = sampling
        self._noise_weight = noise_weight if sampling.temperature else None
        # For each path that was ranked with noise, its tokens' chances and their noise.
        self._noisy: dict[tuple[int, ...], tuple[dict[int, float], dict[int, float]]] = {}
        self._bias = dict(sampling.bias)
        favoured = heapq.nlargest(_MOST_BIASED, self._bias.items(), key=itemgetter(1))
        self._favoured = [token for token, bias in favoured if bias > -_UNLISTED_LOGIT / 2]
        self._length = 0
        self._counts: dict[int, int] = {}  # How often each token of the text is in the output.

    def commit(self, tokens: Sequence[int]) -> None:
        if self._noise_weight and self._noisy:
            for depth, token in enumerate(tokens[: MAX_DRAFT_TOKENS + 1]):
                if ranked := self._noisy.get(tuple(tokens[:depth])):
                    self._noise_weight.learn(*ranked, token)
            self._noisy = {}
        if self._sampling.penalises:
            for position, token in enumerate(tokens, self._length):
                is_output = position >= self._sampling.prompt_length
                self._counts[token] = self._counts.get(token, 0) + is_output
        self._length += len(tokens)

    def rank(
        self, probabilities: Mapping[int, float], path: Sequence[int], allowed: Mask | None
    ) -> dict[int, float]:
        """The chance that the target picks each token after `path`, best first."""
        if not (logits := self._logits(probabilities, path, allowed)):
            return {}
        ranked = sorted(logits.items(), key=itemgetter(1), reverse=True)
        noise = {}
        if self._noise_weight and self._leaves_a_choice(ranked):
            values = gumbel_noise(self._sampling.seed, self._length + len(path), list(logits))
            noise = dict(zip(logits, values.tolist(), strict=True))
            weight = self._noise_weight.value * self._sampling.temperature
            ranked = [(token, logit + weight * noise[token]) for token, logit in ranked]
            ranked.sort(key=itemgetter(1), reverse=True)
        best = ranked[0][1]
        weights = [math.exp(score - best) for _, score in ranked]
        # What is missing from the probabilities is mostly the chance that the answer ends.
        scale = (sum(probabilities.values()) if allowed is None else 1) / sum(weights)
        chances = {token: scale * each for (token, _), each in zip(ranked, weights, strict=True)}
        if noise:
            self._noisy[tuple(path)] = chances, noise
        return chances

    def _logits(
        self, probabilities: Mapping[int, float], path: Sequence[int], allowed: Mask | None
    ) -> dict[int, float]:
        sampling = self._sampling
        logits = {token: math.log(each) for token, each in probabilities.items()}
        for token in self._favoured:
            logits.setdefault(token, _UNLISTED_LOGIT)
        if sampling.penalises:
            self._penalise(logits, Counter(path))
        if self._bias:
            biased = ((token, each + self._bias.get(token, 0)) for token, each in logits.items())
            logits = {token: each for token, each in biased if each > -math.inf}
        if self._length + len(path) < sampling.withheld_until:
            for token in sampling.withheld:
                logits.pop(token, None)
        if allowed is not None:
            logits = {token: each for token, each in logits.items() if allows(allowed, token)}
        return logits

    def _penalise(self, logits: dict[int, float], drafted: Counter[int]) -> None:
        sampling = self._sampling
        for token, logit in logits.items():
            if token in self._counts or token in drafted:
                logit = (logit + _TYPICAL_LOGIT) / sampling.repetition_penalty - _TYPICAL_LOGIT
                if count := self._counts.get(token, 0) + drafted[token]:
                    logit -= sampling.presence_penalty + count * sampling.frequency_penalty
                logits[token] = logit

    def _leaves_a_choice(self, ranked: _Scores) -> bool:
        """Whether more than one token passes top-k, top-p and min-p.

        Which others pass is left open: the target has other logits, and draws the line elsewhere.
        """
        sampling, best = self._sampling, ranked[0][1]
        kept = ranked[: sampling.top_k or None]
        weights = [math.exp((logit - best) / sampling.temperature) for _, logit in kept]
        return len(kept) > 1 and weights[1] >= sampling.min_p and sampling.top_p * sum(weights) > 1
