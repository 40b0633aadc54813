"""Drafts with no model, by copying what followed the longest earlier match of the text's end."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from foredraft._core.records import Context, Draft


class Match(NamedTuple):
    length: int
    end: int  # The position after the earlier occurrence.


class SuffixIndex:
    """A suffix automaton (Blumer et al., 1985): a token costs constant time, amortised.

    A state stands for the substrings that end at the same positions, and its link for their longest
    suffix that ends elsewhere too. So the last state's link is the longest repeated suffix.
    """

    def __init__(self) -> None:
        self.size = 0
        self._edges: list[dict[int, int]] = [{}]
        self._links = [-1]
        self._lengths = [0]
        self._ends = [0]  # Where a state's substrings ended when it was last matched.
        self._last = 0
        self.match = Match(0, 0)

    def append(self, token: int) -> None:
        edges, links = self._edges, self._links
        self.size += 1
        state, self._last = self._last, self._add_state({}, 0, self.size, self.size)
        while state >= 0 and token not in edges[state]:
            edges[state][token] = self._last
            state = links[state]
        repeated = links[self._last] = self._repeated_state(state, token) if state >= 0 else 0
        self.match = Match(self._lengths[repeated], self._ends[repeated])
        self._ends[repeated] = self.size  # Recent text predicts better than old text.

    def _repeated_state(self, state: int, token: int) -> int:
        edges, links = self._edges, self._links
        target, length = edges[state][token], self._lengths[state] + 1
        if self._lengths[target] == length:
            return target
        # Only the target's shorter substrings end here, so they get a state of their own.
        split = self._add_state(dict(edges[target]), links[target], length, self._ends[target])
        links[target] = split
        while state >= 0 and edges[state].get(token) == target:
            edges[state][token] = split
            state = links[state]
        return split

    def _add_state(self, edges: dict[int, int], link: int, length: int, end: int) -> int:
        self._edges.append(edges)
        self._links.append(link)
        self._lengths.append(length)
        self._ends.append(end)
        return len(self._edges) - 1


class LookupDrafter:
    def __init__(self, *, fixed_length: bool) -> None:
        self._fixed_length = fixed_length
        self._indexes: defaultdict[int, SuffixIndex] = defaultdict(SuffixIndex)

    def propose(self, contexts: Sequence[Context]) -> list[Draft]:
        return [self._draft(context) for context in contexts]

    def release(self, sequence: int) -> None:
        self._indexes.pop(sequence, None)

    def close(self) -> None:
        self._indexes.clear()

    def _draft(self, context: Context) -> Draft:
        index, tokens = self._indexes[context.sequence], context.tokens
        for token in tokens[index.size :]:
            index.append(token)
        length, end = index.match
        if not length:
            return Draft()
        # A longer match is likelier to go on.
        count = context.budget if self._fixed_length else min(context.budget, length + 1)
        # A copy that reaches the end of the text carries on from its own start, as a loop would.
        period = len(tokens) - end
        return Draft.chain([tokens[end + step % period] for step in range(count)])
