"""Chooses the nodes of a rollout, before the model has seen any of them.

A node's chance is not known yet, so it is estimated from how often the model's choice of each rank
has been right, as for Sequoia's static trees (Chen et al., 2024). The likeliest nodes by that
estimate show what chance a token will need to get a row of the target's pass. The rollout runs the
nodes whose children may beat that threshold, level by level, while a level pays for its pass.

The tree builder then chooses the draft from the real chances, as it does after any pass.
"""

import heapq
from collections.abc import Mapping, Sequence
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from foredraft._core.costs import CostModel, PassShape
from foredraft._core.records import Prices
from foredraft._drafters.builder import FrontierNode
from foredraft._drafters.row_prices import RowPrices
from foredraft._drafters.sources.base import ModelState, RankedPath, TokenPath
from foredraft._drafters.state import TreeConfig

# Real chances scatter widely around their estimates. So a rollout runs more nodes than the draft
# will have: those whose best child is expected to reach this share of the threshold.
_SLACK = 0.15
_NODES_PER_ROW = 2  # At most this many nodes are considered for each row of a draft's budget.

_Starts = tuple[tuple[TokenPath, float], ...]  # The known nodes to be run, with their chances.


class _Estimate(NamedTuple):
    path: RankedPath
    chance: float


class _PlannedNode(NamedTuple):
    state: ModelState
    path: RankedPath
    gain: float  # The tokens that running it is expected to add to the draft.


class RolloutPlanner:
    """Plans one round. `rates[r]` is the chance that the model's choice of rank r is right."""

    def __init__(
        self, rates: Sequence[float], prices: Prices, config: TreeConfig, cost: CostModel
    ) -> None:
        self._rates = rates[: config.branches]
        self._second = prices.second
        self._row_prices = RowPrices(prices.share, config.rule)
        self._depth = config.depth
        self._cost = cost

    def plan(
        self, first: Sequence[FrontierNode], budgets: Mapping[ModelState, int], width: int
    ) -> dict[ModelState, list[RankedPath]]:
        """The first pass runs the nodes `first`, and each later one up to `width` more.

        Only the sequences that are in `budgets` get nodes in the later passes.
        """
        starts: dict[ModelState, dict[TokenPath, float]] = {}
        for node in first:
            starts.setdefault(node.state, {})[node.path] = node.chance
        plan = {state: list(map(RankedPath, own)) for state, own in starts.items()}
        gains = cache(self._gains)  # Most sequences start from their root alone.
        levels: dict[int, list[_PlannedNode]] = {}
        for state, own in starts.items():
            for path, gain in gains(tuple(own.items()), budgets[state]) if state in budgets else ():
                levels.setdefault(len(path.ranks), []).append(_PlannedNode(state, path, gain))

        parents = {(state, path) for state, paths in plan.items() for path in paths}
        for level in sorted(levels):
            nodes = [each for each in levels[level] if (each.state, each.path.parent) in parents]
            nodes = self._worth_a_pass(sorted(nodes, key=attrgetter("gain"), reverse=True)[:width])
            parents = {(each.state, each.path) for each in nodes}
            for state, path, _ in nodes:
                plan[state].append(path)
        return plan

    def _gains(self, starts: _Starts, budget: int) -> list[tuple[RankedPath, float]]:
        """The nodes that may be worth running for one sequence, with their gains."""
        depth = min(budget, self._depth)
        estimates, threshold = self._likeliest(starts, budget, depth)
        return [
            (path, sum(_excess(chance * rate, threshold) for rate in self._rates))
            for path, chance in estimates
            if path.ranks
            and len(path.tokens) + len(path.ranks) < depth
            and chance * self._rates[0] >= _SLACK * threshold
        ]

    def _likeliest(self, starts: _Starts, budget: int, depth: int) -> tuple[list[_Estimate], float]:
        """The likeliest nodes in order, and the chance of the last that would get a row."""
        # A choice that is among the starts needs no second row, so their share is taken off.
        unclaimed = dict(starts)
        for tokens, chance in starts:
            if tokens and tokens[:-1] in unclaimed:
                unclaimed[tokens[:-1]] = max(unclaimed[tokens[:-1]] - chance, 0)
        heap = [(-chance, RankedPath(tokens)) for tokens, chance in starts]
        heapq.heapify(heap)
        estimates: list[_Estimate] = []
        threshold, rows, is_full = 1.0, 0, False
        while heap and len(estimates) <= _NODES_PER_ROW * budget:
            negated_chance, path = heapq.heappop(heap)
            chance, (tokens, ranks) = -negated_chance, path
            if (tokens or ranks) and not is_full:
                price = self._row_prices.break_even(rows, self._rates[0], 1)
                threshold, rows = max(chance, min(price, threshold)), rows + 1
                is_full = rows == budget or chance <= price
            if is_full and chance * self._rates[0] < _SLACK * threshold:
                break
            estimates.append(_Estimate(path, chance))
            if len(tokens) + len(ranks) < depth:
                left = chance if ranks else unclaimed[tokens]
                for rank, rate in enumerate(self._rates):
                    heapq.heappush(heap, (-left * rate, RankedPath(tokens, (*ranks, rank))))
        return estimates, threshold

    def _worth_a_pass(self, nodes: list[_PlannedNode]) -> list[_PlannedNode]:
        """The best nodes that pay for their rows, if together they pay for the pass."""
        if not (nodes and self._second):
            return nodes
        states = {node.state for node in nodes}
        keys = sum(state.num_entries + state.backlog for state in states)
        context = keys / len(states)
        seconds = self._cost.further_rows(1, len(nodes), context, len(states)).tolist()
        fixed = self._cost.seconds(PassShape(0, keys, 0))
        best, surplus, count = 0.0, -self._second * fixed, 0
        for rows, (node, row_seconds) in enumerate(zip(nodes, seconds, strict=True), 1):
            surplus += node.gain - self._second * row_seconds
            if surplus > best:
                best, count = surplus, rows
        return nodes[:count]


def _excess(mean: float, threshold: float) -> float:
    """About how far a chance with this mean is expected to be above the threshold.

    That is at least mean - threshold, if the chance is always its mean, and at most
    mean * (1 - threshold), if it is always 0 or 1. This lies between the two.
    """
    return max(mean - threshold, mean**2 * (1 - threshold) / (mean + threshold)) if mean else 0.0
