"""Turns a tool's JSON Schema into rules for its arguments, with properties in any order.

llguidance's own compiler fixes their order, so a model that writes a later property first loses the
earlier ones. It also knows only JSON. So objects, arrays, alternatives and references get rules
here, in a way that each syntax can adapt. The rest is delegated to llguidance, as JSON.
"""

import copy
import json
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from foredraft._text import json_schemas
from foredraft._text.json_schemas import Schema
from foredraft._text.lark_rules import LarkRules, any_of, quoted
from foredraft._types.errors import OptionError

_TRACKED = 64  # A rule's parameter has this many bits, each of which says that a property was seen.
_PLAIN_OBJECT = {"properties", "required", "additionalProperties"}
_PLAIN_ARRAY = {"items", "prefixItems", "minItems", "maxItems"}
_BY_KIND = {"type"}.union(*json_schemas.KEYWORDS_BY_KIND.values())
_JSON_STRING = r'/"([^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00[01][0-9a-fA-F])*"/'
_UNESCAPED_STRING = r'/"[^"\\\x00-\x1f]*"/'


class MemberSyntax(NamedTuple):
    """How the members of one object are written. Each function returns a Lark expression."""

    key: Callable[[str], str]
    other_key: Callable[[list[str]], str]  # Any key but these.
    value: Callable[[object], str]
    separator: str


