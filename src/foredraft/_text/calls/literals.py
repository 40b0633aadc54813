"""Translates nested literals that resemble JSON, but have other quotes and may have bare keys."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from foredraft._text.calls.syntax import to_json

WORDS = {"True": "true", "False": "false", "None": "null"}

_JSON_STRING_PART = re.compile(r'((?:[^"\\]|\\.)*+)(")?')
_BARE_VALUE = re.compile(r"[^,\])}]+(?=[,\])}])")


class StringPart(NamedTuple):
    json: str  # With JSON's escapes, and without quotes.
    rest: str
    is_last: bool


StringReader = Callable[[str], StringPart]


def word_spellings(value: bool | None) -> list[str]:
    """Chat templates print true, false and null as Python does, or as JSON does."""
    return [to_json(value), repr(value)]


class LiteralReader:
    """Reads the members of an object, up to the bracket that closes them, which it leaves."""

    def __init__(self, quotes: Mapping[str, StringReader], key_end: str) -> None:
        self.is_done = False
        self._quotes = {'"': _read_json_string, **quotes}
        self._key_end = key_end  # What follows a bare key.
        self._has_begun = False
        self._brackets = ["{"]
        self._expects_key = True
        self._string: StringReader | None = None

    def read(self, text: str) -> tuple[str, str]:
        parts = [] if self._has_begun else ["{"]
        self._has_begun = True
        while text and not self.is_done:
            part, rest = self._read_string(self._string, text) if self._string else self._step(text)
            parts.append(part)
            if len(rest) == len(text):
                break
            text = rest
        return "".join(parts), text

    def _read_string(self, reader: StringReader, text: str) -> tuple[str, str]:
        part = reader(text)
        if part.is_last:
            self._string = None
        return part.json + '"' * part.is_last, part.rest

    def _step(self, text: str) -> tuple[str, str]:
        """Translates the first quote, bracket, separator or bare word, once it is whole."""
        for quote, reader in self._quotes.items():
            if text.startswith(quote):
                self._string, self._expects_key = reader, False
                return '"', text[len(quote) :]
        first, rest = text[0], text[1:]
        if first in "}])":
            self._brackets.pop()
            self.is_done, self._expects_key = not self._brackets, False
            return ("}", text) if self.is_done else (first, rest)
        if first in "{[,":
            self._brackets += first.strip(",")
            self._expects_key = self._brackets[-1] == "{"
            return ", " if first == "," else first, rest
        if first in " :":
            return ": " if first == ":" else "", rest
        if self._expects_key:
            key, found, rest = text.partition(self._key_end)
            # A quote that is several characters may be unfinished, but then nothing follows it.
            self._expects_key = not found
            return (f"{to_json(key)}: ", rest) if found else ("", text)
        word = _BARE_VALUE.match(text)
        return (WORDS.get(word[0], word[0]), text[word.end() :]) if word else ("", text)


def _read_json_string(text: str) -> StringPart:
    match = _JSON_STRING_PART.match(text)
    assert match
    return StringPart(match[1], text[match.end() :], bool(match[2]))
