"""Prompt lookup: suggests what followed the longest earlier match of the end of the text."""

import math
import weakref
from array import array
from collections.abc import Sequence
from functools import reduce

from foredraft._core.ema import Ema
from foredraft._drafters.sources.base import (
    DraftSource,
    SequenceInfo,
    SourceQuery,
    SourceState,
    Suggestion,
    TokenPath,
)
from foredraft._drafters.sources.suffix_index import LookupMatch, SuffixIndex
from foredraft._types.options import MAX_DRAFT_TOKENS

_LONGEST_MATCH = 32  # A longer match is no more reliable.
# A prompt that is in the prefix cache arrives in one commit. It is indexed over several rounds, so
# that it does not stall the other sequences.
_INDEXED_PER_COMMIT = 1024


class IndexPool:
    """Bounds the tokens in a group of indexes. Any thread may call it.

    An index may grow only while it is smaller than the pool's free part. So n long texts get
    about 1 / (n + 1) of the pool each, and some is left for the next.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._sizes: dict[int, int] = {}

    @property
    def used(self) -> int:
        return sum(self._sizes.copy().values())

    def new_index(self) -> SuffixIndex:
        """Its tokens return to the pool when it is garbage collected."""
        index = SuffixIndex()
        self._sizes[id(index)] = 0
        weakref.finalize(index, self._sizes.pop, id(index))
        return index

    def allocate(self, index: SuffixIndex, wanted: int) -> int:
        """Returns how many of the `wanted` further tokens the index may take."""
        granted = max(0, min(wanted, (self.capacity - self.used - len(index)) // 2))
        self._sizes[id(index)] += granted
        return granted


# A worker has a LookupSource for each of its engines, so the bound is on the whole process. The
# memory budget sets the capacity.
INDEX_POOL = IndexPool(1 << 18)


class LookupSource(DraftSource):
    # The features are 1, the log of the match's length, the log of the number of different tokens
    # that have followed it, and how often lookup has recently been right in this sequence.
    prior = (-0.98, 0.68, -1.25, 1.65)
    # These were chosen by speed in replays, with the weights above kept as they are.
    second_opinion_prior = (0.0, 0.3, -0.6)

    def start(self, tokens: Sequence[int], info: SequenceInfo) -> SourceState:
        return _LookupState(tokens, info.sampling.prompt_length)


class _LookupState(SourceState):
    """The index may hold only the start of the text. Matches are then found in that part."""

    def __init__(self, tokens: Sequence[int], prompt_length: int) -> None:
        self._text = array("i")
        self._index = INDEX_POOL.new_index()
        self._prompt_length = prompt_length
        self._hit_rate = Ema(0.3, weight=4, memory=12)
        self._matches: dict[TokenPath, LookupMatch] = {}
        self.commit(tokens)

    def suggest(self, query: SourceQuery) -> list[Suggestion]:
        match = self._match(query.path)
        if not match.length:
            return []
        token, alternatives = self._index.continuation(match)
        strength = math.log(min(match.length, _LONGEST_MATCH))
        features = 1, strength, math.log(alternatives), self._hit_rate.value
        return [Suggestion(token, features, strength)]

    def commit(self, tokens: Sequence[int]) -> None:
        text, index = self._text, self._index
        # The hit rate learns from the output alone, and from at most one round's worth of it.
        first = max(self._prompt_length, len(text), len(text) + len(tokens) - MAX_DRAFT_TOKENS - 1)
        text.extend(tokens)
        first = min(first, len(text))
        wanted = min(len(text) - len(index), _INDEXED_PER_COMMIT)
        end = len(index) + INDEX_POOL.allocate(index, wanted)
        for position in range(first, len(text)):
            match = self._match_before(position, end)
            self._hit_rate.add(match.length > 0 and index.continuation(match)[0] == text[position])
        self._matches = {(): self._match_before(len(text), end)}

    def _match_before(self, position: int, end: int) -> LookupMatch:
        """Indexes the text up to `position`, but not past `end`, and returns that text's match."""
        text, index = self._text, self._index
        for token in text[len(index) : min(position, end)]:
            index.append(token)
        if len(index) == position:
            return index.match
        # The match begins among the unindexed tokens, or continues that of the indexed ones.
        start = max(len(index), position - _LONGEST_MATCH)
        match = index.match if start == len(index) else LookupMatch(0, 0)
        return reduce(index.after, text[start:position], match)

    def _match(self, path: TokenPath) -> LookupMatch:
        if path not in self._matches:
            self._matches[path] = self._index.after(self._match(path[:-1]), path[-1])
        return self._matches[path]
