"""Chooses the tokens that a draft with a trimmed vocabulary scores."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from foredraft._core.interfaces import Logits, Network
from foredraft._core.records import ROOT, Verification

RUNNERS_UP = 128  # For each token that the target commits. benchmarks/vocabulary.py shows the gain.


class TrimmedVocabulary:
    """Starts with the lowest ids, which most tokenizers give to their commonest tokens.

    Every token of a prompt or an answer then joins it, and so do the target's runners-up, which
    bring in a language's words before they are needed. The least recently used token makes way.
    """

    def __init__(self, network: Network, size: int) -> None:
        self._network = network
        self._places = OrderedDict((token, token) for token in reversed(range(size)))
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
        for top_k in logits.top_k(rows, RUNNERS_UP, noisy=False):
            self.add(top_k.tokens)

    def apply(self) -> None:
        """Call it before each pass."""
        if self._swaps:
            self._network.swap_tokens(list(self._swaps), list(self._swaps.values()))
            self._swaps = {}
