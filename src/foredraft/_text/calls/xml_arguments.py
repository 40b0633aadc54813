"""Qwen3.5's arguments, each on lines of its own between <parameter=NAME> and </parameter>.

A string is written as it is, and any other value as JSON. So only the schema can tell whether 5 is
a number or a string. Where it allows both, the value is read as JSON.
"""

import json
from contextlib import suppress
from typing import Any

from foredraft._text import json_schemas
from foredraft._text.calls.literals import WORDS, word_spellings
from foredraft._text.calls.syntax import ArgumentSyntax, escaped, to_json
from foredraft._text.calls.values import MemberSyntax, ValueRules, raw_string_pattern
from foredraft._text.json_schemas import Schema
from foredraft._text.lark_rules import LarkRules, any_of, quoted
from foredraft._text.markup import unfinished_length
from foredraft._types.errors import OptionError

_OPENING, _AFTER_NAME, _CLOSING = "<parameter=", ">\n", "\n</parameter>"
_OTHERS = "additionalProperties"
_BEYOND_STRINGS = {"enum", "const"}.union(
    *(json_schemas.KEYWORDS_BY_KIND[kind] for kind in ("number", "array", "object"))
)


class _XmlRules(ValueRules):
    """The rules for a parameter's value with its closing tag. What is nested in it is JSON."""

    def __init__(self, rules: LarkRules, root: Schema, *, is_strict: bool) -> None:
        super().__init__(rules, root, is_strict=is_strict)
        self._json = ValueRules(rules, root, is_strict=is_strict)

    def arguments(self) -> str:
        return self._bare_members(MemberSyntax(self._key, self._other_key, self._line, ""))

    def _line(self, schema: object) -> str:
        """The last newline is not part of the closing, or a string could run on into it."""
        if self._is_strict and self._is_ambiguous(schema):
            raise OptionError("this model's calls cannot tell a string from a constrained value")
        return f'{self.value(schema)} "\\n"'

    def _is_ambiguous(self, schema: object) -> bool:
        """Whether a string could be read as another kind of value, which it may then not fit."""
        kinds = json_schemas.possible_kinds(self._root, schema)
        nodes = json_schemas.combined_with(self._root, schema)
        return (
            "string" in kinds
            and bool(kinds - {"string", "null", "boolean"})
            and any(node.keys() & _BEYOND_STRINGS for node in nodes)
        )

    def _key(self, name: str) -> str:
        return quoted(_OPENING + name + _AFTER_NAME)

    def _other_key(self, names: list[str]) -> str:
        known = [_OPENING + name + _AFTER_NAME for name in names]
        return self._other_than(rf"/{_OPENING}[^>\n]+>\n/", known)

    def _of_kind(self, kind: str, node: Schema) -> str:
        if kind in ("object", "array"):
            return f"{self._json.value(node | {'type': kind})} {quoted(_CLOSING)}"
        return super()._of_kind(kind, node)

    def _string(self, node: Schema) -> str:
        return self._rules.until(_CLOSING, raw_string_pattern(node))

    def _constants(self, values: list[Any]) -> str:
        spellings = []
        for value in values:
            if value is None or isinstance(value, bool):
                spellings += word_spellings(value)
            else:
                spellings.append(value if isinstance(value, str) else to_json(value))
        return any_of(quoted(each + _CLOSING) for each in spellings)

    def _delegated(self, node: Schema) -> str:
        if "string" not in json_schemas.possible_kinds(self._root, node):
            return f"{super()._delegated(node)} {quoted(_CLOSING)}"
        if self._is_strict:
            raise OptionError("this model's calls cannot combine schemas for a string")
        return self._string({})


class _XmlReader:
    def __init__(self, schema: Schema) -> None:
        self.is_done = False
        self._schema = schema
        self._has_begun = False
        self._count = 0
        self._kinds: set[str] | None = None  # Those of the value that is being read.
        self._value: list[str] = []  # A value that may not be a string waits here for its end.

    def read(self, text: str) -> tuple[str, str]:
        parts = [] if self._has_begun else ["{"]
        self._has_begun = True
        while text and not self.is_done:
            part, rest = self._read_name(text) if self._kinds is None else self._read_value(text)
            parts.append(part)
            if len(rest) == len(text):
                break
            text = rest
        return "".join(parts), text

    def _read_name(self, text: str) -> tuple[str, str]:
        if text.startswith("\n"):
            return "", text[1:]
        if not _OPENING.startswith(text[: len(_OPENING)]):
            self.is_done = True
            return "}", text
        name, found, rest = text[len(_OPENING) :].partition(_AFTER_NAME)
        if not found:
            return "", text
        self._kinds = self._kinds_of(name)
        self._count += 1
        return ", " * (self._count > 1) + f"{to_json(name)}: " + '"' * self._is_string, rest

    def _read_value(self, text: str) -> tuple[str, str]:
        value, found, rest = text.partition(_CLOSING)
        if not found:
            end = len(text) - unfinished_length(text, _CLOSING)
            value, rest = text[:end], text[end:]
        if self._is_string:
            part = escaped(value) + '"' * bool(found)
        else:
            self._value.append(value)
            part = self._as_json("".join(self._value)) if found else ""
        if found:
            self._kinds, self._value = None, []
        return part, rest

    @property
    def _is_string(self) -> bool:
        return self._kinds == {"string"}

    def _as_json(self, value: str) -> str:
        with suppress(ValueError, RecursionError):
            # int() refuses very long integers. Only the kind matters, so len stands in for it.
            text = WORDS.get(value, value)
            kind = json_schemas.kind_of(json.loads(text, parse_int=len, parse_constant=_refuse))
            if kind != "string" and kind in (self._kinds or ()):
                return text
        return to_json(value)

    def _kinds_of(self, name: str) -> set[str]:
        """Looks in each object that the arguments may be: the root, or one that it leads to."""
        nodes = json_schemas.combined_with(self._schema, self._schema)
        listings = (node.get("properties") for node in nodes)
        schemas = [each[name] for each in listings if isinstance(each, dict) and name in each]
        others = [each for node in nodes if isinstance(each := node.get(_OTHERS), dict)]
        return json_schemas.possible_kinds(self._schema, {"anyOf": schemas or others})


def _refuse(constant: str) -> None:
    """NaN and Infinity are not JSON."""
    raise ValueError(constant)


XML_ARGUMENTS = ArgumentSyntax(_XmlRules, lambda schema, markup: _XmlReader(schema))
