"""What penalties need to know of a sequence's earlier tokens."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple


class History(NamedTuple):
    """The tokens before one row. The rows of a tree share the arrays, until the next commit."""

    tokens: "array[int]"  # The distinct committed tokens, in increasing order.
    counts: "array[int]"  # How often each is in the output, so 0 if it is only in the prompt.
    path: Sequence[int]  # The drafted tokens that follow. They count as output.


class TokenCounter:
    """Counts a sequence's tokens as it grows, so that no round has to read them all again."""

    def __init__(self, prompt_length: int) -> None:
        self._prompt_length = prompt_length
        self._length = 0
        self._tokens, self._counts = array("i"), array("i")

    def history(self, committed: Sequence[int], path: Sequence[int]) -> History:
        """`committed` must begin with the tokens that were given last time."""
        if len(committed) > self._length:
            self._count(committed)
        return History(self._tokens, self._counts, path)

    def _count(self, committed: Sequence[int]) -> None:
        tokens, counts = self._tokens, self._counts
        # Sorting makes each insertion of a whole prompt an append.
        for token in sorted(set(committed[self._length :])):
            at = bisect_left(tokens, token)
            if at == len(tokens) or tokens[at] != token:
                tokens.insert(at, token)
                counts.insert(at, 0)
        for token in committed[max(self._length, self._prompt_length) :]:
            counts[bisect_left(tokens, token)] += 1
        self._length = len(committed)
