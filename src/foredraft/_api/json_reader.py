"""Reads JSON Lines and JSON arrays a value at a time, and knows each value's line."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from foredraft._types.errors import OptionError

_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"\S")


class JsonReader:
    """Holds only the lines of the value that it is reading, and at most as much text again."""

    def __init__(self, lines: Iterator[str], origin: str) -> None:
        self._lines = lines
        self._origin = origin
        self._text = ""
        self._at = 0  # The text before this offset has been read.
        self._line = 1  # The line of that offset.

    def values(self, is_part: Callable[[Any], bool]) -> Iterator[tuple[int, Any]]:
        """Yields each value with its first line's number.

        An array's items are yielded one by one, unless the first of them `is_part` of a whole.
        """
        while char := self._peek():
            line = self._line
            if char != "[":
                yield line, self._value()
                continue
            items = self._items()
            if first := next(items, None):
                items = chain([first], items)
                yield from [(line, [item for _, item in items])] if is_part(first[1]) else items

    def _items(self) -> Iterator[tuple[int, Any]]:
        self._take("[")
        is_over = self._take("]")
        while not is_over:
            self._peek()
            yield self._line, self._value(is_item=True)
            is_over = self._take("]")
            if not (is_over or self._take(",")):
                raise self._invalid("Expecting ',' delimiter")

    def _value(self, *, is_item: bool = False) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines, so more lines can mend only an error at the very end.
                if error.pos == len(self._text) and self._read_more():
                    continue
                # In JSON Lines, a record that is cut short shows its error on the next line.
                if is_item:
                    self._advance(error.pos)
                raise self._invalid(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self._invalid(str(error)) from None
            self._advance(end)
            return value

    def _take(self, char: str) -> bool:
        if is_next := self._peek() == char:
            self._at += 1
        return is_next

    def _peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """Doubles the unread text, so that a value of many lines is parsed only a few times."""
        more, wanted = [], len(self._text) - self._at
        for line in self._lines:
            more.append(line)
            wanted -= len(line)
            if wanted < 0:
                break
        if more:
            self._text, self._at = self._text[self._at :] + "".join(more), 0
        return bool(more)

    def _invalid(self, problem: str) -> OptionError:
        return OptionError(f"{self._origin}, line {self._line}: not valid JSON: {problem}")
