"""The functions that a model is offered, and which of them it may or must call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from foredraft._text.json_schemas import KINDS
from foredraft._types.errors import OptionError
from foredraft._types.validation import checked, json_object

_NO_PARAMETERS: dict[str, Any] = {"properties": {}}
_PLAIN_KEYWORDS = {"type", "properties", "required", "title", "description", "$defs", "$schema"}


class Function(Struct, omit_defaults=True, forbid_unknown_fields=True):
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,128}$(?!\n)")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def arguments_schema(self) -> dict[str, Any]:
        """Returns the schema of the arguments, which must be an object.

        If the schema just lists its properties, no other property is allowed.
        """
        schema = json_object(f"the parameters of {self.name}", self.parameters or _NO_PARAMETERS)
        if not self.strict and schema.get("type") not in KINDS:  # It may be "dict", for example.
            schema["type"] = "object"
        if schema.setdefault("type", "object") != "object":
            raise OptionError(f"the parameters of {self.name} must have the type 'object'")
        properties, required = schema.get("properties"), schema.get("required", [])
        if schema.keys() <= _PLAIN_KEYWORDS and _lists_all(properties, required):
            schema["additionalProperties"] = False
        return schema


class Tool(Struct, tag="function"):
    function: Function


class AllowedToolList(Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedToolsChoice(Struct, tag="allowed_tools"):
    """Limits the calls to some tools while the prompt shows them all, and so stays cached."""

    allowed_tools: AllowedToolList


ToolChoice = Literal["auto", "none", "required"] | Tool | AllowedToolsChoice


@dataclass(frozen=True)
class ToolSet:
    offered: list[dict[str, Any]]  # The tools that the prompt shows.
    callable: list[Function]
    is_required: bool
    is_parallel: bool

    @classmethod
    def of(cls, tools: object, choice: object, *, parallel: bool = True) -> "ToolSet | None":
        listed: list[Tool] = checked("tools", tools, list[Tool] | None) or []
        if isinstance(choice, Mapping):
            choice = {"type": "function", **choice}
        chosen: ToolChoice = checked("tool_choice", choice, ToolChoice)
        parallel = checked("parallel_tool_calls", parallel, bool)
        functions = {tool.function.name: tool.function for tool in listed}
        if len(functions) < len(listed):
            raise OptionError("two of the tools have the same name")
        offered = msgspec.to_builtins(listed)

        def named(tool: Tool) -> Function:
            if (name := tool.function.name) not in functions:
                raise OptionError(f"tool_choice names {name}, which is not among the tools")
            return functions[name]

        if isinstance(chosen, Tool):
            return cls(offered, [named(chosen)], is_required=True, is_parallel=False)
        if isinstance(chosen, AllowedToolsChoice):
            if not (allowed := chosen.allowed_tools).tools:
                raise OptionError("tool_choice allows no tool; use 'none' for that")
            return cls(
                offered, list(map(named, allowed.tools)), allowed.mode == "required", parallel
            )
        if not listed:
            if chosen == "required":
                raise OptionError("tool_choice is 'required', but there are no tools")
            return None
        # The tools are hidden, or the model would write something close to a call anyway.
        if chosen == "none":
            return cls([], [], is_required=False, is_parallel=False)
        return cls(offered, list(functions.values()), chosen == "required", parallel)


def _lists_all(properties: object, required: object) -> bool:
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return False
    return all(isinstance(name, str) and name in properties for name in required)
