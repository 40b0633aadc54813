"""What chat and text completions share in reporting logprobs."""

from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Raw, json

from foredraft._server import limits

TokenToBytes = Callable[[int], bytes]
TopLogprobs = Annotated[int, Meta(ge=0, le=limits.TOP_LOGPROBS)]

_MIN_LOGPROB = -9999.0  # JSON has no -inf.
_ANSWER_TOKEN_BYTES = 120  # The memory of a token's id, and of the string for its text.


def bytes_per_token(top_logprobs: int | None, logprob_bytes: int) -> int:
    """Estimates the memory that one token of an answer takes, at `logprob_bytes` for a logprob.

    A token with logprobs has its own, the top ones, and a record that takes as much as one more.
    """
    return _ANSWER_TOKEN_BYTES + (0 if top_logprobs is None else logprob_bytes * (top_logprobs + 2))


def encoded(value: object) -> Raw:
    """Encodes a part of a response ahead of the rest.

    The text is a fraction of the objects' size. And encoding all of an answer's logprobs in one
    call would hold the GIL for long.
    """
    return Raw(json.encode(value))


def token_text(token_bytes: bytes) -> str:
    """Decodes a token. Part of a character is written in OpenAI's "bytes:" notation."""
    try:
        return token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


def finite(logprob: float) -> float:
    return max(logprob, _MIN_LOGPROB)
