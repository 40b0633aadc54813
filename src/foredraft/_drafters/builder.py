"""Builds draft trees best first, for as long as rows and draft passes are worth their price.

A node's chance is the probability that it and all its ancestors are accepted, so a tree's expected
tokens are the sum of its nodes' chances. A child's chance is at most its parent's, so the n
likeliest candidates form the best tree of n nodes. The draft is the prefix of that order with the
most expected tokens less the price of its rows. If row prices never fall, it ends just before the
first row that loses.

Building alternates two steps. `select` picks that tree from the candidates known so far. Then the
model runs on those nodes of the tree's frontier where new candidates should gain enough.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

from foredraft._core.records import ROOT, Draft
from foredraft._drafters.calibration import Candidate
from foredraft._drafters.row_prices import RowPrices
from foredraft._drafters.sources.base import AnyModelSource, ModelState, TokenPath, Work
from foredraft._drafters.state import DraftCursor, TreeConfig

# A pass is worth more than the one child that it is expected to find: it also finds siblings,
# tells likely children from unlikely ones, and makes the next pass possible. Speed is within 2% of
# its best for any factor from 1 to 3.
_PASS_BONUS = 2.0
# Where the first rows are the most expensive, siblings and later passes seldom pay.
_COSTLY_PASS_BONUS = 1.25
# Running the model also refines the chance c of a candidate that is known already. A perfect
# model would gain this share of the variance c * (1 - c).
_VARIANCE_SHARE = 0.7


class SelectedNode(NamedTuple):
    """A node of a draft, or its root."""

    cursor: DraftCursor
    chance: float = 1.0
    depth: int = 0
    parent: int = ROOT
    candidate: Candidate = Candidate(-1, 1.0)


class FrontierNode(NamedTuple):
    """A selected node that the model has not run yet."""

    state: ModelState
    path: TokenPath
    gain: float  # The tokens that running it is expected to add to the draft.
    chance: float = 1.0


class _QueuedNode(NamedTuple):
    """A candidate in the heap, which sorts by the first two fields."""

    negated_chance: float
    order: int
    draft: int
    parent_index: int
    parent: SelectedNode
    candidate: Candidate


class _Row(NamedTuple):
    draft: int
    chance: float


class TreeBuilder:
    """Builds one draft from each root, within its budget. The drafts compete for the same rows."""

    def __init__(
        self,
        roots: Sequence[DraftCursor],
        budgets: Sequence[int],
        row_prices: Sequence[float],
        config: TreeConfig,
    ) -> None:
        self._roots = [SelectedNode(root) for root in roots]
        self._budgets = budgets
        self._prices = RowPrices(row_prices, config.rule)
        self._config = config
        self._selected: list[list[SelectedNode]] = []  # For each draft, its likeliest nodes.
        self._rows: list[_Row] = []  # The same nodes, in one order for all the drafts.
        self._paying_rows = 0  # The length of the best prefix of those.
        self.select()

    @property
    def drafts(self) -> list[Draft]:
        return [
            Draft(
                tuple(node.candidate.token for node in nodes),
                tuple(node.parent for node in nodes),
                tuple(node.candidate.proposal for node in nodes if node.candidate.proposal),
                tuple(index for index, node in enumerate(nodes) if node.candidate.is_looked_up),
            )
            for nodes in self._first(self._paying_rows)
        ]

    def select(self) -> None:
        """Takes the likeliest candidates known so far, and finds how many of them pay best."""
        heap: list[_QueuedNode] = []
        order = count()

        def push_children(draft: int, index: int, node: SelectedNode) -> None:
            if len(self._selected[draft]) < self._budgets[draft]:
                for child in node.cursor.candidates(self._config, node.depth):
                    chance = node.chance * child.chance
                    heapq.heappush(
                        heap, _QueuedNode(-chance, next(order), draft, index, node, child)
                    )

        self._selected = [[] for _ in self._roots]
        for draft, root in enumerate(self._roots):
            push_children(draft, ROOT, root)
        self._rows, self._paying_rows = [], 0
        surplus = 0.0  # Of the rows after the best prefix so far.
        while heap and -heap[0].negated_chance > self._prices.floor(len(self._rows)):
            negated_chance, _, draft, parent_index, parent, candidate = heapq.heappop(heap)
            if len(nodes := self._selected[draft]) < self._budgets[draft]:
                cursor = parent.cursor.child(candidate.token)
                node = SelectedNode(
                    cursor, -negated_chance, parent.depth + 1, parent_index, candidate
                )
                nodes.append(node)
                push_children(draft, len(nodes) - 1, node)
                surplus += node.chance - self._prices.price(len(self._rows))
                self._rows.append(_Row(draft, node.chance))
                if surplus > 0:
                    self._paying_rows, surplus = len(self._rows), 0.0

    def frontier(self) -> list[FrontierNode]:
        # Nodes that do not pay yet are included, if their descendants are expected to pay for them.
        rows = self._paying_rows
        while rows < len(self._rows) and self._rows[rows].chance > self._break_even(rows):
            rows += 1
        selected = self._first(rows)
        # To be selected, a new candidate must beat the next row's price or displace the weakest
        # selected node. In a draft that has used its budget, that must be one of its own nodes.
        weakest = [nodes[-1].chance if nodes else math.inf for nodes in selected]
        shared_threshold = min(self._break_even(rows), *weakest)
        frontier = []
        for root, nodes, budget, own_threshold in zip(
            self._roots, selected, self._budgets, weakest, strict=True
        ):
            threshold = shared_threshold if len(nodes) < budget else own_threshold
            model, max_depth = root.cursor.state.model, min(budget, self._config.depth)
            for node in (root, *nodes):
                path = node.cursor.path
                if model and node.depth < max_depth and model.needs_pass(path):
                    gain = self._gain(node, threshold)
                    frontier.append(FrontierNode(model, path, gain, node.chance))
        return frontier

    def _gain(self, node: SelectedNode, threshold: float) -> float:
        """The expected chance of the node's best child after a pass, less what it must beat."""
        expected = agreement = node.cursor.state.sources.agreement.value
        for candidate in node.cursor.candidates(self._config, node.depth):
            known = candidate.chance
            expected = max(expected, known + _VARIANCE_SHARE * agreement * known * (1 - known))
            threshold = max(threshold, node.chance * known)
        return pass_gain(node.chance * expected, threshold, self._prices)

    def _first(self, rows: int) -> list[list[SelectedNode]]:
        """Each draft's nodes among the first `rows`."""
        dropped = Counter(row.draft for row in self._rows[rows:])
        return [nodes[: len(nodes) - dropped[draft]] for draft, nodes in enumerate(self._selected)]

    def _break_even(self, row: int) -> float:
        agreement = self._roots[0].cursor.state.sources.agreement.value
        return self._prices.break_even(row, agreement, max(1, sum(map(bool, self._budgets))))


