"""Guesses how a round will end: after how many accepted tokens, and with which bonus."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from foredraft._drafters.ssd.average import Average
from foredraft._drafters.ssd.theory import geometric_shares
from foredraft._options import FanOut


class Stop(NamedTuple):
    """A place where a round can end: before each drafted token, and after the last."""

    passed: float  # The chance that the token drafted here is accepted; 0 at the end.
    guesses: dict[int, float]  # Possible bonus tokens, best first, and their chances if it is not.


def make_stop(chances: dict[int, float], drafted: int | None, *, sampled: bool) -> Stop:
    """Leaves out the drafted token, which cannot be the bonus."""
    others = {token: chance for token, chance in chances.items() if token != drafted}
    total = sum(others.values()) or 1
    if drafted is None:
        passed = 0.0
    elif sampled:  # Such a token passes about as often as the models agree, whichever it is.
        passed = max(chances.values(), default=0)
    else:
        passed = chances.get(drafted, 0)
    return Stop(passed, {token: chance / total for token, chance in others.items()})


class Rates:
    """Running estimates of a, the acceptance rate, and r, the power by which misses fall with F."""

    _WIDE = 8

    def __init__(self) -> None:
        self._accepted = Average(0.7, weight=20, memory=400)
        self._beyond_one = Average(0.55, weight=20, memory=400)
        self._beyond_wide = Average(0.2, weight=20, memory=400)

    @property
    def acceptance(self) -> float:
        return min(max(self._accepted.value, 0.02), 0.98)

    @property
    def decay(self) -> float:
        fall = max(self._beyond_one.value, 1e-3) / max(self._beyond_wide.value, 1e-3)
        return max(math.log(fall, self._WIDE), 0.05)

    def observe(self, stops: Sequence[Stop], accepted: int, bonus: int) -> None:
        for position in range(min(accepted + 1, len(stops) - 1)):
            self._accepted.add(position < accepted)
        guesses = list(stops[accepted].guesses)
        self._beyond_one.add(bonus not in guesses[:1])
        self._beyond_wide.add(bonus not in guesses[: self._WIDE])


def fan_outs(kind: FanOut, size: int, stops: Sequence[Stop], rates: Rates) -> list[int]:
    """How many of `size` guesses each stop gets."""
    if kind == "adaptive":
        return _likeliest(size, stops)
    return planned_fan_outs(kind, size, len(stops) - 1, rates)


def planned_fan_outs(kind: FanOut, size: int, draft_length: int, rates: Rates) -> list[int]:
    """The fan-outs for a draft not yet seen. Geometric fan-out is adaptive fan-out's average."""
    if kind == "uniform":
        return apportion(size, [1.0] * (draft_length + 1))
    return apportion(size, geometric_shares(draft_length, rates.acceptance, rates.decay))


def apportion(size: int, shares: Sequence[float]) -> list[int]:
    """Whole numbers in proportion to the shares that sum to `size`, by largest remainder."""
    exact = [size * share / sum(shares) for share in shares]
    counts = [int(quota) for quota in exact]
    by_remainder = sorted(range(len(shares)), key=lambda k: counts[k] - exact[k])
    for k in by_remainder[: size - sum(counts)]:
        counts[k] += 1
    return counts


def _likeliest(size: int, stops: Sequence[Stop]) -> list[int]:
    outcomes = []
    reached = 1.0
    for k, stop in enumerate(stops):
        outcomes += [(reached * (1 - stop.passed) * chance, k) for chance in stop.guesses.values()]
        reached *= stop.passed
    counts = Counter(k for _, k in heapq.nlargest(size, outcomes))
    return [counts[k] for k in range(len(stops))]


class CacheSizer:
    """Steers the number of outcomes so that drafting ahead ends just before verification does."""

    _FEWEST = 4  # For each sequence. Unfinished branches still save time, so keep some.
    _MOST = 64
    _AIM = 0.9

    def __init__(self) -> None:
        self._total = 16.0

    def size(self, sequences: int) -> int:
        self._total = min(max(self._total, self._FEWEST * sequences), self._MOST * sequences)
        return round(self._total / sequences)

    def observe(self, seconds: float, window: float, *, finished: bool) -> None:
        """Unfinished work would have taken longer than the time that it had."""
        if window > 0:
            room = self._AIM * window / max(seconds, 1e-9)
            room = room if finished else min(room, 0.8)
            self._total *= math.sqrt(min(max(room, 0.5), 1.5))