class ValueRules:
    """The rules for JSON. Each method returns a Lark expression."""

    SEPARATOR = ", "

    def __init__(self, rules: LarkRules, root: Schema, *, is_strict: bool) -> None:
        self._rules = rules
        self._root = root
        self._is_strict = is_strict
        self._named: dict[str, str] = {}

    def arguments(self) -> str:
        return self.value(self._root)

    def value(self, schema: object) -> str:
        if not isinstance(schema, dict):
            return self.value({}) if schema is True else self._delegated({"allOf": [schema]})
        node = self._constraints(schema)
        if not node:
            return self.value({"type": json_schemas.kinds_in({})})
        # A schema gets its name before its rule, which may refer to it.
        if (key := json.dumps(node)) not in self._named:
            self._named[key] = self._rules.new_name()
            self._rules.define(self._named[key], self._rule_for(node))
        return self._named[key]

    def _rule_for(self, node: Schema) -> str:
        if options := self._options(node):
            return any_of(map(self.value, options))
        if constants := self._constants_in(node):
            return self._constants(constants)
        if node.keys() <= _BY_KIND and (kinds := json_schemas.kinds_in(node)):
            return any_of(self._of_kind(kind, node) for kind in kinds)
        return self._delegated(node)

    def _constraints(self, schema: Schema) -> Schema:
        """Leaves out annotations. A strict schema keeps what llguidance will refuse by name."""
        node = {
            keyword: value
            for keyword, value in schema.items()
            if keyword in json_schemas.ENFORCED
            or (self._is_strict and keyword in json_schemas.NEVER_ENFORCED)
        }
        # Delegating would fix the order, and a lost argument is worse than one of these unenforced.
        if not self._is_strict and node.get("properties"):
            if node.pop("patternProperties", None):
                node.pop("additionalProperties", None)
            node.pop("minProperties", None)
            node.pop("maxProperties", None)
        return node

    def _options(self, node: Schema) -> list[Schema] | None:
        """Resolves a reference or a combination into simpler schemas, of which any one must fit."""
        keywords = ["$ref", "allOf", "anyOf"] + ["oneOf"] * (not self._is_strict)
        if not (keyword := next((each for each in keywords if each in node), None)):
            return None
        rest, parts = {key: each for key, each in node.items() if key != keyword}, node[keyword]
        if keyword == "$ref":
            target = json_schemas.resolve(self._root, parts)
            parts = [target[1]] if target else []
        if not (isinstance(parts, list) and parts):
            return None
        if keyword == "allOf" and len(parts) > 1:
            first = self._merged(rest, parts[0])
            return None if first is None or "allOf" in first else [first | {"allOf": parts[1:]}]
        options = [self._merged(rest, part) for part in parts]
        return None if None in options else [each for each in options if each is not None]

    def _merged(self, node: Schema, part: object) -> Schema | None:
        if not isinstance(part, dict):
            return node if part is True else None
        return json_schemas.merged(node, self._constraints(part))

    def _constants_in(self, node: Schema) -> list[Any] | None:
        values = [node["const"]] if "const" in node else node.get("enum")
        if not isinstance(values, list) or (self._is_strict and len(node.keys() - {"type"}) > 1):
            return None
        kinds = json_schemas.kinds_in(node) if "type" in node else list(json_schemas.KINDS)
        kinds += ["integer"] * ("number" in kinds)
        return [value for value in values if json_schemas.kind_of(value) in kinds]

    def _of_kind(self, kind: str, node: Schema) -> str:
        keywords = json_schemas.KEYWORDS_BY_KIND.get("number" if kind == "integer" else kind, set())
        node = {"type": kind} | {key: value for key, value in node.items() if key in keywords}
        if kind == "object" and _is_plain_object(node):
            syntax = MemberSyntax(self._key, self._other_key, self.value, self.SEPARATOR)
            return f'"{{" {self._members(node, syntax)} "}}"'
        if kind == "array" and _is_plain_array(node):
            return f'"[" {self._items(node)} "]"'
        if kind in ("boolean", "null"):
            return self._constants([None] if kind == "null" else [True, False])
        return self._string(node) if kind == "string" else self._delegated(node)

    def _items(self, node: Schema) -> str:
        least: int = node.get("minItems", 0)
        most: int | None = node.get("maxItems")
        # The first item has no separator before it, so it is always listed.
        rest = node.get("items", True)
        listed = (node.get("prefixItems") or [rest])[:most]
        separator, items = quoted(self.SEPARATOR), '""'
        if rest is not False and most != len(listed):
            repeats = f"{max(least - len(listed), 0)},{'' if most is None else most - len(listed)}"
            items = f"({separator} {self._rules.rule(self.value(rest))}){{{repeats}}}"
        for index in reversed(range(len(listed))):
            body = f"{separator if index else ''} {self.value(listed[index])} {items}"
            items = self._rules.rule(body) + "?" * (index >= least)
        return items

    def _members(self, node: Schema, syntax: MemberSyntax) -> str:
        """Each property may come once, in any order, and the required ones must."""
        listed, others = node.get("properties", {}), node.get("additionalProperties", True)
        required = list(dict.fromkeys(node.get("required", [])))
        names = [*required, *(n for n in listed if n not in required and listed[n] is not False)]
        members = [
            self._rules.rule(f"{syntax.key(name)} {syntax.value(listed.get(name, others))}")
            for name in names
        ]
        tracked, free = members[:_TRACKED], members[_TRACKED:]
        if others is not False:
            free.append(f"{syntax.other_key([*required, *listed])} {syntax.value(others)}")
        separator = quoted(syntax.separator)
        repeatable = self._rules.rule(any_of(free)) if free else None
        run = f"({separator} {repeatable})*" if repeatable else ""
        starts = [] if required else ['""']
        if not tracked:
            return any_of([*starts, f"{repeatable} {run}"] if repeatable else starts)

        # The parameter has a bit for each property that has been written. The required come first.
        rest = self._rules.new_name()
        steps = [f'"" %if is_ones([0:{len(required)}])' if required else '""']
        for bit, member in enumerate(tracked):
            starts.append(f"{member} {rest}::{1 << bit:#x}")
            steps.append(f"{separator} {member} {rest}::set_bit({bit}) %if bit_clear({bit})")
        if repeatable:
            starts.append(f"{repeatable} {rest}::0x0")
            steps.append(f"{separator} {repeatable} {rest}::_")
        self._rules.define(rest, " | ".join(steps), "::_")
        return self._rules.rule(" | ".join(starts))

    def _bare_members(self, syntax: MemberSyntax) -> str:
        """The arguments of a syntax that has a form of its own for them, and so cannot delegate."""

        @cache
        def members(text: str) -> str:
            node = self._constraints(json.loads(text))
            if options := self._options(node):
                return self._rules.rule(any_of(members(json.dumps(each)) for each in options))
            if not _is_plain_object(node) and self._is_strict:
                raise OptionError("this model's calls can hold only a list of properties")
            if "patternProperties" in node:
                node["additionalProperties"] = True
            plain = {key: value for key, value in node.items() if key in _PLAIN_OBJECT}
            return self._members(plain if _is_plain_object(plain) else {}, syntax)

        return members(json.dumps(self._root))

    def _key(self, name: str) -> str:
        return f'{quoted(json.dumps(name, ensure_ascii=False))} ": "'

    def _other_key(self, names: list[str]) -> str:
        # An escape could spell one of the names in another way.
        known = [json.dumps(name, ensure_ascii=False) for name in names]
        return f'{self._other_than(_UNESCAPED_STRING if names else _JSON_STRING, known)} ": "'

    def _other_than(self, pattern: str, texts: Iterable[str]) -> str:
        excluded = " | ".join(map(quoted, dict.fromkeys(texts)))
        return self._rules.terminal(f"{pattern} & ~({excluded})" if excluded else pattern)

    def _string(self, node: Schema) -> str:
        return self._delegated(node)

    def _constants(self, values: list[Any]) -> str:
        return self._delegated({"enum": values})

    def _delegated(self, node: Schema) -> str:
        if '"$ref"' in json.dumps(node):
            node = self._with_root(node)
        return self._rules.json(node, is_strict=self._is_strict)

    def _with_root(self, node: Schema) -> Schema:
        """A schema that stands alone, with the root as a definition that its references lead to."""
        alone = copy.deepcopy(node)
        _move_references(alone)
        return alone | {"$defs": {"root": self._moved_root}}

    @cached_property
    def _moved_root(self) -> Schema:
        root = copy.deepcopy(self._root)
        _move_references(root)
        return {key: value for key, value in root.items() if key not in ("$id", "$schema")}


