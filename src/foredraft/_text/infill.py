"""Prompts that ask a model for the text between a prefix and a suffix: fill-in-the-middle."""

from typing import NamedTuple

from foredraft._text.tokenizer import Tokenizer
from foredraft._types.errors import OptionError


class _InfillFormat(NamedTuple):
    prefix: str
    suffix: str
    middle: str
    ends: tuple[str, ...] = ()  # Tokens that end the middle, besides the model's end tokens.


_FORMATS = (
    # Qwen, Granite 4 and CodeGemma.
    _InfillFormat(
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|repo_name|>", "<|file_separator|>"),
    ),
    # StarCoder and Granite 3.
    _InfillFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>", ("<fim_pad>", "<file_sep>")),
    _InfillFormat("<|fim_pre|>", "<|fim_suf|>", "<|fim_mid|>", ("<|endoftext|>",)),  # LFM2.
    _InfillFormat("[PREFIX]", "[SUFFIX]", ""),  # Mistral, whose suffix comes first.
)


def infill_prompt(tokenizer: Tokenizer, prefix: str, suffix: str) -> str:
    form = _format_of(tokenizer)
    prefix, suffix = map(str, tokenizer.quoter.quote([prefix, suffix]))
    if not form.middle:
        return form.suffix + suffix + form.prefix + prefix
    return form.prefix + prefix + form.suffix + suffix + form.middle


def infill_end_tokens(tokenizer: Tokenizer) -> list[int]:
    added = tokenizer.added_tokens
    return [added[text] for text in _format_of(tokenizer).ends if text in added]


def _format_of(tokenizer: Tokenizer) -> _InfillFormat:
    for form in _FORMATS:
        if form.prefix in tokenizer.added_tokens and form.suffix in tokenizer.added_tokens:
            return form
    raise OptionError("suffix needs a model with fill-in-the-middle tokens, and this one has none")
