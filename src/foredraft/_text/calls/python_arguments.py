"""LFM2's arguments, which are Python's: city='Oslo', days=[1, 2].

Its template does not escape the apostrophes in a string. So a single quote closes a string only if
a comma, a colon or a closing bracket follows it.
"""

import json
import re
from typing import Any

from foredraft._text.calls.literals import LiteralReader, StringPart, word_spellings
from foredraft._text.calls.syntax import ArgumentSyntax, escaped, to_json
from foredraft._text.calls.values import MemberSyntax, ValueRules, raw_string_pattern
from foredraft._text.json_schemas import Schema
from foredraft._text.lark_rules import any_of, quoted

_SINGLE_QUOTED = r"/'([^'\\]|\\[^\n]|'+([^'\\,:)\]}]|\\[^\n]))*'+/"
_UNESCAPED = r"/[^'\\]*/"
_HEX = "[0-9a-fA-F]"
_ESCAPE = re.compile(
    rf"\\(?:x{_HEX}{{2}}|u{_HEX}{{4}}|U000{_HEX}{{5}}|[^xuU]"
    rf"|x(?={_HEX}?(?!{_HEX}).)|u(?={_HEX}{{0,3}}(?!{_HEX}).)"
    rf"|U(?={_HEX}{{0,7}}(?!{_HEX}).|(?!000){_HEX}{{8}}))",
    re.S,
)
_PART = re.compile(rf"((?:[^'\\]|{_ESCAPE.pattern}|'(?=[^,:)\]}}]))*+)('(?=.))?", re.S)
_ESCAPED_CHARACTERS = dict(zip("nrtbf\\'\"", "\n\r\t\b\f\\'\"", strict=True))


class _PythonRules(ValueRules):
    def arguments(self) -> str:
        return self._bare_members(
            MemberSyntax(self._keyword, self._other_keyword, self.value, ", ")
        )

    def _keyword(self, name: str) -> str:
        return quoted(f"{name}=") if re.fullmatch(r"[\w$@][^=]*", name) else self._key(name)

    def _other_keyword(self, names: list[str]) -> str:
        return self._other_than("/[A-Za-z_][A-Za-z0-9_.-]*=/", [f"{name}=" for name in names])

    def _key(self, name: str) -> str:
        return f'{self._constants([name])} ": "'

    def _other_key(self, names: list[str]) -> str:
        single = self._other_than(r"/'[^'\\]*'/", [f"'{name}'" for name in names])
        return f'({super()._other_key(names)} | {single} ": ")'

    def _string(self, node: Schema) -> str:
        single = _SINGLE_QUOTED
        plain = raw_string_pattern(node)
        if "pattern" in node:
            single = f'"\'" ({plain} & {_UNESCAPED}) "\'"'
        elif node.keys() & {"minLength", "maxLength"}:
            # A bare apostrophe and the character after it count as one, which is not exact.
            apostrophe = "" if self._is_strict else r"|'[^'\\,:)\]}]"
            repeats = f"{node.get('minLength', 0)},{node.get('maxLength', '')}"
            single = rf"""/'([^'\\]|\\[nrt'"\\]{apostrophe}){{{repeats}}}'/"""
        if "format" in node and self._is_strict:
            return self._delegated(node)
        return f"({self._rules.terminal(single)} | {self._delegated(node)})"

    def _constants(self, values: list[Any]) -> str:
        spellings = []
        for value in values:
            if value is None or isinstance(value, bool):
                spellings += word_spellings(value)
            elif isinstance(value, str) and not re.search(r"['\\]", value):
                spellings.append(f"'{value}'")
        return any_of([self._delegated({"enum": values}), *map(quoted, spellings)])


def _read_single_quoted(text: str) -> StringPart:
    match = _PART.match(text)
    assert match
    parts, start = [], 0
    for escape in _ESCAPE.finditer(text, 0, match.end(1) + 1):
        if escape.end() <= match.end(1):
            parts += [escaped(text[start : escape.start()]), _json_escape(escape[0])]
            start = escape.end()
    parts.append(escaped(text[start : match.end(1)]))
    return StringPart("".join(parts), text[match.end() :], bool(match[2]))


def _json_escape(escape: str) -> str:
    if len(escape) > 2:
        return json.dumps(chr(int(escape[2:], 16)))[1:-1]
    # Python keeps the backslash of an escape that it does not know.
    return escaped(_ESCAPED_CHARACTERS.get(escape[1], escape))


def _write(arguments: dict[str, Any]) -> str:
    return ", ".join(
        f"{name}={to_json(value) if isinstance(value, str | list | dict) else repr(value)}"
        for name, value in arguments.items()
    )


PYTHON_ARGUMENTS = ArgumentSyntax(
    _PythonRules, lambda schema, markup: LiteralReader({"'": _read_single_quoted}, "="), _write
)
