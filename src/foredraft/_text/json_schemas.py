"""Finds the subschemas of a JSON Schema, and follows its references."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]
SchemaPath = tuple[str | int, ...]

KINDS = ("string", "integer", "number", "boolean", "null", "array", "object")
# The keywords that llguidance can enforce, by the kind of value that they apply to.
KEYWORDS_BY_KIND = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems"},
    "object": {
        *("properties", "required", "additionalProperties", "patternProperties"),
        *("minProperties", "maxProperties"),
    },
}
ENFORCED = {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}.union(
    *KEYWORDS_BY_KIND.values()
)
NEVER_ENFORCED = {
    *("not", "if", "uniqueItems", "contains", "propertyNames", "dependencies"),
    *("dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
}

_MAPS_OF_SCHEMAS = ("properties", "patternProperties")
_HOLDERS_OF_SCHEMAS = (
    *("items", "prefixItems", "additionalItems", "additionalProperties"),
    *("anyOf", "oneOf", "allOf"),
)


def subschemas(root: Schema) -> Iterator[tuple[SchemaPath, Schema]]:
    """Yields once each subschema that applies to some value. The caller may edit it meanwhile."""
    queue: deque[tuple[SchemaPath, Any]] = deque([((), root)])
    seen = set()
    while queue:
        path, node = queue.popleft()
        if not isinstance(node, dict) or path in seen:
            continue
        seen.add(path)
        yield path, node
        for keyword, value in node.items():
            if keyword in _MAPS_OF_SCHEMAS and isinstance(value, dict):
                queue += [((*path, keyword, name), each) for name, each in value.items()]
            elif keyword in _HOLDERS_OF_SCHEMAS and isinstance(value, list):
                queue += [((*path, keyword, index), each) for index, each in enumerate(value)]
            elif keyword in _HOLDERS_OF_SCHEMAS:
                queue.append(((*path, keyword), value))
            elif keyword == "$ref" and (target := resolve(root, value)):
                queue.append(target)


def resolve(root: Schema, reference: object) -> tuple[SchemaPath, Schema | bool] | None:
    """The path and the subschema that a JSON pointer leads to, or None if it leads to none."""
    if not isinstance(reference, str) or not f"{reference}/".startswith("#/"):
        return None
    path: list[str | int] = []
    node: Any = root
    for step in reference.split("/")[1:]:
        name = unquote(step).replace("~1", "/").replace("~0", "~")
        try:
            path.append(int(name) if isinstance(node, list) else name)
            node = node[path[-1]]
        except (LookupError, TypeError, ValueError):
            return None
    return (tuple(path), node) if isinstance(node, dict | bool) else None


def kind_of(value: object) -> str:
    kinds = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}
    return "null" if value is None else kinds.get(type(value), "object")


def kinds_in(node: Schema) -> list[str]:
    """The kinds of value that the schema's own keywords speak of."""
    if "type" in node:
        named = node["type"] if isinstance(node["type"], list) else [node["type"]]
        return [kind for kind in KINDS if kind in named]
    implied = [kind for kind, keywords in KEYWORDS_BY_KIND.items() if keywords & node.keys()]
    return implied or [kind for kind in KINDS if kind != "integer"]


def combined_with(root: Schema, schema: object) -> list[Schema]:
    """The schema, and once each that describes the same value: its references and alternatives."""
    nodes = [schema] if isinstance(schema, dict) else []
    seen = {id(schema)}
    for node in nodes:
        for part in (part for _, parts in _combinations(root, node) for part in parts):
            if isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                nodes.append(part)
    return nodes


def possible_kinds(root: Schema, schema: object) -> set[str]:
    """The kinds of value that may fit the schema. There may be too many."""
    known: dict[int, set[str]] = {}  # Without this, shared references would take exponential time.

    def visit(node: object) -> set[str]:
        if not isinstance(node, dict):
            return set(KINDS)
        if id(node) not in known:
            known[id(node)] = kinds = _own_kinds(node)
            for combine, parts in _combinations(root, node):
                kinds = kinds & combine(*map(visit, parts))
            known[id(node)] = kinds
        return known[id(node)]

    return visit(schema)


def _own_kinds(node: Schema) -> set[str]:
    kinds = set(kinds_in(node))
    if isinstance(values := [node["const"]] if "const" in node else node.get("enum"), list):
        kinds = {kind_of(value) for value in values}
    return kinds | {"integer"} if "number" in kinds else kinds


def _combinations(
    root: Schema, node: Schema
) -> Iterator[tuple[Callable[..., set[str]], list[Any]]]:
    """Yields each list of schemas that the node combines, with the operation that combines them."""
    if target := resolve(root, node.get("$ref")):
        yield set.intersection, [target[1]]
    for keyword in ("anyOf", "oneOf", "allOf"):
        if isinstance(parts := node.get(keyword), list) and parts:
            yield set.intersection if keyword == "allOf" else set.union, parts


def merged(first: Schema, second: Schema) -> Schema | None:
    """One schema for the values that fit both, or None if their keywords cannot just be pooled."""
    result = first | second
    for keyword in first.keys() & second.keys():
        mine, theirs = first[keyword], second[keyword]
        if keyword == "required" and isinstance(mine, list) and isinstance(theirs, list):
            result[keyword] = mine + theirs
        elif keyword == "properties" and isinstance(mine, dict) and isinstance(theirs, dict):
            both = {name: {"allOf": [mine[name], theirs[name]]} for name in mine.keys() & theirs}
            result[keyword] = mine | theirs | both
        elif mine != theirs:
            return None
    # These keywords apply to what others in their own schema leave, so they may gain no such other.
    for rest, listing in (("additionalProperties", "properties"), ("items", "prefixItems")):
        for one, other in ((first, second), (second, first)):
            if rest in one and (listing in other or "patternProperties" in other):
                return None
    return result
