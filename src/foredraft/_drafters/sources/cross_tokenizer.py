"""Suggests tokens from a draft model that has another tokenizer than the target.

The two models have only bytes in common. The draft model reads the sequence's bytes in its own
tokens, and continues them greedily. That continuation is encoded with the target's tokenizer, and
the first of those tokens is the suggestion. One target token may span several draft tokens, or end
inside one.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._core.records import Sampling
from foredraft._drafters.draft_model import DEFAULT_TOP_K, DraftModel
from foredraft._drafters.sources.base import (
    Features,
    SequenceInfo,
    SourceQuery,
    Suggestion,
    TokenPath,
    Work,
)
from foredraft._drafters.sources.model import (
    DraftModelSource,
    DraftModelState,
    confidence_features,
)
from foredraft._drafters.tree import DraftTree, Node
from foredraft._text.token_bytes import TokenBytes
from foredraft._text.tokenizer import Tokenizer
from foredraft._text.tokenizer_description import TokenizerDescription

# The text that follows can change how the last few tokens are split, so they are not committed.
_TAIL_TOKENS = 2
# This many draft tokens decide the next target token, which hardly ever spans more.
_LOOKAHEAD = 6


class _LongestMatch:
    """Splits bytes into the longest tokens that match."""

    def __init__(self, pieces: list[bytes]) -> None:
        self._pieces = pieces
        self._ids = {piece: token for token, piece in enumerate(pieces)}

    def decode(self, tokens: Sequence[int]) -> bytes:
        return b"".join(self._pieces[token] for token in tokens if token < len(self._pieces))

    def encode(self, text: bytes) -> list[int]:
        """Gives the first token only."""
        ends = (end for end in range(len(text), 0, -1) if text[:end] in self._ids)
        return [self._ids[text[:end]] for end in islice(ends, 1)]


class TokenizerPair(NamedTuple):
    target: _LongestMatch
    draft: TokenBytes
    first_token: int  # The token with which the draft model's texts begin.

    @classmethod
    def of(
        cls, target: TokenizerDescription, draft_tokenizer: Tokenizer, draft_checkpoint: Checkpoint
    ) -> "TokenizerPair":
        return cls(
            _LongestMatch(target.pieces()),
            TokenBytes(draft_tokenizer, draft_checkpoint.config.vocabulary),
            draft_tokenizer.bos_token or min(draft_checkpoint.end_tokens, default=0),
        )


class CrossTokenizerSource(DraftModelSource):
    prior = (-0.3, 0.8)
    prior_agreement = 0.5

    def __init__(self, model: DraftModel, pair: TokenizerPair, top_k: int = DEFAULT_TOP_K) -> None:
        super().__init__(model, top_k=top_k)
        self._tokenizers = pair

    def start(self, tokens: Sequence[int], info: SequenceInfo) -> DraftModelState:
        # The request's noise, penalties and masks are all by the target's ids, so none applies.
        greedy = Sampling(vocabulary=self._tokenizers.draft.size, prompt_length=1)
        tree = self.model.new_tree([self._tokenizers.first_token], greedy)
        state = _CrossTokenizerState(tree, self._tokenizers)
        state.commit(tokens)
        return state

    def run(self, paths: Mapping[DraftModelState, Sequence[TokenPath]]) -> Work:
        for state, some in paths.items():
            assert isinstance(state, _CrossTokenizerState)
            for path in some:
                state.revise_above(path)
        return super().run(paths)


class _Alignment(NamedTuple):
    """Where a path of target tokens ends in the draft model's tree."""

    node: Node
    surplus: bytes = b""  # The end of that node's token, if the path ends inside it.


class _DraftPiece(NamedTuple):
    """The bytes of one of the draft model's tokens, or the end of them."""

    text: bytes
    confidence: float
    node: Node


class _CrossTokenizerState(DraftModelState):
    def __init__(self, tree: DraftTree, tokenizers: TokenizerPair) -> None:
        super().__init__(tree)
        self._target, self._draft = tokenizers.target, tokenizers.draft
        self._tail = b""  # The committed text after the tree's root.
        self._alignments: dict[TokenPath, _Alignment] = {}
        self._revisions: Counter[Node] = Counter()

    def commit(self, tokens: Sequence[int]) -> None:
        self._tail += self._target.decode(tokens)
        encoded = self._draft.encode(self._tail)
        if settled := encoded[:-_TAIL_TOKENS]:
            self.tree.commit(settled)
            self._tail = self._draft.decode(encoded[-_TAIL_TOKENS:])
        self._alignments, self._revisions = {}, Counter()

    def node(self, path: TokenPath) -> Node:
        return self._align(path).node

    def suggest(self, query: SourceQuery) -> list[Suggestion]:
        node, surplus = self._align(query.path)
        firsts = [_DraftPiece(surplus, 1.0, node)] if surplus else self._next_pieces(node)
        confidences: dict[int, float] = {}
        for first in islice(firsts, query.branches):
            if found := self._first_target_token(first):
                token, confidence, alignment = found
                confidences[token] = confidences.get(token, 0) + confidence
                self._alignments.setdefault((*query.path, token), alignment)
        return [Suggestion(token, confidence_features(c)) for token, c in confidences.items()]

    def features_of(self, path: TokenPath, token: int) -> Features | None:
        """The model's confidences are in its own tokens, so it cannot rate one of the target's."""
        return None

    def revision(self, path: TokenPath) -> int:
        return self._revisions[self.node(path)]

    def revise_above(self, path: TokenPath) -> None:
        """Marks the nodes whose continuations get longer when the model runs `path`.

        A longer continuation can begin with another target token.
        """
        nodes = [self.tree.root, *self.node(path).path()]
        scored = sum(node.is_scored for node in nodes)
        self._revisions.update(nodes[max(0, scored - _LOOKAHEAD) :])

    def _next_pieces(self, node: Node) -> Iterator[_DraftPiece]:
        """The draft tokens that may follow a node, best first."""
        if node.is_scored:
            for token, confidence in node.confidences.items():
                yield _DraftPiece(self._draft.decode([token]), confidence, node.child(token))

    def _first_target_token(self, first: _DraftPiece) -> tuple[int, float, _Alignment] | None:
        """Continues `first` with the model's best tokens, and returns the first target token.

        The token's confidence is the product of those of the pieces that it overlaps.
        """
        pieces = [first]
        while len(pieces) < _LOOKAHEAD and pieces[-1].text:
            if not (best := next(self._next_pieces(pieces[-1].node), None)):
                break
            pieces.append(best)
        tokens = self._target.encode(b"".join(piece.text for piece in pieces))
        if not tokens:
            return None
        size, covered, confidence = len(self._target.decode(tokens[:1])), b"", 1.0
        for piece in pieces:
            covered += piece.text
            confidence *= piece.confidence
            if len(covered) >= size:
                return tokens[0], confidence, _Alignment(piece.node, covered[size:])
        return None

    def _align(self, path: TokenPath) -> _Alignment:
        """`suggest` records the paths that it leads to. Any other is encoded from its bytes."""
        if path not in self._alignments:
            tokens = self._draft.encode(self._tail + self._target.decode(path))
            self._alignments[path] = _Alignment(self.tree.root.descendant(tokens))
        return self._alignments[path]
