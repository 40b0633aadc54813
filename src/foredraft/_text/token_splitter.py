"""Predicts how a tokenizer splits text, from its tokens' bytes alone.

The real tokenizer also has a pre-tokenizer and a list of merges. No token crosses a pre-tokenizer's
boundary, and merges come in about the order of their tokens' ids, so the bytes say nearly as much.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

_CACHED_TEXTS = 1 << 14
_WORD = re.compile(rb"[^\n0-9]?[A-Za-z\x80-\xff]{1,24}")
_WHITESPACE_BEFORE_TEXT = re.compile(rb"\s{2,}(?=\S)")


class TokenSplitter:
    def __init__(self, pieces: Sequence[bytes], detached_whitespace: bytes = b"") -> None:
        """`pieces` holds each token's bytes, which are empty for a special token."""
        self.pieces = pieces
        self._detached_whitespace = detached_whitespace
        # Of two tokens with the same bytes the later wins, because byte fallbacks come first.
        self._ids = {piece: token for token, piece in enumerate(pieces) if piece}
        self._sorted = sorted(self._ids)
        self._longest = max(map(len, pieces))
        self.first_token = lru_cache(_CACHED_TEXTS)(self._first_token)
        self.next_bytes = lru_cache(_CACHED_TEXTS)(self._next_bytes)

    def _first_token(self, text: bytes) -> int | None:
        """The first token of `text`, or None if no token matches."""
        if (run := _WHITESPACE_BEFORE_TEXT.match(text)) and run[0][-1] in self._detached_whitespace:
            text = run[0][:-1]
        end = min(len(text), self._longest)
        while end and text[:end] not in self._ids:
            end -= 1
        if end and (word := _WORD.match(text)) and word.end() > end:
            return self._ids.get(self._merged(word[0])[0], self._ids[text[:end]])
        return self._ids.get(text[:end])

    def _merged(self, word: bytes) -> list[bytes]:
        """Byte-pair encoding, in which the pair that makes the lowest id merges first."""
        parts, absent = [word[at : at + 1] for at in range(len(word))], len(self.pieces)
        while ranks := [self._ids.get(left + right, absent) for left, right in pairwise(parts)]:
            if (best := min(ranks)) == absent:
                break
            at = ranks.index(best)
            parts[at : at + 2] = [self.pieces[best]]
        return parts

    def _next_bytes(self, text: bytes) -> bytes:
        """Each byte that follows `text` in some token that begins with it."""
        found, at = bytearray(), bisect_right(self._sorted, text)
        while at < len(self._sorted) and self._sorted[at].startswith(text):
            found.append(byte := self._sorted[at][len(text)])
            if byte == 0xFF:
                break
            at = bisect_left(self._sorted, text + bytes([byte + 1]), at)
        return bytes(found)
