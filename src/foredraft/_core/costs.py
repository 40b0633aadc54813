"""A model of how long a pass takes, fitted to the passes that run anyway.

    seconds = w0 + w1 * keys + w2 * pairs + sum over knees k of v_k * max(rows - k, 0)

w0 is the time to read the weights once. `keys` counts the KV cache entries that attention reads,
and `pairs` its query-key products. The first few rows cost almost nothing, because their arithmetic
overlaps the wait for memory. Each knee then raises the cost of a further row by v_k. Every
coefficient is positive, so a dense model's time is convex in the rows: a later row never costs less
than an earlier one.

A mixture of experts has one more term, u * (U / k - 1). A row reads k of a layer's E experts, and u
is the time to read those, which is also part of w0. A pass reads U distinct experts. For m rows
that are routed independently, the expected number is

    U = E * (1 - (1 - k / E)^m)

This is concave: the more rows a pass has, the fewer new experts a further row brings in. So such a
model's first drafted rows can be its most expensive.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from foredraft._core.cost_priors import CPU_PRIOR, CostPrior
from foredraft._core.records import Segment

# Neighbouring tokens choose many of the same experts. So n rows of one sequence count as n to this
# power of independent rows. It was fitted to a model with 8 of 32 experts, on prose and on code.
_NEIGHBOUR_EXPONENT = 0.7
_EXPERT_DEVIATION = 0.3  # How far u / w0 may be from the experts' share of the bytes, relatively.


class PassShape(NamedTuple):
    """The sizes that decide the time of a pass, summed over its sequences."""

    rows: float
    keys: float  # A sequence's KV cache entries are read once, however many rows it has.
    pairs: float  # Each row counts the entries that it attends to.
    sequences: int = 1

    @classmethod
    def of(cls, batch: Iterable[Segment]) -> "PassShape":
        spans = [(segment.start, len(segment.tokens)) for segment in batch]
        return cls(
            sum(rows for _, rows in spans),
            sum(start + rows for start, rows in spans),
            sum(rows * (start + rows / 2) for start, rows in spans),
            len(spans),
        )


class ExpertRouting(NamedTuple):
    """What the cost model needs to know of a mixture of experts."""

    top_k: int
    experts: int
    share: float  # The routed experts' share of the bytes that a one-row pass reads.

    def further_experts(self, rows: ArrayLike, sequences: int) -> NDArray[np.float64]:
        """U / k - 1: the experts that a pass reads beyond one row's, in units of one row's."""
        independent = sequences * np.maximum(np.divide(rows, sequences), 1) ** _NEIGHBOUR_EXPONENT
        chosen = self.top_k / self.experts
        further: NDArray[np.float64] = (1 - (1 - chosen) ** independent) / chosen - 1
        return further


def _with_experts(prior: CostPrior, routing: ExpertRouting | None) -> CostPrior:
    """Adds u as the last coefficient, if there are experts."""
    if not routing:
        return prior
    # u is about share * w0, since both are times to read memory. So passes of one row, which never
    # show u, still keep it in step with the machine's speed.
    identity = np.eye(len(prior.mean))
    extend = np.vstack([identity, routing.share * identity[0]])
    covariance = extend @ prior.covariance @ extend.T
    covariance[-1, -1] += (_EXPERT_DEVIATION * routing.share) ** 2
    return CostPrior(prior.knees, extend @ prior.mean, covariance)


class CostModel(NamedTuple):
    coefficients: NDArray[np.float64]  # In seconds.
    routing: ExpertRouting | None = None
    knees: NDArray[np.int64] = CPU_PRIOR.knees

    @classmethod
    def typical(
        cls, seconds: float, routing: ExpertRouting | None = None, prior: CostPrior = CPU_PRIOR
    ) -> "CostModel":
        """The prior, for a machine on which a one-row pass takes `seconds`."""
        return cls(seconds * _with_experts(prior, routing).mean, routing, prior.knees)

    def terms(self, shape: PassShape) -> NDArray[np.float64]:
        """What each coefficient multiplies."""
        knees = np.maximum(shape.rows - self.knees, 0)
        terms = np.concatenate(([1, shape.keys, shape.pairs], knees))
        if self.routing:
            return np.append(terms, self.routing.further_experts(shape.rows, shape.sequences))
        return terms

    def seconds(self, shape: PassShape) -> float:
        return float(self.coefficients @ self.terms(shape))

    def further_rows(
        self, rows: int, count: int, context: float, sequences: int = 1
    ) -> NDArray[np.float64]:
        """The seconds that each of `count` more rows adds to a pass that already has `rows`."""
        knees_passed = np.searchsorted(self.knees, np.arange(rows, rows + count), side="right")
        attention = self.coefficients[2] * context
        slopes = np.cumsum(self.coefficients[3 : 3 + len(self.knees)]) + attention
        seconds: NDArray[np.float64] = slopes[knees_passed - 1]
        if self.routing:
            experts = self.routing.further_experts(np.arange(rows, rows + count + 1), sequences)
            seconds += self.coefficients[-1] * np.diff(experts)
        return seconds


# The prior is scaled so that it agrees with the current estimate on the time of this pass.
_REFERENCE_PASS = PassShape(4, 0, 0)


class CostEstimator:
    """A Kalman filter whose state is the coefficients w, with covariance P.

    A machine's speed drifts from second to second, which scales all the coefficients together.
    Their proportions belong to the hardware and change far more slowly. So before each pass:

        w += FORGETTING / 2 * (prior mean - w)
        P += FORGETTING * (prior covariance - P) + DRIFT^2 * w w'

    The pull toward the prior means that rows which were once measured as too slow are tried again.
    A pass with terms x that took t seconds then gives the usual update:

        s = x' P x + (NOISE * w.x)^2
        w += P x * (t - w.x) / s
        P -= P x x' P / s

    The error t - w.x is clipped, so that one pass that the system interrupted does little harm.
    """

    _NOISE = 0.08
    _DRIFT = 0.02
    _WARM_UP_DRIFT = 0.4  # The first pass is slowed by page faults, so the second may differ a lot.
    _FORGETTING = 0.002
    _CLIP = 2.5  # In standard deviations.

    def __init__(
        self,
        prior_seconds: float,
        routing: ExpertRouting | None = None,
        prior: CostPrior = CPU_PRIOR,
    ) -> None:
        self.cost = CostModel.typical(prior_seconds, routing, prior)
        self._prior = _with_experts(prior, routing)
        self._reference = self.cost.terms(_REFERENCE_PASS)
        self._covariance = self._prior.covariance
        self._passes = 0
        self._consecutive_outliers = 0

    def observe(self, shape: PassShape, seconds: float) -> None:
        mean, terms, seconds = self.cost.coefficients, self.cost.terms(shape), max(seconds, 1e-7)
        # Several outliers in a row mean that the machine's speed has jumped, so the filter resets.
        resets = not self._passes or self._consecutive_outliers >= 2
        if resets:
            mean = mean * (seconds / (mean @ terms))
        unit = float(mean @ self._reference / (self._prior.mean @ self._reference))
        prior_mean, prior_covariance = self._prior.mean * unit, self._prior.covariance * unit**2

        drift = self._WARM_UP_DRIFT if self._passes == 1 else self._DRIFT
        mean = mean + self._FORGETTING / 2 * (prior_mean - mean)
        covariance = prior_covariance if resets else self._covariance
        covariance = covariance + self._FORGETTING * (prior_covariance - covariance)
        covariance += np.outer(mean, mean * drift**2)

        predicted, cross = float(mean @ terms), covariance @ terms
        variance = float(terms @ cross) + (self._NOISE * predicted) ** 2
        error, limit = seconds - predicted, self._CLIP * math.sqrt(variance)
        mean = mean + cross * (min(max(error, -limit), limit) / variance)
        # Without this margin, rounding could leave the covariance singular.
        margin = np.diag(covariance.diagonal() * 1e-6)
        self._covariance = covariance - np.outer(cross, cross / variance) + margin
        coefficients = _project_above(prior_mean * 1e-3, mean, self._covariance)
        self.cost = self.cost._replace(coefficients=coefficients)
        self._passes += 1
        self._consecutive_outliers = self._consecutive_outliers + 1 if abs(error) > limit else 0


def _project_above(
    floor: NDArray[np.float64], mean: NDArray[np.float64], covariance: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Raises the coefficients that are below the floor to it, and adjusts the rest to match.

    The result is the mean of the estimate, given that those coefficients equal the floor.
    """
    clamped = np.zeros(len(mean), bool)
    projected = mean
    while (low := (projected < floor) & ~clamped).any():
        clamped |= low
        shift = np.linalg.solve(covariance[np.ix_(clamped, clamped)], (floor - mean)[clamped])
        projected = mean + covariance[:, clamped] @ shift
    return np.maximum(projected, floor)