def pass_gain(chance: float, threshold: float, prices: RowPrices) -> float:
    """The gain in tokens from running a node whose best child must beat `threshold`."""
    if prices.first_is_costly:
        return _COSTLY_PASS_BONUS * (chance - threshold)
    # Siblings and later passes pay less as rows cost more, as they do in a batch.
    bonus = _PASS_BONUS * (1 - max(prices.price(0), 0))
    return max(bonus, 1) * (chance - threshold)


def worth_a_pass(
    frontier: Sequence[FrontierNode], pass_price: float, row_price: float
) -> list[FrontierNode]:
    """The nodes that pay for their rows in the model's pass, if together they pay for the pass."""
    paying = [node for node in frontier if node.gain > row_price]
    return paying if sum(node.gain - row_price for node in paying) > pass_price else []


def grow(
    model: AnyModelSource,
    builders: Sequence[TreeBuilder],
    choose: Callable[[list[FrontierNode]], list[FrontierNode]],
) -> Work:
    """Grows all the drafts together. Each pass runs the frontier nodes that `choose` returns."""
    # A node stays on the frontier if the model ran out of pages or context, and must not loop.
    tried: set[tuple[ModelState, TokenPath]] = set()

    def next_nodes() -> list[FrontierNode]:
        frontier = (node for builder in builders for node in builder.frontier())
        return choose([node for node in frontier if (node.state, node.path) not in tried])

    nodes = next_nodes()
    while nodes:
        paths: defaultdict[ModelState, list[TokenPath]] = defaultdict(list)
        for state, path, *_ in nodes:
            paths[state].append(path)
            tried.add((state, path))
        yield from model.run(paths)
        for builder in builders:
            builder.select()
        if nodes := next_nodes():
            yield
