"""What a pass of a model costs, learnt from the passes that run anyway."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foredraft._core.records import Segment

# The first rows hide behind the wait for memory. Past each knee, a row costs more.
_KNEES = np.array([0, 2, 4, 6, 8, 12, 16, 32])
# A typical processor's weights, in passes: a pass, a key, a pair, and a row past each knee.
_TYPICAL = np.array([1, 1e-4, 1e-5, 0.008, 0.008, 0.02, 0.03, 0.03, 0.02, 0.01, 0.005])


class Load(NamedTuple):
    rows: float
    keys: float  # Cache entries read: each sequence's, once.
    pairs: float  # Rows times the entries that each attends to.

    @classmethod
    def of(cls, batch: Iterable[Segment]) -> "Load":
        spans = [(segment.start, len(segment.tokens)) for segment in batch]
        return cls(
            sum(rows for _, rows in spans),
            sum(start + rows for start, rows in spans),
            sum(rows * (start + rows / 2) for start, rows in spans),
        )

    def terms(self) -> NDArray[np.float64]:
        return np.concatenate(([1, self.keys, self.pairs], np.maximum(self.rows - _KNEES, 0)))


class Cost(NamedTuple):
    """Seconds for each of a load's terms. All are positive, so rows never get cheaper."""

    weights: NDArray[np.float64]

    @classmethod
    def typical(cls, seconds: float) -> "Cost":
        return cls(seconds * _TYPICAL)

    def seconds(self, load: Load) -> float:
        return float(self.weights @ load.terms())

    def further_rows(self, rows: int, count: int, context: float) -> NDArray[np.float64]:
        """The seconds that each of `count` rows adds, after the first `rows`."""
        knees_passed = np.searchsorted(_KNEES, np.arange(rows, rows + count), side="right")
        slopes: NDArray[np.float64] = np.cumsum(self.weights[3:]) + self.weights[2] * context
        return slopes[knees_passed - 1]


class CostEstimator:
    """An extended Kalman filter over the logarithms of a Cost's weights.

    A machine's speed drifts from second to second, which moves all the weights together. Their
    proportions belong to the hardware, and are allowed to change far more slowly.
    """

    _NOISE = 0.08**2
    _DRIFT = 0.02**2
    _DOUBT = np.eye(len(_TYPICAL))  # Of the proportions, before any pass.
    _FORGETTING = 0.002
    _OUTLIER = 2.5  # In standard deviations. A pass that the system held up counts as this slow.

    def __init__(self, guess_seconds: float) -> None:
        self.cost = Cost.typical(guess_seconds)
        self._covariance = self._DOUBT + 100  # The guess says next to nothing.

    def observe(self, load: Load, seconds: float) -> None:
        parts = self.cost.weights * load.terms()
        predicted = parts.sum()
        shares = parts / predicted
        covariance = self._covariance + self._FORGETTING * (self._DOUBT - self._covariance)
        covariance += self._DRIFT
        pull = covariance @ shares
        variance = float(shares @ pull) + self._NOISE
        limit = self._OUTLIER * math.sqrt(variance)
        error = min(max(math.log(max(seconds, 1e-9) / predicted), -limit), limit)
        weights = self.cost.weights * np.exp(pull * (error / variance))
        # A weight that vanished could never grow again.
        self.cost = Cost(np.maximum(weights, _TYPICAL * (weights[0] * 1e-3)))
        self._covariance = covariance - np.outer(pull, pull / variance)
