"""Enforces as much of a schema as can be, or says which part of a strict one cannot.

Only compiling tells whether llguidance can enforce a keyword. So if a grammar is refused, its
schemas are stripped of their keywords, which are then put back in ever smaller groups. One bad
keyword among n is found in about 2 log n attempts, and every other keyword stays.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from foredraft._text import json_schemas
from foredraft._text.json_schemas import Schema, SchemaPath
from foredraft._types.errors import GrammarLimitError, NestingError, OptionError

_Compiled = TypeVar("_Compiled")

_FORMATS = {
    *("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
}
_STRUCTURE = {"type", "properties", "items", "prefixItems"}  # These keywords are never left out.
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# These fail most often, and so are put back last.
_RISKY = {"pattern", "patternProperties", "multipleOf", "minProperties", "maxProperties", *_BOUNDS}
_LOOK_AROUND = re.compile(r"(?<!\\)\(\?<?[=!]")
_EXACT_DOUBLES = 2**53 - 1
_LONGEST_CHAIN = 32
_MOST_ATTEMPTS = 48
_SLOW_ATTEMPT = 16  # An attempt that ran into a limit on time or memory counts as this many.


class RequestSchema(NamedTuple):
    schema: Schema
    is_strict: bool
    tool: str | None = None  # None for the answer's schema.


class _Keyword(NamedTuple):
    owner: int  # The index of its schema.
    path: SchemaPath
    name: str


def compile_loosened(
    schemas: Sequence[RequestSchema], compile_grammar: Callable[[list[Schema]], _Compiled]
) -> _Compiled:
    cleaned = [each._replace(schema=_cleaned(each)) for each in schemas]
    try:
        return compile_grammar([each.schema for each in cleaned])
    except NestingError:
        raise
    except OptionError as error:
        return _KeywordSearch(cleaned, compile_grammar, error).run()


class _KeywordSearch(Generic[_Compiled]):
    def __init__(
        self,
        schemas: Sequence[RequestSchema],
        compile_grammar: Callable[[list[Schema]], _Compiled],
        error: OptionError,
    ) -> None:
        self._schemas = schemas
        self._compile = compile_grammar
        self._error = error  # From the latest attempt that failed.
        self._attempts = 0
        self._keywords = [
            _Keyword(owner, path, name)
            for owner, each in enumerate(schemas)
            for path, node in json_schemas.subschemas(each.schema)
            for name in node
            if name in json_schemas.ENFORCED - _STRUCTURE
            or (each.is_strict and name in json_schemas.NEVER_ENFORCED)
        ]
        self._missing = set(self._keywords)

    def run(self) -> _Compiled:
        # With no keyword put back, only the types and the properties are tried.
        if not (self._keywords and self._put_back([])):
            raise self._refusal_of_structure()
        strict = [each for each in self._keywords if self._schemas[each.owner].is_strict]
        if strict and not self._put_back(strict):
            raise self._refusal(strict)
        loose = [each for each in self._keywords if each in self._missing]
        self._put_back_some([each for each in loose if each.name not in _RISKY])
        self._put_back_some([each for each in loose if each.name in _RISKY])
        return self._compiled

    def _put_back_some(self, keywords: list[_Keyword]) -> None:
        is_spent = self._attempts >= _MOST_ATTEMPTS
        if keywords and not is_spent and not self._put_back(keywords) and len(keywords) > 1:
            self._put_back_some(keywords[: len(keywords) // 2])
            self._put_back_some(keywords[len(keywords) // 2 :])

    def _put_back(self, keywords: list[_Keyword]) -> bool:
        """Keeps the keywords from now on, if the grammar compiles with them."""
        missing = self._missing.difference(keywords)
        try:
            if not missing:  # The whole schemas have already failed.
                return False
            self._attempts += 1
            self._compiled = self._compile(self._without(missing))
        except OptionError as error:
            self._error = error
            self._attempts += _SLOW_ATTEMPT * isinstance(error, GrammarLimitError)
            return False
        self._missing = missing
        return True

    def _without(self, keywords: set[_Keyword]) -> list[Schema]:
        copies = [_copy(each.schema) for each in self._schemas]
        nodes = [dict(json_schemas.subschemas(each)) for each in copies]
        for owner, path, name in keywords:
            _remove(nodes[owner][path], name)
        return copies

    def _refusal(self, suspects: list[_Keyword]) -> OptionError:
        while len(suspects) > 1 and self._attempts < _MOST_ATTEMPTS:
            half = len(suspects) // 2
            suspects = suspects[half:] if self._put_back(suspects[:half]) else suspects[:half]
        owner, path, name = suspects[0]
        place = f" ({name} at /{'/'.join(map(str, path))})" if len(suspects) == 1 else ""
        if tool := self._schemas[owner].tool:
            return OptionError(
                f"the strict tool {tool}{place} is refused, because {self._error}. "
                "With strict set to false, the rest of it is enforced"
            )
        return OptionError(
            f"{self._error}{place}. With strict set to false, or strict_schema in the library, "
            "the rest of the schema is enforced"
        )

    def _refusal_of_structure(self) -> OptionError:
        """Finds the first tool that fails with only its types and properties."""
        stripped = self._without(set(self._keywords))
        tools = [index for index, each in enumerate(self._schemas) if each.tool and each.is_strict]
        for index in tools:
            try:
                self._compile([each if at == index else {} for at, each in enumerate(stripped)])
            except OptionError as error:
                return OptionError(
                    f"the strict tool {self._schemas[index].tool} is refused, because {error}"
                )
        return self._error


def _cleaned(request: RequestSchema) -> Schema:
    """A copy without the keywords that are known to fail. An unknown format is an annotation."""
    root = _copy(request.schema)
    for _, node in json_schemas.subschemas(root):
        if not (isinstance(node.get("format"), str) and node["format"] in _FORMATS):
            node.pop("format", None)
        if request.is_strict:
            continue
        for name in [name for name, value in node.items() if _is_unenforceable(root, name, value)]:
            _remove(node, name)
        if request.tool:
            _repair_structure(node)
    return root


def _is_unenforceable(root: Schema, name: str, value: Any) -> bool:
    match name, value:
        case "pattern", str():
            return bool(_LOOK_AROUND.search(value))
        case "patternProperties", dict():
            return any(map(_LOOK_AROUND.search, value))
        case "$ref", str() if value.startswith("#/"):
            return not _leads_to_a_value(root, value)
    return name in _BOUNDS and isinstance(value, int | float) and abs(value) >= _EXACT_DOUBLES


def _leads_to_a_value(root: Schema, reference: str) -> bool:
    """False for a reference that is lost, or that only leads around a circle of references."""
    for _ in range(_LONGEST_CHAIN):
        if not (target := json_schemas.resolve(root, reference)):
            return False
        if not (isinstance(target[1], dict) and "$ref" in target[1]):
            return True
        reference = target[1]["$ref"]
    return False


def _repair_structure(node: Schema) -> None:
    """Tools' schemas are often written by hand, and one mistake must not fail a whole request."""
    if "type" in node:
        named = node["type"] if isinstance(node["type"], list) else [node["type"]]
        if not (named and all(kind in json_schemas.KINDS for kind in named)):
            del node["type"]
    if not isinstance(node.get("required", []), list):
        del node["required"]
    if not isinstance(node.get("properties", {}), dict):
        del node["properties"]
    for name, schema in node.get("properties", {}).items():
        if not isinstance(schema, dict | bool):
            node["properties"][name] = {}
    if isinstance(node.get("items", {}), list):  # This is how drafts before 2020 wrote a tuple.
        node["prefixItems"], node["items"] = node["items"], node.pop("additionalItems", True)
    if not isinstance(node.get("items", {}), dict | bool):
        del node["items"]
    listed = node.get("prefixItems", [])
    if not (isinstance(listed, list) and all(isinstance(each, dict | bool) for each in listed)):
        del node["prefixItems"]


def _remove(node: Schema, name: str) -> None:
    node.pop(name, None)
    if name == "patternProperties":  # The properties that it matched would become additional ones.
        node.pop("additionalProperties", None)


def _copy(schema: Schema) -> Schema:
    copy: Schema = json.loads(json.dumps(schema))
    return copy
