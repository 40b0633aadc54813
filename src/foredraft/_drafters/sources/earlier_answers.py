"""Lookup over earlier answers, as in suffix decoding (Oliaro et al., 2024).

An index can only grow. So there are two: answers go into the newer, and when that is full, it
replaces the older. A sequence holds neither between its calls, so a dropped index is freed at once.
"""

import math
from array import array
from collections import deque
from collections.abc import Sequence
from functools import reduce

from foredraft._core.ema import Ema
from foredraft._drafters.sources import lookup
from foredraft._drafters.sources.base import (
    DraftSource,
    SequenceInfo,
    SourceQuery,
    SourceState,
    Suggestion,
    TokenPath,
)
from foredraft._drafters.sources.suffix_index import LookupMatch, SuffixIndex

_SHORTEST_MATCH, _LONGEST_MATCH = 2, 32
_POOL_SHARE = 8  # Each of the two indexes takes at most an eighth of the pool.
_INDEXED_PER_COMMIT = 256  # A long answer is indexed over several rounds, so it stalls nobody.
_END = -1  # Follows each answer, so that no match runs on into the next.


class EarlierAnswersSource(DraftSource):
    # The features are lookup's.
    prior = (-2.93, 0.62, -0.41, 2.27)
    second_opinion_prior = (0.52, 1.3, 0.13)

    def __init__(self, most_tokens: int | None = None) -> None:
        self._most_tokens = most_tokens
        self.indexes: list[SuffixIndex] = []  # The newer is first.
        self.revision = 0  # It changes with the indexes, whose earlier matches are then stale.
        self._unindexed: deque[int] = deque()

    def start(self, tokens: Sequence[int], info: SequenceInfo) -> SourceState:
        return _EarlierAnswersState(self, tokens, info.sampling.prompt_length)

    def remember(self, answer: Sequence[int]) -> None:
        """If the indexing has fallen a whole index behind, the rest of the answer is dropped."""
        if (room := self._index_capacity - len(self._unindexed)) > 0:
            self._unindexed += [*answer[:room], _END]

    def index_some(self) -> None:
        if not self._unindexed:
            return
        self.revision += 1
        if not self.indexes or len(self.indexes[0]) >= self._index_capacity:
            self.indexes = [lookup.INDEX_POOL.new_index(), *self.indexes[:1]]
        index = self.indexes[0]
        wanted = min(len(self._unindexed), _INDEXED_PER_COMMIT, self._index_capacity - len(index))
        for _ in range(lookup.INDEX_POOL.allocate(index, wanted)):
            index.append(self._unindexed.popleft())

    @property
    def _index_capacity(self) -> int:
        share = lookup.INDEX_POOL.capacity // _POOL_SHARE
        return min(share, self._most_tokens // 2) if self._most_tokens else share


class _EarlierAnswersState(SourceState):
    def __init__(
        self, source: EarlierAnswersSource, tokens: Sequence[int], prompt_length: int
    ) -> None:
        self._source = source
        self._prompt_left = prompt_length
        self._recent: deque[int] = deque(maxlen=_LONGEST_MATCH)
        self._answer = array("i")
        self._hit_rate = Ema(0.2, weight=4, memory=12)
        self._revision = -1
        self._matches: dict[TokenPath, list[LookupMatch]] = {}  # One match for each index.
        self.commit(tokens)

    def suggest(self, query: SourceQuery) -> list[Suggestion]:
        best, best_index = LookupMatch(0, _SHORTEST_MATCH - 1), None
        for index, match in zip(self._source.indexes, self._match(query.path), strict=True):
            if match.length > best.length:
                best, best_index = match, index
        if best_index is None:
            return []
        token, alternatives = best_index.continuation(best)
        if token == _END:
            return []
        strength = math.log(min(best.length, _LONGEST_MATCH))
        features = 1, strength, math.log(alternatives), self._hit_rate.value
        return [Suggestion(token, features, strength)]

    def commit(self, tokens: Sequence[int]) -> None:
        if self._prompt_left:
            self._recent += tokens[
                max(0, min(self._prompt_left, len(tokens)) - _LONGEST_MATCH) : self._prompt_left
            ]
            self._revision = -1
        for token in tokens[self._prompt_left :]:
            self._hit_rate.add(any(each.token == token for each in self.suggest(SourceQuery(()))))
            self._matches = {(): self._match((token,))}
            self._recent.append(token)
            self._answer.append(token)
        self._prompt_left = max(0, self._prompt_left - len(tokens))
        self._source.index_some()

    def free(self) -> None:
        answer, self._answer = self._answer, array("i")
        if answer:
            self._source.remember(answer)

    def _match(self, path: TokenPath) -> list[LookupMatch]:
        indexes = self._source.indexes
        if self._revision != self._source.revision:
            self._revision = self._source.revision
            self._matches = {
                (): [reduce(index.after, self._recent, LookupMatch(0, 0)) for index in indexes]
            }
        if path not in self._matches:
            pairs = zip(indexes, self._match(path[:-1]), strict=True)
            self._matches[path] = [index.after(match, path[-1]) for index, match in pairs]
        return self._matches[path]
