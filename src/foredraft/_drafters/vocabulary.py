"""Chooses the tokens that a draft with a trimmed vocabulary scores."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from foredraft._core.interfaces import Logits, Network, Queued
from foredraft._core.records import ROOT, TopK, Verification
from foredraft._drafters.tree import TokenTree

RUNNERS_UP = 128  # For each token that the target commits. benchmarks/vocabulary.py shows the gain.


class TrimmedVocabulary:
    """Starts with the lowest ids, which most tokenizers give to their commonest tokens.

    Every token that the draft reads then joins it, and so do the target's runners-up, which bring
    in a language's words before they are needed. The least recently used token makes way.
    """

    def __init__(self, network: Network, size: int, *, is_late: bool = False) -> None:
        """If it `is_late`, runners-up join after the target's next pass, and so cost no wait."""
        self._network = network
        self._is_late = is_late
        self._runners_up: Queued[TopK] | None = None
        self._places = _lowest_ids(size)
        self._private: list[TokenTree] = []
        self._swaps: dict[int, int] = {}  # The new token for each place, until the next pass.

    def __contains__(self, token: int) -> bool:
        return token in self._places

    def add(self, tokens: Iterable[int]) -> None:
        places = self._places
        for token in tokens:
            if token in places:
                places.move_to_end(token)
            elif token < self._network.vocabulary:
                places[token] = place = places.popitem(last=False)[1]
                self._swaps[place] = token

    def add_runners_up(self, verifications: Sequence[Verification], logits: Logits) -> None:
        rows = [each.samples[node + 1] for each in verifications for node in (ROOT, *each.path)]
        queued: Queued[TopK] | None = logits.queue_top_k(rows, RUNNERS_UP, noisy=False)
        if self._is_late:
            queued, self._runners_up = self._runners_up, queued
        for top_k in queued() if queued else ():
            self.add(top_k.tokens)

    def forget_after(self, tree: TokenTree) -> None:
        """Once this tree is freed, nothing that it brought in may show in a later draft."""
        self._restart_if_needed()
        self._private.append(tree)

    def apply(self) -> None:
        """Gives the network the tokens that have joined. It must be called before each pass."""
        self._restart_if_needed()
        if self._swaps:
            self._network.swap_tokens(list(self._swaps), list(self._swaps.values()))
            self._swaps = {}

    def _restart_if_needed(self) -> None:
        if any(tree.is_freed for tree in self._private):
            self._swaps |= {place: place for token, place in self._places.items() if token != place}
            self._places, self._runners_up = _lowest_ids(len(self._places)), None
            self._private = [tree for tree in self._private if not tree.is_freed]
            for tree in self._private:
                self.add(dict.fromkeys(tree.tokens))


def _lowest_ids(size: int) -> OrderedDict[int, int]:
    """Each token's place, with the token that should make way first at the front."""
    return OrderedDict((token, token) for token in reversed(range(size)))
