"""Puts a price on drafting, so that drafters spend time only where it buys more tokens.

Speed is a ratio, R = E[tokens] / E[seconds]. It is highest when each round maximises

    expected tokens - R * seconds

(Dinkelbach, 1967). So a second has a price of R tokens. A drafted token adds its chance of being
accepted to the expected tokens, and its row adds time to the pass. It is worth drafting if

    chance > R * (seconds of the pass with the row - seconds without it)

R is estimated as the recent speed-up times the speed of plain decoding for the current batch. That
includes the sequences that are still in prefill, since drafting delays them too.
"""

from collections.abc import Sequence
from typing import Protocol

from foredraft._core.cost_priors import CPU_PRIOR, CostPrior
from foredraft._core.costs import CostEstimator, CostModel, ExpertRouting, PassShape
from foredraft._core.ema import Ema
from foredraft._core.records import Prices


class Planner(Protocol):
    longest_draft: int

    def prices(self, lengths: Sequence[int], prefill_rows: int, joining: int = 0) -> Prices:
        """For a pass that decodes sequences of these lengths, and also has `prefill_rows`.

        `joining` more sequences will decode once their prompts are read.
        """

    def observe_pass(self, shape: PassShape, seconds: float) -> None: ...

    def observe_round(self, lengths: Sequence[int], tokens: int, seconds: float) -> None:
        """Reports a pass with no prefill in it. The time includes drafting."""


def price(
    cost: CostModel,
    lengths: Sequence[int],
    prefill_rows: int,
    speed_up: float,
    longest_draft: int,
    joining: int = 0,
) -> Prices:
    """`speed_up` is the recent speed over that of plain decoding."""
    count, context = len(lengths), sum(lengths) / len(lengths)
    # Joining sequences count at the mean length. Otherwise a long prompt would make time cheaper.
    batch = [*lengths, *[int(context)] * joining]
    second = max(speed_up, 1) * len(batch) / cost.seconds(_plain_pass(batch))
    rows = cost.further_rows(count + prefill_rows, count * longest_draft, context, count)
    return Prices(second, (second * rows).tolist(), count)


def _plain_pass(lengths: Sequence[int]) -> PassShape:
    return PassShape(len(lengths), sum(lengths), sum(lengths), len(lengths))


class AdaptivePlanner:
    def __init__(
        self, longest_draft: int, routing: ExpertRouting | None = None, prior: CostPrior = CPU_PRIOR
    ) -> None:
        self.longest_draft = longest_draft
        self._passes = CostEstimator(prior_seconds=1, routing=routing, prior=prior)
        # A round's tokens and time are relative to a round of plain decoding, so that the
        # averages stay valid when the batch, the context or the machine's speed changes.
        # The prior is two tokens from three rows, which cost no more than one but for new experts.
        experts = routing.share * float(routing.further_experts(3, 1)) if routing else 0
        self._tokens = Ema(2, weight=4, memory=24)
        self._time = Ema(1 + experts, weight=4, memory=24)

    def prices(self, lengths: Sequence[int], prefill_rows: int, joining: int = 0) -> Prices:
        speed_up = self._tokens.value / self._time.value
        return price(
            self._passes.cost, lengths, prefill_rows, speed_up, self.longest_draft, joining
        )

    def observe_pass(self, shape: PassShape, seconds: float) -> None:
        self._passes.observe(shape, seconds)

    def observe_round(self, lengths: Sequence[int], tokens: int, seconds: float) -> None:
        self._tokens.add(tokens / len(lengths))
        self._time.add(seconds / self._passes.cost.seconds(_plain_pass(lengths)))


class FixedPlanner:
    """Asks for drafts of one size, whatever they cost."""

    def __init__(self, longest_draft: int) -> None:
        self.longest_draft = longest_draft

    def prices(self, lengths: Sequence[int], prefill_rows: int, joining: int = 0) -> Prices:
        return Prices.fixed(self.longest_draft, len(lengths))

    def observe_pass(self, shape: PassShape, seconds: float) -> None:
        pass

    def observe_round(self, lengths: Sequence[int], tokens: int, seconds: float) -> None:
        pass