def raw_string_pattern(node: Schema) -> str:
    """The pattern of a string that is written without escapes. Its `format` is not enforced."""
    least, most = node.get("minLength", 0), node.get("maxLength", "")
    if type(least) is not int or not (most == "" or type(most) is int):
        raise OptionError("minLength and maxLength must be whole numbers")
    patterns = [f"/(?s:.{{{least},{most}}})/"]
    if (pattern := node.get("pattern")) is not None:
        if not isinstance(pattern, str) or pattern.endswith("\\"):
            raise OptionError("pattern must be a regular expression")
        # JSON Schema searches for a pattern, while a terminal must match as a whole.
        before = "" if pattern.startswith("^") else "(?s:.*)"
        after = "" if pattern.endswith("$") and not pattern.endswith("\\$") else "(?s:.*)"
        inner = pattern[0 if before else 1 : None if after else -1]
        patterns.append(f"/{before}(?:{regex_to_lark(inner, 'dw')}){after}/")
    return f"({' & '.join(patterns)})"


def _is_plain_object(node: Schema) -> bool:
    required = node.get("required", [])
    return (
        node.keys() <= {"type", *_PLAIN_OBJECT}
        and isinstance(node.get("properties", {}), dict)
        and isinstance(required, list)
        and all(isinstance(name, str) for name in required)
        and len(required) <= _TRACKED
    )


def _is_plain_array(node: Schema) -> bool:
    least, most = node.get("minItems", 0), node.get("maxItems", 2**31)
    listed, rest = node.get("prefixItems", []), node.get("items", True)
    return (
        node.keys() <= {"type", *_PLAIN_ARRAY}
        and isinstance(listed, list)
        and type(least) is type(most) is int
        and 0 <= least <= most <= 2**31
        and (
            isinstance(rest, dict)
            or rest is True
            or (rest is False and len(listed) >= max(least, 1))
        )
    )


def _move_references(schema: Schema) -> None:
    for _, node in list(json_schemas.subschemas(schema)):
        if isinstance(reference := node.get("$ref"), str) and f"{reference}/".startswith("#/"):
            node["$ref"] = "#/$defs/root" + reference[1:]
