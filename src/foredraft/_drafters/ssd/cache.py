"""One sequence's speculation cache, as the worker builds it during one round.

The draft model can run three kinds of path, and all three compete for the rows of each pass:

    a node of the draft being verified   This shows which outcomes may end there.
    a guessed outcome                    This opens an entry, whose draft starts after the outcome.
    a node of an entry's draft           This makes that draft deeper or wider.

A row's gain is in tokens, times the chance that the round ends where the row is of use.
"""

import heapq
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from foredraft._core.records import ROOT, Draft
from foredraft._drafters.builder import FrontierNode, TreeBuilder
from foredraft._drafters.sources.base import ModelState, TokenPath
from foredraft._drafters.ssd import wire
from foredraft._drafters.ssd.outcomes import RoundEnd, round_ends
from foredraft._drafters.state import DraftCursor, DraftState, TreeConfig
from foredraft._types.options import MAX_OUTCOMES

LEAST_GAIN = 0.001  # A row that gains fewer tokens is not worth the worker's bookkeeping.
_LEAST_PASS_PRICE = 0.3  # Even where passes are cheap, a hit saves a round trip.
_ROOT_GAIN = 1.4  # What the tree builder usually expects from running the root of a draft.


class CacheRow(NamedTuple):
    """A path that the draft model could run next."""

    gain: float
    cache: "SpeculationCache"
    path: TokenPath
    outcome: wire.Outcome | None  # None for a node of the draft being verified.


@dataclass
class CacheEntry:
    chance: float  # That the round has this outcome.
    builder: TreeBuilder
    frontier: list[FrontierNode] = field(default_factory=list)
    rows: list[CacheRow] = field(default_factory=list)
    is_sent: bool = False  # Whether `sent` is up to date.
    sent: wire.WireDraft | None = None


class SpeculationCache:
    def __init__(
        self,
        state: DraftState,
        draft: Draft,
        config: TreeConfig,
        new_builder: Callable[[wire.Outcome, float], TreeBuilder],
        pass_price: float,
    ) -> None:
        """`new_builder` takes an outcome and its chance.

        One pass just in time could run an entry's whole frontier. So running that ahead gains at
        most `pass_price`, the price of waiting for such a pass.
        """
        assert state.model
        self.model: ModelState = state.model
        self.paths = [tuple(draft.path_to(node)) for node in range(ROOT, len(draft.tokens))]
        self.ends: list[RoundEnd] = []  # One for each path.
        self.entries: dict[wire.Outcome, CacheEntry] = {}
        self._state, self._draft, self._config = state, draft, config
        self._new_builder = new_builder
        self._largest_gain = max(pass_price, _LEAST_PASS_PRICE)
        self._known: dict[TokenPath, Mapping[int, float]] = {}
        self._guesses: list[CacheRow] = []  # Unscored nodes and unopened outcomes, best first.
        self._chances: dict[wire.Outcome, float] = {}

    def find_ends(self) -> None:
        """Works out how the round may end, from what the model has run so far."""
        drafted: list[list[int]] = [[] for _ in self.paths]
        for token, parent in zip(self._draft.tokens, self._draft.parents, strict=True):
            drafted[parent + 1].append(token)
        self.ends = round_ends(self._draft, list(map(self._next_tokens, self.paths, drafted)))

    def guess(self) -> None:
        """Offers rows for the likely outcomes, and for the nodes whose outcomes are not known."""
        self.find_ends()
        reached = [end.chance for end in self.ends]
        for node, parent in reversed(list(enumerate(self._draft.parents))):
            reached[parent + 1] += reached[node + 1]
        gain = min(_ROOT_GAIN, self._largest_gain)
        self._guesses = []
        for end, chance in zip(self.ends, reached, strict=True):
            if self.model.needs_pass(end.path):
                self._guesses.append(CacheRow(chance * gain, self, end.path, None))
            for bonus, share in end.bonuses.items():
                if (chance := end.chance * share) * gain > LEAST_GAIN:
                    outcome = (*end.path, bonus)
                    self._chances[outcome] = chance
                    if outcome not in self.entries:
                        self._guesses.append(CacheRow(chance * gain, self, outcome, outcome))
        self._guesses.sort(key=attrgetter("gain"), reverse=True)

    def open(self, outcome: wire.Outcome, chance: float) -> None:
        self.entries[outcome] = CacheEntry(chance, self._new_builder(outcome, chance))
        self._refresh(outcome)

    def open_likeliest(self, count: int) -> None:
        """Opens entries without waiting for a pass, so that even a short window has some."""
        for outcome in heapq.nlargest(count, self._chances, key=self._chances.__getitem__):
            self.open(outcome, self._chances[outcome])
        self._drop_opened_guesses()

    def rows(self) -> list[CacheRow]:
        guesses = self._guesses[: MAX_OUTCOMES - len(self.entries)]
        return guesses + [row for entry in self.entries.values() for row in entry.rows]

    def update(self, ran: Sequence[CacheRow]) -> None:
        """Takes in what the model found for these rows."""
        outcomes = dict.fromkeys(row.outcome for row in ran)
        for outcome in filter(None, outcomes):
            if outcome in self.entries:
                self.entries[outcome].builder.select()
                self._refresh(outcome)
            else:
                self.open(outcome, self._chances[outcome])
        if None in outcomes:
            self.guess()
        else:
            self._drop_opened_guesses()

    def _drop_opened_guesses(self) -> None:
        self._guesses = [row for row in self._guesses if row.outcome not in self.entries]

    def _refresh(self, outcome: wire.Outcome) -> None:
        entry = self.entries[outcome]
        entry.chance = self._chances.get(outcome, entry.chance)
        entry.frontier, entry.is_sent = entry.builder.frontier(), False
        total = sum(node.gain for node in entry.frontier if node.gain > 0)
        weight = entry.chance / max(total / self._largest_gain, 1)
        entry.rows = [
            CacheRow(gain, self, node.path, outcome)
            for node in entry.frontier
            if (gain := weight * node.gain) > LEAST_GAIN
        ]

    def _next_tokens(self, path: TokenPath, drafted: list[int]) -> Mapping[int, float]:
        if path in self._known:
            return self._known[path]
        by_model, by_all = self.model.next_tokens(path), self._rated_by_all(path)
        if by_model is None:
            prior = self._state.sources.agreement.value / max(len(drafted), 1)
            return _at_most_one({token: by_all.get(token, prior) for token in drafted})
        if by_all:
            # The model's other tokens share the probability that is left.
            others = {token: share for token, share in by_model.items() if token not in by_all}
            scale = min(max(1 - sum(by_all.values()), 0.02) / (sum(others.values()) or 1), 1)
            merged = by_all | {token: share * scale for token, share in others.items()}
            by_model = _at_most_one(dict(sorted(merged.items(), key=lambda each: -each[1])))
        if not self.model.needs_pass(path):
            self._known[path] = by_model
        return by_model

    def _rated_by_all(self, path: TokenPath) -> dict[int, float]:
        """The calibrated chances, if other sources have a say beside the model."""
        if len(self._state.states) == 1:
            return {}
        candidates = DraftCursor(self._state, path).candidates(self._config, 0)
        return {each.token: each.chance for each in candidates}


def _at_most_one(chances: dict[int, float]) -> dict[int, float]:
    """Each chance is calibrated alone, so together they can exceed 1."""
    total = sum(chances.values())
    return {token: each / total for token, each in chances.items()} if total > 1 else chances
