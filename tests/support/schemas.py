"""Schemas and tools small enough that a random model soon comes to their end."""

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "dog"]}, "maxItems": 3},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 10}},
    "required": ["city"],
}
_NUMBER = {"type": "integer", "minimum": 0, "maximum": 99}
# After either key the lexer is in the same state, but what may follow differs.
EITHER = {
    "anyOf": [
        {"properties": properties, "required": list(properties), "additionalProperties": False}
        for properties in ({"a": _NUMBER, "x": {"enum": [1, 2]}}, {"b": _NUMBER})
    ],
    "type": "object",
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Sky.", "parameters": CITY},
    },
    {"type": "function", "function": {"name": "time"}},
]

# These strain llguidance.
SLOW_NUMBER = {"properties": {"n": {"type": "integer", "multipleOf": 999983}}, "required": ["n"]}
ENDLESS_REGEX = "((a{1000}){1000}){1000}"
MANY_STATES_REGEX = "[a-z ]*[aeiou][a-z ]{30}"  # Nearly every text has a lexer state of its own.


def _nested(schema):
    for _ in range(25):
        schema = {"items": schema}
    return schema


CHAINED_REFERENCES = {
    "properties": {"a": {"$ref": "#/$defs/0"}},
    "$defs": {str(at): _nested({"$ref": f"#/$defs/{at + 1}"}) for at in range(150)} | {"150": {}},
}


def tool(parameters, name="count", **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}
