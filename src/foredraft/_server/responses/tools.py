"""Turns function tools, custom tools and their namespaces into chat's functions."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec import Struct

from foredraft._server.adapting import function_tool, unsupported
from foredraft._server.errors import ApiError, Json
from foredraft._server.request_body import convert

CUSTOM_INPUT = "input"  # A custom tool takes free text, and is a function with this one parameter.


class _InputFormat(Struct):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _ToolDefinition(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: _InputFormat | None = None
    tools: list[Json] | None = None


class _NamedTool(Struct):
    name: str
    namespace: str | None = None


class _AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[_NamedTool]


class OfferedTool(NamedTuple):
    namespace: str | None
    name: str
    is_custom: bool
    function: Json  # As chat takes it.


def qualified(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def offered_tools(
    tools: list[Json], path: str = "tools", namespace: str | None = None
) -> Iterator[OfferedTool]:
    for index, given in enumerate(tools):
        kind, place = given.get("type"), f"{path}[{index}]"
        if kind not in ("function", "custom") and (kind != "namespace" or namespace):
            raise unsupported(
                place, f"the tool {kind!r:.60} is hosted or built in; use function or custom tools"
            )
        tool = convert(given, _ToolDefinition, place)
        if kind == "namespace":
            for member in offered_tools(tool.tools or [], f"{place}.tools", tool.name):
                function = member.function["function"]
                texts = filter(None, [tool.description, function["description"]])
                function["description"] = "\n".join(texts) or None
                yield member
            continue
        if kind == "custom":
            tool.parameters = _custom_parameters(tool.format)
            # A regex that cannot be enforced is then refused.
            tool.strict = bool(tool.format and tool.format.syntax == "regex") or None
        name = qualified(namespace, tool.name)
        function = function_tool(place, name, tool.description, tool.parameters, tool.strict)
        yield OfferedTool(namespace, tool.name, kind == "custom", function)


def chat_tool_choice(choice: str | Json) -> str | Json:
    if isinstance(choice, str):
        return choice
    if choice.get("type") in ("function", "custom"):
        return _chosen(convert(choice, _NamedTool, "tool_choice"))
    if choice.get("type") == "allowed_tools":
        allowed = convert(choice, _AllowedTools, "tool_choice")
        listed = {"mode": allowed.mode, "tools": list(map(_chosen, allowed.tools))}
        return {"type": "allowed_tools", "allowed_tools": listed}
    message = f"tool_choice of type {choice.get('type')!r:.60} is not supported"
    raise ApiError(400, message, param="tool_choice")


def _chosen(tool: _NamedTool) -> Json:
    return {"type": "function", "function": {"name": qualified(tool.namespace, tool.name)}}


def _custom_parameters(form: _InputFormat | None) -> Json:
    """The input is written inside a call's string, where a Lark grammar can only be shown."""
    text = {"type": "string", "description": "The whole input of the tool, as plain text."}
    if form and form.type == "grammar" and form.syntax == "regex":
        text["pattern"] = f"^(?:{form.definition})$"
    elif form and form.type == "grammar":
        text["description"] += f" It must fit this Lark grammar:\n{form.definition}"
    return {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
