"""Token Recycling (Luo et al., 2024): suggests what the target has expected after the same token.

Each row of a pass gives the target's likeliest successors of that row's token, even if the token
was rejected. The paper keeps the latest row for each token. A moving average is right more often.
"""

import math
from array import array
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from foredraft._core.interfaces import Logits, Queued
from foredraft._core.records import ROOT, SampleRequest, Sampling, TopK, Verification
from foredraft._drafters.sources.base import (
    DraftSource,
    SequenceInfo,
    SourceQuery,
    SourceState,
    Suggestion,
)

_SUCCESSORS = 8
_BRANCHES = 3
_LEAST_PROBABILITY = 0.04  # A rarer successor is not worth the time that it takes to rate it.
_MEMORY = 10  # In rows, for the moving average.
_ROWS_PER_PASS = 8  # This bounds the cost of a round, however large its batch and its drafts.
# A token takes about 400 bytes, so the shared table takes 7 MB, and a full batch's tables as much.
_SHARED_TOKENS, _SEQUENCE_TOKENS = 1 << 14, 1 << 8


class _Successors(NamedTuple):
    tokens: Sequence[int] = ()  # Likeliest first.
    probabilities: Sequence[float] = ()
    rows: int = 0  # How many have been averaged, up to `_MEMORY`.


class SuccessorTable:
    """Holds the successors of the tokens that were seen most recently."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.entries: dict[int, _Successors] = {}

    def add(self, token: int, best: TopK) -> None:
        old = self.entries.pop(token, _Successors())
        rows = min(old.rows + 1, _MEMORY)
        pairs = zip(old.tokens, old.probabilities, strict=True)
        merged = {successor: probability * (1 - 1 / rows) for successor, probability in pairs}
        weights = [math.exp(score - best.scores[0]) for score in best.scores]
        total = sum(weights) * rows
        for successor, weight in zip(best.tokens, weights, strict=True):
            merged[successor] = merged.get(successor, 0) + weight / total
        kept = sorted(merged.items(), key=itemgetter(1), reverse=True)[:_SUCCESSORS]
        tokens, probabilities = zip(*kept, strict=True)
        self.entries[token] = _Successors(array("i", tokens), array("f", probabilities), rows)
        if len(self.entries) > self._capacity:
            del self.entries[next(iter(self.entries))]


class _RecyclingState(SourceState):
    def __init__(self, table: SuccessorTable, last: int, sampling: Sampling) -> None:
        self.table = table
        self.last = last
        # One position's penalties and mask say nothing of another, so the raw logits are read.
        self.sampling = Sampling(vocabulary=sampling.vocabulary, prompt_length=1)

    def suggest(self, query: SourceQuery) -> list[Suggestion]:
        entry = self.table.entries.get(query.path[-1] if query.path else self.last)
        if entry is None:
            return []
        return [
            Suggestion(token, (1, math.log(probability), 1 / entry.rows), 2 * probability)
            for token, probability in zip(
                entry.tokens[:_BRANCHES], entry.probabilities, strict=False
            )
            if probability > _LEAST_PROBABILITY
        ]

    def commit(self, tokens: Sequence[int]) -> None:
        self.last = tokens[-1] if tokens else self.last


class _ObservedRow(NamedTuple):
    table: SuccessorTable
    token: int
    request: SampleRequest


class RecyclingSource(DraftSource):
    """If it `remembers`, all sequences share one table. Otherwise each has its own."""

    # The features are 1, the log of the successor's probability, and 1 over the rows behind it.
    prior = (0.19, 1.36, -0.93)

    def __init__(self, *, remembers: bool) -> None:
        self._shared = SuccessorTable(_SHARED_TOKENS) if remembers else None
        self._pending: tuple[list[_ObservedRow], Queued[TopK]] | None = None

    def start(self, tokens: Sequence[int], info: SequenceInfo) -> SourceState:
        table = self._shared or SuccessorTable(_SEQUENCE_TOKENS)
        return _RecyclingState(table, tokens[-1], info.sampling)

    def observe(
        self, observed: Sequence[tuple[_RecyclingState, Verification]], logits: Logits
    ) -> None:
        # Rows enter the table a pass late. The calibration has yet to test the table against this
        # pass's tokens, and would find it always right if it held their rows already. By then they
        # have also arrived from the device, so reading them costs no wait.
        pending, self._pending = self._pending, None
        for row, best in zip(pending[0], pending[1](), strict=True) if pending else ():
            if best.tokens and math.isfinite(best.scores[0]):
                row.table.add(row.token, best)
        if rows := _rows_to_read(observed):
            requests = [row.request for row in rows]
            self._pending = rows, logits.queue_top_k(requests, _SUCCESSORS, noisy=False)


def _rows_to_read(observed: Sequence[tuple[_RecyclingState, Verification]]) -> list[_ObservedRow]:
    """Each sequence's share of the rows: its root, its accepted nodes, and then the others."""
    rows = []
    share = max(1, _ROWS_PER_PASS // max(1, len(observed)))
    for state, (_, draft, samples, path) in observed[:_ROWS_PER_PASS]:
        nodes = dict.fromkeys([ROOT, *path, *range(len(draft.tokens))])
        for node in list(nodes)[:share]:
            token = state.last if node == ROOT else draft.tokens[node]
            request = SampleRequest(samples[node + 1].row, state.sampling, 0)
            rows.append(_ObservedRow(state.table, token, request))
    return rows
