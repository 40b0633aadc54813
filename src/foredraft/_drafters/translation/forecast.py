"""Turns a draft model's tree into probabilities of the target's next token.

The two models have only bytes in common. Take a text that ends with a whole target token. The draft
model can continue it in two ways: with a token after those that spell it, or with a longer token in
place of the last few, as " Hawaiian" continues " Hawai". Each such continuation has the probability
of its draft tokens. Those that would have changed the target's last token are ruled out.

A continuation's probability goes to the first target token of its bytes. While a longer target
token could still begin with them, and the model has scored the continuation, it is divided among
the draft tokens that follow. So "1" gives its probability to "120" as the model runs "1" and "2".
"""

from collections import defaultdict
from collections.abc import Sequence

from foredraft._drafters.translation.pair import TokenizerPair
from foredraft._drafters.tree import Node

# A pass is needed if the nodes that the model has not scored hold this share of the probability.
_UNSCORED_SHARE = 0.3
_NEGLIGIBLE = 0.01  # A smaller probability is not worth the time to move it to a longer token.
# A token outside a node's top-k gets this share of the probability of the last one inside.
_UNLISTED_SHARE = 0.2

# Draft tokens after one node: each with the text that it adds to the target's, and its weight.
_Continuations = list[tuple[int, bytes, float]]


class Forecast:
    """The target's next token after one text. It is valid until it `is_stale`."""

    def __init__(self, pair: TokenizerPair, ends: Sequence[Node], last_token: int) -> None:
        """`ends` are up to two nodes that spell the text, whose last token is `last_token`."""
        self.ends = ends
        self.probabilities: dict[int, float] = defaultdict(float)
        # Unscored continuations whose target tokens may get longer, with text and probability.
        self._unfinished: dict[Node, tuple[bytes, float]] = {}
        self._pair = pair
        self._last_token = last_token
        self._unscored: dict[Node, float] = {}  # Where a spelling ends early, with its weight.
        found = self._continuations() if ends else {}
        unscored = sum(self._unscored.values())
        total = unscored + sum([weight for some in found.values() for _, _, weight in some])
        self.needs_pass = unscored > _UNSCORED_SHARE * total
        if total and not self.needs_pass:
            for node, some in found.items():
                self._spread(node, some, 1 / total)

    def is_stale(self) -> bool:
        """Whether the model has since scored a node that changes it."""
        for node in self._unscored:
            if node.is_scored:
                return True
        for node in [node for node in self._unfinished if node.is_scored]:
            text, probability = self._unfinished[node]
            if probability * sum(share for _, _, share in self._longer(node, text)) > _NEGLIGIBLE:
                return True
            del self._unfinished[node]
        return False

    def _continuations(self) -> dict[Node, _Continuations]:
        found: dict[Node, _Continuations] = {}
        for chain in self._last_nodes():
            weight = 1.0
            for depth, node in enumerate(chain):
                if not node.is_scored:
                    self._unscored[node] = weight
                    break
                rest = [each.token for each in chain[depth + 1 :]]
                if node not in found:
                    found[node] = self._continuations_at(node, self._pair.draft_text(rest), weight)
                if rest:
                    listed = node.confidences
                    weight *= listed.get(rest[0]) or _UNLISTED_SHARE * min(
                        listed.values(), default=0
                    )
        return found

    def _last_nodes(self) -> list[list[Node]]:
        """For each end, the nodes down to it from the first at which a continuation can branch."""
        chains = [[end] for end in self.ends]
        while chains[0][0] is not chains[-1][0]:
            deepest = max(chains, key=lambda chain: chain[0].position)
            assert deepest[0].parent
            deepest.insert(0, deepest[0].parent)
        draft, first = self._pair.draft, chains[0][0]
        rest = self._pair.draft_text([node.token for node in chains[0][1:]])
        while first.parent and draft.next_bytes(rest := draft.pieces[first.token] + rest):
            first = first.parent
            for chain in chains:
                chain.insert(0, first)
        return chains

    def _continuations_at(self, node: Node, rest: bytes, weight: float) -> _Continuations:
        """The tokens after `node` that go beyond `rest`, which is the text that follows it."""
        pieces, target = self._pair.draft.pieces, self._pair.target
        last = self._pair.target_text([self._last_token])
        joining = target.next_bytes(last) if last else b""
        found = []
        for token, confidence in node.confidences.items():
            if not (piece := pieces[token]).startswith(rest):
                continue
            if text := piece[len(rest) :]:
                if text[0] not in joining or target.first_token(last + text) == self._last_token:
                    found.append((token, text, weight * confidence))
            elif not rest:  # A special token has no text, but its weight counts against the others.
                found.append((token, text, weight * confidence))
        return found

    def _longer(self, node: Node, text: bytes) -> _Continuations:
        """The tokens after `node` with which a longer target token than `text` may begin."""
        pieces, joining = self._pair.draft.pieces, self._pair.target.next_bytes(text)
        return [
            (token, text + piece, confidence)
            for token, confidence in node.confidences.items()
            if (piece := pieces[token]) and piece[0] in joining
        ]

    def _spread(self, parent: Node, continuations: _Continuations, scale: float) -> None:
        """Adds each continuation's probability to the target tokens with which it may begin."""
        target = self._pair.target
        for token, text, weight in continuations:
            probability = weight * scale
            if probability > _NEGLIGIBLE and text and target.next_bytes(text):
                if (node := parent.child(token)).is_scored:
                    longer = self._longer(node, text)
                    self._spread(node, longer, probability)
                    probability *= 1 - sum([share for _, _, share in longer])
                else:
                    self._unfinished[node] = text, probability
            if probability > 0 and (first := target.first_token(text)) is not None:
                self.probabilities[first] += probability
