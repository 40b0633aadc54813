"""Tells a tag that is a token, such as <think>, from the same characters as ordinary text.

Readers and grammars work on strings in which each such token is a single character, its mark. The
marks are lone surrogates, which no decoded text can hold.
"""

import re
from collections.abc import Collection, Iterable
from itertools import count

from foredraft._text.tokenizer import Tokenizer

_FIRST_MARK = 0xD800
_MOST_MARKS = 2048


class Markup:
    def __init__(self, tokenizer: Tokenizer, tags: Iterable[str]) -> None:
        """Gives a mark to each of the `tags` that is a token. The others stay text."""
        added, self._special = tokenizer.added_tokens, tokenizer.special_tokens
        # These are the tokens that llguidance matches by id, and never by their text.
        tokens = [
            tag
            for tag in dict.fromkeys(tags)
            if tag in self._special or (tag in added and tag[0] + tag[-1] == "<>")
        ]
        self._marks = dict(zip(tokens[:_MOST_MARKS], map(chr, count(_FIRST_MARK)), strict=False))
        self._tags = {added[tag]: tag for tag in self._marks}
        self.ids = {mark: added[tag] for tag, mark in self._marks.items()}
        longest_first = sorted(self._marks, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def mark(self, text: str) -> str:
        return self._pattern.sub(lambda match: self._marks[match[0]], text)

    def mark_of(self, token: int) -> str:
        """The token's mark, or an empty string if it has none."""
        return self._marks[self._tags[token]] if token in self._tags else ""

    def unmarking(self, keep: Collection[str] = ()) -> dict[int, str]:
        """A table for `str.translate` that restores decoded text, but for the tags in `keep`."""
        return {
            ord(mark): "" if tag in self._special else tag
            for tag, mark in self._marks.items()
            if tag not in keep
        }


def unfinished_length(text: str, tag: str) -> int:
    """The length of the longest end of `text` that more text could complete to `tag`."""
    lengths = range(min(len(text), len(tag) - 1), 0, -1)
    return next((length for length in lengths if text.endswith(tag[:length])), 0)
