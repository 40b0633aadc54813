"""Guesses a round's outcome: which drafted tokens are accepted, and which bonus follows."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from foredraft._core.ema import Ema
from foredraft._core.records import ROOT, Draft
from foredraft._drafters.ssd.theory import geometric_share
from foredraft._types.options import FanOut


class RoundEnd(NamedTuple):
    """A node of a draft, or its root, as the last one that a round might accept."""

    path: tuple[int, ...]  # The tokens accepted on the way.
    chance: float  # That the round ends here.
    is_leaf: bool
    bonuses: dict[int, float]  # The possible bonus tokens, best first, with their probabilities.


def round_ends(draft: Draft, chances: Sequence[Mapping[int, float]]) -> list[RoundEnd]:
    """`chances` gives the next token's probabilities after the root, and then after each node.

    A token that was drafted at a node cannot be the bonus there, since it would be accepted.
    """
    children: list[list[int]] = [[] for _ in chances]
    reached = [1.0]
    for token, parent in zip(draft.tokens, draft.parents, strict=True):
        children[parent + 1].append(token)
        before = chances[parent + 1]
        # A sampled token is accepted about as often as the best one is right, whichever it is.
        passes = max(before.values(), default=0) if draft.proposals else before.get(token, 0)
        reached.append(reached[parent + 1] * passes)
    # A round ends at a node if it reaches the node but none of its children.
    ending = reached.copy()
    for parent, chance in zip(draft.parents, reached[1:], strict=True):
        ending[parent + 1] -= chance

    ends = []
    for node, (after, drafted, chance) in enumerate(
        zip(chances, children, ending, strict=True), ROOT
    ):
        others = {token: share for token, share in after.items() if token not in drafted}
        total = sum(others.values()) or 1
        bonuses = {token: share / total for token, share in others.items()}
        ends.append(RoundEnd(tuple(draft.path_to(node)), chance, not drafted, bonuses))
    return ends


class OutcomeRates:
    """Running estimates of the paper's a and r.

    a is the acceptance rate. With F guesses at a node, misses fall as F ** -r, so r follows from
    the miss rates at F = 1 and at F = _WIDE.
    """

    _WIDE = 8

    def __init__(self) -> None:
        self._accepted = Ema(0.7, weight=20, memory=400)
        self._misses_at_one = Ema(0.55, weight=20, memory=400)
        self._misses_at_wide = Ema(0.2, weight=20, memory=400)

    @property
    def acceptance(self) -> float:
        return min(max(self._accepted.value, 0.02), 0.98)

    @property
    def decay(self) -> float:
        fall = max(self._misses_at_one.value, 1e-3) / max(self._misses_at_wide.value, 1e-3)
        return max(math.log(fall, self._WIDE), 0.05)

    def observe(self, end: RoundEnd, bonus: int) -> None:
        for _ in end.path:
            self._accepted.add(True)
        if not end.is_leaf:
            self._accepted.add(False)
        guesses = list(end.bonuses)
        self._misses_at_one.add(bonus not in guesses[:1])
        self._misses_at_wide.add(bonus not in guesses[: self._WIDE])


def fan_outs(kind: FanOut, size: int, ends: Sequence[RoundEnd], rates: OutcomeRates) -> list[int]:
    """How many of `size` guesses each end gets."""
    if kind == "adaptive":
        return _likeliest(size, ends)
    return _by_depth(kind, size, [(len(end.path), end.is_leaf) for end in ends], rates)


def planned_fan_outs(kind: FanOut, size: int, draft_length: int, rates: OutcomeRates) -> list[int]:
    """The fan-outs for a chain not yet seen. Geometric fan-out stands in for adaptive."""
    return _by_depth(kind, size, [(k, k == draft_length) for k in range(draft_length + 1)], rates)


def _by_depth(
    kind: FanOut, size: int, places: list[tuple[int, bool]], rates: OutcomeRates
) -> list[int]:
    if kind == "uniform":
        return apportion(size, [1.0] * len(places))
    a, r = rates.acceptance, rates.decay
    return apportion(size, [geometric_share(k, a, r, is_last=is_leaf) for k, is_leaf in places])


def apportion(size: int, shares: Sequence[float]) -> list[int]:
    """Whole numbers in proportion to the shares that sum to `size`, by largest remainder."""
    exact = [size * share / sum(shares) for share in shares]
    counts = [int(quota) for quota in exact]
    by_remainder = sorted(range(len(shares)), key=lambda k: counts[k] - exact[k])
    for k in by_remainder[: size - sum(counts)]:
        counts[k] += 1
    return counts


def _likeliest(size: int, ends: Sequence[RoundEnd]) -> list[int]:
    outcomes = [
        (end.chance * share, k) for k, end in enumerate(ends) for share in end.bonuses.values()
    ]
    counts = Counter(k for _, k in heapq.nlargest(size, outcomes))
    return [counts[k] for k in range(len(ends))]


class CacheSizer:
    """Steers the number of outcomes so that drafting ahead ends just before verification does."""

    FEWEST = 4  # For each sequence. Even an unfinished draft saves time, so some are kept.
    MOST = 64
    _AIM = 0.9  # The share of the window to fill.

    def __init__(self) -> None:
        self._total = 16.0

    def size(self, sequences: int) -> int:
        self._total = min(max(self._total, self.FEWEST * sequences), self.MOST * sequences)
        return round(self._total / sequences)

    def observe(self, seconds: float, window: float, *, finished: bool) -> None:
        """Unfinished work would have taken longer than `seconds`, so it always shrinks the size."""
        if window > 0:
            room = self._AIM * window / max(seconds, 1e-9)
            room = room if finished else min(room, 0.8)
            self._total *= math.sqrt(min(max(room, 0.5), 1.5))
