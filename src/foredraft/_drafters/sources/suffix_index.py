"""An index that finds the longest earlier occurrence of the end of a text."""

from typing import NamedTuple

# A token adds at most two states. Prose takes about 430 bytes a token, and random bits 650.
INDEX_BYTES_PER_TOKEN = 660


class LookupMatch(NamedTuple):
    """The longest suffix of some text that occurs in the index with a token after it."""

    state: int
    length: int


class SuffixIndex:
    """A suffix automaton (Blumer et al., 1985): appending takes amortised constant time.

    A state stands for the substrings that end at the same positions, and its link for their longest
    suffix that ends elsewhere too. So the last state's link is the longest repeated suffix.
    """

    def __init__(self) -> None:
        # Each state's edges are kept in order of use, since recent text predicts best.
        self._edges: list[dict[int, int]] = [{}]
        self._links = [-1]
        self._lengths = [0]
        self._last = 0

    def __len__(self) -> int:
        return self._lengths[self._last]

    @property
    def match(self) -> LookupMatch:
        """The match for the indexed text itself."""
        state = max(self._links[self._last], 0)
        return LookupMatch(state, self._lengths[state])

    def after(self, match: LookupMatch, token: int) -> LookupMatch:
        """The match once `token` is added to a text, which need not be indexed."""
        state, length = match
        while token not in self._edges[state]:
            if state == 0:
                return LookupMatch(0, 0)
            state = self._links[state]
            length = self._lengths[state]
        state = self._edges[state][token]
        # Nothing follows a match at the very end of the text, so it falls back to the text's own.
        return self.match if state == self._last else LookupMatch(state, length + 1)

    def continuation(self, match: LookupMatch) -> tuple[int, int]:
        """The token that last followed a match, and how many different ones have."""
        edges = self._edges[match.state]
        return next(reversed(edges)), len(edges)

    def append(self, token: int) -> None:
        edges, links = self._edges, self._links
        state, self._last = self._last, self._add_state({}, 0, self._lengths[self._last] + 1)
        while state >= 0 and token not in edges[state]:
            edges[state][token] = self._last
            state = links[state]
        if state >= 0:
            edges[state][token] = edges[state].pop(token)
            links[self._last] = self._repeated_state(state, token)

    def _repeated_state(self, state: int, token: int) -> int:
        edges, links = self._edges, self._links
        target, length = edges[state][token], self._lengths[state] + 1
        if self._lengths[target] == length:
            return target
        # Only the target's shorter substrings end here, so they get a state of their own.
        split = self._add_state(dict(edges[target]), links[target], length)
        links[target] = split
        while state >= 0 and edges[state].get(token) == target:
            edges[state][token] = split
            state = links[state]
        return split

    def _add_state(self, edges: dict[int, int], link: int, length: int) -> int:
        self._edges.append(edges)
        self._links.append(link)
        self._lengths.append(length)
        return len(self._edges) - 1
