"""The interface of a way of writing a call's arguments."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from foredraft._text.calls.values import ValueRules
from foredraft._text.json_schemas import Schema
from foredraft._text.markup import Markup


class ArgumentReader(Protocol):
    """Translates one call's arguments to JSON as they arrive. A grammar has constrained them."""

    is_done: bool

    def read(self, text: str) -> tuple[str, str]:
        """Returns the next part of the JSON, and the end of `text` that it could not use yet."""


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaped(text: str) -> str:
    """The text as a part of a JSON string."""
    return to_json(text)[1:-1]


class ArgumentSyntax(NamedTuple):
    rules: type[ValueRules]
    reader: Callable[[Schema, Markup], ArgumentReader]
    write: Callable[[Any], str] = to_json  # It is needed only where a template writes no calls.
    tags: tuple[str, ...] = ()
