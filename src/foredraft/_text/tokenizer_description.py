"""A tokenizer as plain data, for drafting with a model that has another one.

A worker gets it from a peer. So it holds no regular expression or template that would have to be
run, and every field is bounded.
"""

from itertools import accumulate, pairwise
from typing import Annotated, Self

from msgspec import Meta, Struct, field

from foredraft._text.token_bytes import TokenBytes
from foredraft._text.tokenizer import Tokenizer
from foredraft._text.turn_markers import TurnMarkers

_MAX_TOKENS = 1 << 20
_MAX_TEXT_BYTES = 12 << 20
_LONGEST_TOKEN = 255
_WHITESPACE = b" \t\n"


class TokenizerDescription(Struct, frozen=True, forbid_unknown_fields=True):
    """It is sent to workers, so its fields are part of the wire format."""

    text: Annotated[bytes, Meta(max_length=_MAX_TEXT_BYTES)]  # All tokens' bytes, in order of id.
    lengths: Annotated[bytes, Meta(min_length=1, max_length=_MAX_TOKENS)]  # One for each token.
    # A run of whitespace before a word loses its last character, if that is one of these.
    detached_whitespace: Annotated[bytes, Meta(max_length=len(_WHITESPACE))] = b""
    turns: TurnMarkers = field(default_factory=TurnMarkers)

    def __post_init__(self) -> None:
        if sum(self.lengths) != len(self.text):
            raise ValueError("the tokens' lengths do not add up to their text")

    @classmethod
    def of(cls, tokenizer: Tokenizer, vocabulary: int) -> Self:
        """`vocabulary` is the number of token ids that the model has."""
        table = TokenBytes(tokenizer, vocabulary)
        pieces = table.pieces()
        # The table hides all added tokens, but those such as <think> are part of the text.
        for text, token in tokenizer.added_tokens.items():
            if text not in tokenizer.special_tokens and token < len(pieces):
                pieces[token] = pieces[token] or text.encode()
        pieces = [piece if len(piece) <= _LONGEST_TOKEN else b"" for piece in pieces]
        detached = bytes(byte for byte in _WHITESPACE if _is_detached(table, bytes([byte])))
        return cls(b"".join(pieces), bytes(map(len, pieces)), detached, TurnMarkers.of(tokenizer))

    def pieces(self) -> list[bytes]:
        """The bytes of each token."""
        offsets = accumulate(self.lengths, initial=0)
        return [self.text[start:end] for start, end in pairwise(offsets)]


def _is_detached(table: TokenBytes, character: bytes) -> bool:
    return table.decode(table.encode(2 * character + b"a")[:1]) == character
