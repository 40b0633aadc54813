"""What the source knows of the two tokenizers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._drafters.translation.prompt import (
    REASONING_TAG,
    TurnTranslation,
    reasoning_examples,
)
from foredraft._text.token_bytes import TokenBytes
from foredraft._text.token_splitter import TokenSplitter
from foredraft._text.tokenizer import Tokenizer
from foredraft._text.tokenizer_description import TokenizerDescription
from foredraft._text.turn_markers import TurnMarkers


@dataclass(frozen=True)
class TokenizerPair:
    target: TokenSplitter
    draft: TokenSplitter
    encoder: TokenBytes  # The draft model's own tokenizer.
    first_token: int  # The token with which the draft model's texts begin.
    turns: TurnTranslation
    turns_with_examples: TurnTranslation  # The same, unless the target reasons.

    @classmethod
    def of(
        cls, target: TokenizerDescription, draft_tokenizer: Tokenizer, draft_checkpoint: Checkpoint
    ) -> Self:
        vocabulary = draft_checkpoint.config.vocabulary
        encoder = TokenBytes(draft_tokenizer, vocabulary)
        pieces, target_pieces = encoder.pieces(), target.pieces()
        markers, bos = TurnMarkers.of(draft_tokenizer), draft_tokenizer.bos_token
        examples = reasoning_examples(markers, encoder) if REASONING_TAG in target_pieces else ()
        return cls(
            TokenSplitter(target_pieces, target.detached_whitespace),
            TokenSplitter(pieces + [b""] * (vocabulary - len(pieces))),
            encoder,
            min(draft_checkpoint.end_tokens, default=0) if bos is None else bos,
            TurnTranslation.of(target.turns, markers),
            TurnTranslation.of(target.turns, markers, examples),
        )

    def target_text(self, tokens: Sequence[int]) -> bytes:
        pieces = self.target.pieces
        return b"".join([pieces[token] for token in tokens if token < len(pieces)])

    def draft_text(self, tokens: Sequence[int]) -> bytes:
        return b"".join([self.draft.pieces[token] for token in tokens])
