"""Gemma 4's arguments: city:<|"|>Oslo<|"|>,days:[1,2]. Keys are bare, and nothing is escaped."""

import re
from functools import partial
from typing import Any

from foredraft._text.calls.literals import LiteralReader, StringPart, word_spellings
from foredraft._text.calls.syntax import ArgumentSyntax, escaped
from foredraft._text.calls.values import MemberSyntax, ValueRules, raw_string_pattern
from foredraft._text.json_schemas import Schema
from foredraft._text.lark_rules import any_of, quoted
from foredraft._text.markup import Markup, unfinished_length

_QUOTE = '<|"|>'
_BARE_KEY = r'[^\s:,"<(){}\[\]][^\n:,"<(){}\[\]]*'


class _GemmaRules(ValueRules):
    SEPARATOR = ","

    def arguments(self) -> str:
        return self._bare_members(MemberSyntax(self._key, self._other_key, self.value, ","))

    def _key(self, name: str) -> str:
        if re.fullmatch(_BARE_KEY, name):
            return quoted(f"{name}:")
        return f'{self._constant(name)} ":"'

    def _other_key(self, names: list[str]) -> str:
        return self._other_than(f"/{_BARE_KEY}:/", [f"{name}:" for name in names])

    def _string(self, node: Schema) -> str:
        return (
            f"{self._rules.literal(_QUOTE)} {self._rules.until(_QUOTE, raw_string_pattern(node))}"
        )

    def _constants(self, values: list[Any]) -> str:
        return any_of(map(self._constant, values))

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return f"{self._rules.literal(_QUOTE)} {self._rules.until(_QUOTE, quoted(value))}"
        if value is None or isinstance(value, bool):
            return self._rules.literal(*word_spellings(value))
        return self._delegated({"const": value})


def _read_string(quote: str, text: str) -> StringPart:
    content, found, rest = text.partition(quote)
    if found:
        return StringPart(escaped(content), rest, True)
    end = len(text) - unfinished_length(text, quote)
    return StringPart(escaped(text[:end]), text[end:], False)


def _reader(schema: Schema, markup: Markup) -> LiteralReader:
    quote = markup.mark(_QUOTE)
    return LiteralReader({quote: partial(_read_string, quote)}, ":")


GEMMA_ARGUMENTS = ArgumentSyntax(_GemmaRules, _reader, tags=(_QUOTE,))
