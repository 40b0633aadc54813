"""Converts between tokens and bytes, which are all that two tokenizers have in common."""

from collections.abc import Sequence

from foredraft._text.grammar.table import token_table
from foredraft._text.tokenizer import Tokenizer


class TokenBytes:
    """The bytes may begin or end inside a UTF-8 character. Special tokens have no bytes."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._table = token_table(tokenizer.serialized())
        # The model may have fewer token ids than its tokenizer.
        self.size = min(self._table.vocab_size, vocabulary)

    def pieces(self) -> list[bytes]:
        """The bytes of each token."""
        table = self._table
        return [
            b"" if table.is_special_token(token) else table.decode_bytes([token])
            for token in range(self.size)
        ]

    def decode(self, tokens: Sequence[int]) -> bytes:
        table = self._table
        return table.decode_bytes(
            [token for token in tokens if token < self.size and not table.is_special_token(token)]
        )

    def encode(self, text: bytes) -> list[int]:
        return [token for token in self._table.tokenize_bytes(text) if token < self.size]
