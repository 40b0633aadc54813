"""llguidance's table of every token's bytes."""

from collections.abc import Sequence

from llguidance import LLTokenizer, TokenizerWrapper

from foredraft._types.errors import OptionError


def token_table(tokenizer_json: str, end_tokens: Sequence[int] = ()) -> LLTokenizer:
    """For 150,000 tokens this takes a second or two, during which it holds the GIL."""
    ends = list(end_tokens) or None
    try:
        table = LLTokenizer(tokenizer_json, eos_token=ends, slices=[])
        return LLTokenizer(TokenizerWrapper(_PlainTextTokenizer(table)), eos_token=ends)
    except ValueError as error:
        raise OptionError(f"this model's tokens cannot be read as bytes: {error}") from None


class _PlainTextTokenizer:
    """Tokenizes the text that a grammar forces, so that it never becomes a special token."""

    bos_token_id = None

    def __init__(self, table: LLTokenizer) -> None:
        self._table = table
        self.eos_token_id = table.eos_token
        self.tokens = [table.decode_bytes([token]) for token in range(table.vocab_size)]
        self.special_token_ids = list(filter(table.is_special_token, range(table.vocab_size)))

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._table.tokenize_bytes(text)
        has_special = any(map(self._table.is_special_token, tokens))
        return self._table.greedy_tokenize(text.decode()) if has_special else tokens
