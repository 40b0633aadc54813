"""Collects the rules of a grammar in llguidance's dialect of Lark.

llguidance's lexer is greedy and never goes back. So no terminal may be able to run on into the text
that follows it.
"""

import json
import re
from collections.abc import Iterable

from foredraft._text.json_schemas import Schema
from foredraft._text.markup import Markup
from foredraft._types.errors import GrammarLimitError

ANYTHING = "/(?s:.*)/"
CALL_ID = "\0"  # In a literal, this stands for the nine characters of a Mistral call's id.

# JSON stays on one line, because a small model that may emit white space can do so for ever.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_CHARACTERS = 8 << 20


class LarkRules:
    def __init__(self, markup: Markup) -> None:
        self.markup = markup
        self._bodies: dict[str, str] = {}
        self._names: dict[tuple[str, str], str] = {}
        self._characters = 0

    def text(self, start: str) -> str:
        return "\n".join(
            f"{name}: {body}" for name, body in {"start": start, **self._bodies}.items()
        )

    def new_name(self) -> str:
        """A name for a rule that refers to itself, and that `define` completes."""
        self._bodies[name := f"r{len(self._bodies)}"] = '""'
        return name

    def define(self, name: str, body: str, options: str = "") -> None:
        self._characters += len(body)
        if self._characters > _MOST_CHARACTERS:
            raise GrammarLimitError(f"the grammar has over {_MOST_CHARACTERS} characters")
        self._bodies[name + options] = body
        if options:
            del self._bodies[name]

    def rule(self, body: str, options: str = "") -> str:
        if (options, body) not in self._names:
            self._names[options, body] = name = self.new_name()
            self.define(name, body, options)
        return self._names[options, body]

    def terminal(self, body: str) -> str:
        if ("terminal", body) not in self._names:
            self._names["terminal", body] = name = f"T{len(self._bodies)}"
            self.define(name, body)
        return self._names["terminal", body]

    def json(self, schema: Schema, *, is_strict: bool) -> str:
        return self.rule(json_expression(schema, is_strict=is_strict))

    def literal(self, *spellings: str) -> str:
        """Any one of the spellings, whose tags are matched as tokens where they are tokens."""
        return any_of(self._literal(self.markup.mark(each)) for each in spellings)

    def until(self, closing: str, pattern: str = ANYTHING) -> str:
        """Text that fits `pattern` and does not hold `closing`, and then `closing`."""
        if self.markup.mark(closing)[0] not in self.markup.ids:
            end = quoted(closing)
            return self.terminal(f"({pattern} & ~({ANYTHING} {end} {ANYTHING})) {end}")
        return f"{self.terminal(pattern)} {self.literal(closing)}"

    def _literal(self, marked: str) -> str:
        parts = []
        for part in filter(None, re.split(f"([{CALL_ID}\ud800-\udfff])", marked)):
            if part in self.markup.ids:
                parts.append(f"<[{self.markup.ids[part]}]>")
            else:
                parts.append("/[A-Za-z0-9]{9}/" if part == CALL_ID else quoted(part))
        return " ".join(parts) or '""'


def json_expression(schema: Schema, *, is_strict: bool) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": {**_ONE_LINE, "lenient": not is_strict}})


def any_of(options: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(options))
    return distinct[0] if len(distinct) == 1 else f"({' | '.join(distinct)})"


def quoted(text: str) -> str:
    return json.dumps(text).replace("\x7f", "\\u007f")
