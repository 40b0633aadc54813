"""Grows drafts best first, for as long as rows and draft steps are worth their price."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

from foredraft._core.records import ROOT, Draft
from foredraft._drafters.draft_model import RANKED_TOKENS, DraftModel, Work
from foredraft._drafters.guide import Guess, Spot, Style
from foredraft._drafters.tree import DraftTree, Node

# A step is worth more than the one child that it is expected to find: it also finds siblings,
# tells sure children from doubtful ones, and opens the way to the next step. Speed is within 2% of
# its best for any factor from 1 to 3.
_STEP_BONUS = 2.0
_SECOND_OPINION = 0.7  # The share of a looked-up guess's variance that a perfect model would gain.


class Pick(NamedTuple):
    """A drafted token, or the root of a draft."""

    spot: Spot
    chance: float = 1.0  # That it and all its ancestors are accepted.
    depth: int = 0
    parent: int = ROOT
    guess: Guess = Guess(-1, 1.0)


class Tip(NamedTuple):
    """A node that the draft model could score next, and the tokens that this should gain."""

    tree: DraftTree
    node: Node
    gain: float


class Growth:
    """Drafts that compete for the same rows: one from each root, within its budget."""

    def __init__(
        self,
        roots: Sequence[Spot],
        budgets: Sequence[int],
        row_prices: Sequence[float],
        style: Style,
    ) -> None:
        self._roots = [Pick(root) for root in roots]
        self._budgets = budgets
        self._row_prices = row_prices
        self._style = style
        self._picks: list[list[Pick]] = []
        self.select()

    @property
    def drafts(self) -> list[Draft]:
        return [
            Draft(
                tuple(pick.guess.token for pick in picks),
                tuple(pick.parent for pick in picks),
                tuple(pick.guess.proposal for pick in picks if pick.guess.proposal),
                looked_up=tuple(at for at, pick in enumerate(picks) if pick.guess.is_looked_up),
            )
            for picks in self._picks
        ]

    def select(self) -> None:
        """Takes the likeliest tokens known so far, while each is above the price of its row."""
        frontier: list[tuple[float, int, int, int, Pick, Guess]] = []
        order = count()

        def offer(owner: int, index: int, parent: Pick) -> None:
            if len(self._picks[owner]) < self._budgets[owner]:
                for guess in parent.spot.guesses(self._style, parent.depth):
                    entry = -parent.chance * guess.chance, next(order), owner, index, parent, guess
                    heapq.heappush(frontier, entry)

        self._picks = [[] for _ in self._roots]
        for owner, root in enumerate(self._roots):
            offer(owner, ROOT, root)
        taken = 0
        while frontier and -frontier[0][0] > self._price_of_row(taken):
            loss, _, owner, index, parent, guess = heapq.heappop(frontier)
            if len(picks := self._picks[owner]) < self._budgets[owner]:
                spot = parent.spot.child(guess.token)
                picks.append(Pick(spot, -loss, parent.depth + 1, index, guess))
                offer(owner, len(picks) - 1, picks[-1])
                taken += 1

    def tips(self) -> list[Tip]:
        weakest = [picks[-1].chance if picks else math.inf for picks in self._picks]
        shared_bar = min(self._price_of_row(sum(map(len, self._picks))), *weakest)
        tips = []
        for root, picks, budget, own_bar in zip(
            self._roots, self._picks, self._budgets, weakest, strict=True
        ):
            bar = shared_bar if len(picks) < budget else own_bar
            tree, reach = root.spot.guide.tree, min(budget, self._style.depth)
            for pick in (root, *picks):
                node = pick.spot.node
                if tree and node and not node.ranking and pick.depth < reach:
                    tips.append(Tip(tree, node, self._gain(pick, bar)))
        return tips

    def _gain(self, pick: Pick, bar: float) -> float:
        """A new token gains its chance, less the price of its row or of what it displaces."""
        hoped = agreement = pick.spot.guide.calibration.agreement.value
        for _, known, *_ in pick.spot.guesses(self._style, pick.depth):
            hoped = max(hoped, known + _SECOND_OPINION * agreement * known * (1 - known))
            bar = max(bar, pick.chance * known)
        return _STEP_BONUS * (pick.chance * hoped - bar)

    def _price_of_row(self, row: int) -> float:
        return self._row_prices[row] if row < len(self._row_prices) else math.inf


def worth_a_step(tips: Sequence[Tip], pass_price: float, row_price: float) -> list[Tip]:
    """The tips that pay for their rows, if between them they pay for the pass too."""
    paying = [tip for tip in tips if tip.gain > row_price]
    return paying if sum(tip.gain - row_price for tip in paying) > pass_price else []


def grow(
    model: DraftModel,
    growths: Sequence[Growth],
    choose: Callable[[list[Tip]], list[Tip]],
    width: int = RANKED_TOKENS,
) -> Work:
    """Grows all the drafts together, by one pass of the model for each step's chosen tips."""
    tried: set[Node] = set()  # A node stays unscored where the model's pages or context run out.

    def next_tips() -> list[Tip]:
        return choose([tip for each in growths for tip in each.tips() if tip.node not in tried])

    tips = next_tips()
    while tips:
        wanted: defaultdict[DraftTree, list[Node]] = defaultdict(list)
        for tree, node, _ in tips:
            wanted[tree].append(node)
            tried.add(node)
        yield from model.score(wanted, width)
        for growth in growths:
            growth.select()
        if tips := next_tips():
            yield
