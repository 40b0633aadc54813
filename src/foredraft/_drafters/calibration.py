"""Turns the sources' suggestions into chances of being accepted, and learns from each outcome.

Each source has a logistic regression. Its inputs are the source's own features for a token, and
three more that describe the second opinions, which are the suggestions of the later sources:

    1 if any is the same token, the greatest strength of those, and the greatest of the others

So a draft model's token becomes likelier when a long lookup match agrees with it. A token that
several sources can rate gets the chance of the first. benchmarks/calibration.py fits the priors.
"""

import math
from collections.abc import Iterator, Sequence
from operator import mul
from typing import NamedTuple

from foredraft._core.records import Proposal, allows
from foredraft._drafters.sources.base import (
    DraftSource,
    Features,
    ModelState,
    SourceQuery,
    SourceState,
    Suggestion,
)


class Candidate(NamedTuple):
    token: int
    chance: float  # That the target picks this token, if it has accepted the path before it.
    proposal: Proposal | None = None
    is_looked_up: bool = False  # True if no model suggested it.


class OnlineLogistic:
    """A logistic regression that takes one step of gradient descent for each example."""

    _LEARNING_RATE = 0.02

    def __init__(self, weights: Sequence[float]) -> None:
        self.weights = list(weights)

    def chance(self, features: Features) -> float:
        return 0.5 + 0.5 * math.tanh(sum(map(mul, self.weights, features)) / 2)

    def learn(self, features: Features, was_right: bool) -> None:
        step = self._LEARNING_RATE * (was_right - self.chance(features))
        self.weights = [w + step * x for w, x in zip(self.weights, features, strict=True)]


class _Rating(NamedTuple):
    regression: OnlineLogistic
    suggestion: Suggestion
    features: Features  # The suggestion's own, and then the second opinion's.


class Calibration:
    """A drafter has one, for all its sequences. `states` are always in the order of `sources`."""

    def __init__(self, sources: Sequence[DraftSource]) -> None:
        self.regressions = [
            OnlineLogistic(each.prior + each.second_opinion_prior) for each in sources
        ]

    def candidates(self, states: Sequence[SourceState], query: SourceQuery) -> list[Candidate]:
        suggested = _suggestions(states, query)
        by_model = {
            suggestion.token
            for state, suggestions in zip(states, suggested, strict=True)
            if isinstance(state, ModelState)
            for suggestion in suggestions
        }
        candidates: dict[int, Candidate] = {}
        for regression, suggestion, features in self._ratings(states, query, suggested):
            if (token := suggestion.token) not in candidates:
                chance = regression.chance(features)
                is_looked_up = token not in by_model
                candidates[token] = Candidate(token, chance, suggestion.proposal, is_looked_up)
        return list(candidates.values())

    def learn(self, states: Sequence[SourceState], query: SourceQuery, token: int) -> None:
        """Tells every source's regression that the target chose `token` after the query's path."""
        ratings = self._ratings(states, query, _suggestions(states, query))
        for regression, suggestion, features in ratings:
            regression.learn(features, suggestion.token == token)

    def _ratings(
        self, states: Sequence[SourceState], query: SourceQuery, suggested: list[list[Suggestion]]
    ) -> Iterator[_Rating]:
        for index, (state, regression) in enumerate(zip(states, self.regressions, strict=True)):
            later = [each for suggestions in suggested[index + 1 :] for each in suggestions]
            rated = {each.token: each for each in suggested[index]}
            for token, *_ in later:
                if token not in rated and (features := state.features_of(query.path, token)):
                    rated[token] = Suggestion(token, features)
            for each in rated.values():
                yield _Rating(regression, each, each.features + _second_opinion(each.token, later))


def _suggestions(states: Sequence[SourceState], query: SourceQuery) -> list[list[Suggestion]]:
    suggested = [state.suggest(query) for state in states]
    if (mask := query.allowed) is None:
        return suggested
    return [[each for each in some if allows(mask, each.token)] for some in suggested]


def _second_opinion(token: int, later: list[Suggestion]) -> Features:
    agrees, support, opposition = 0, 0.0, 0.0
    for each in later:
        if each.token == token:
            agrees, support = 1, max(support, each.strength)
        else:
            opposition = max(opposition, each.strength)
    return agrees, support, opposition
