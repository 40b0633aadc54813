"""Helpers for turning a Responses or Messages request into a chat completion request."""

from typing import Any

import msgspec

from foredraft._server.chat import ChatCompletionRequest
from foredraft._server.errors import ApiError, Json
from foredraft._server.protocol import SamplingFields
from foredraft._server.request_body import convert, parse_fields
from foredraft._text.chat.tools import Function


def chat_request(body: SamplingFields, **fields: Any) -> ChatCompletionRequest:
    """Combines the sampling fields of `body` with `fields`, and validates the result as chat's."""
    shared = {name: getattr(body, name) for name in SamplingFields.__struct_fields__}
    given = {name: value for name, value in fields.items() if value is not None}
    return parse_fields(msgspec.to_builtins(shared, str_keys=True) | given, ChatCompletionRequest)


def function_tool(
    path: str, name: str, description: str | None, parameters: Any, strict: Any
) -> Json:
    """`path` says where the client wrote the tool, for an error."""
    function = {
        "name": name,
        "description": description,
        "parameters": parameters,
        "strict": strict,
    }
    convert(function, Function, path)
    return {"type": "function", "function": function}


def function_call(id_: str, name: str, arguments: str | Json) -> Json:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def schema_format(schema: Json, strict: bool | None) -> Json:
    return {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}


def unsupported(path: str, what: str) -> ApiError:
    return ApiError(400, f"{path}: {what}", param=path, code="unsupported_parameter")
