"""Turns the items of a request's input into chat messages."""

from typing import Literal

from msgspec import Struct

from foredraft._server.adapting import function_call, unsupported
from foredraft._server.blocks import unpack_thought
from foredraft._server.errors import Json
from foredraft._server.request_body import convert
from foredraft._server.responses.tools import CUSTOM_INPUT, qualified

_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}


# Clients send items back with ids and statuses, so these ignore unknown fields.
class _MessageItem(Struct):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Json]


class _TextPart(Struct):
    text: str


class _ReasoningItem(Struct):
    summary: list[_TextPart] | None = None
    content: list[_TextPart] | None = None
    encrypted_content: str | None = None


class _CallItem(Struct):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""


class _OutputItem(Struct):
    output: str | list[Json]
    call_id: str | None = None


def messages_of(items: list[Json]) -> list[Json]:
    """A thought, prose and calls that follow each other in this order are one turn."""
    messages: list[Json] = []

    def turn(*later_fields: str) -> Json:
        """The assistant's current message, or a new one if that has one of these fields already."""
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(map(last.get, later_fields)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items):
        path = f"input[{index}]"
        match kind := item.get("type") or ("message" if "role" in item else "item_reference"):
            case "message":
                message = convert(item, _MessageItem, path)
                content = _text(message.content, f"{path}.content")
                if message.role == "assistant":
                    turn("content", "tool_calls")["content"] = content
                else:
                    messages.append({"role": message.role, "content": content})
            case "reasoning":
                if thought := _thought(convert(item, _ReasoningItem, path)):
                    fields = ("reasoning_content", "content", "tool_calls")
                    turn(*fields)["reasoning_content"] = thought
            case "function_call" | "custom_tool_call":
                call = convert(item, _CallItem, path)
                name = qualified(call.namespace, call.name)
                arguments = (
                    call.arguments if kind == "function_call" else {CUSTOM_INPUT: call.input}
                )
                calls = turn().setdefault("tool_calls", [])
                calls.append(function_call(call.call_id, name, arguments))
            case "function_call_output" | "custom_tool_call_output":
                result = convert(item, _OutputItem, path)
                content = _text(result.output, f"{path}.output")
                messages.append(
                    {"role": "tool", "tool_call_id": result.call_id, "content": content}
                )
            case "item_reference":
                raise unsupported(
                    path, "an item_reference needs stored state; send the item itself"
                )
            case _:
                raise unsupported(path, f"an item of type {kind!r:.60} is not supported")
    return messages


def _thought(item: _ReasoningItem) -> str:
    written = "\n\n".join(part.text for part in item.content or item.summary or ())
    return unpack_thought(item.encrypted_content) or written


def _text(content: str | list[Json], path: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for index, part in enumerate(content):
        kind = convert(part.get("type"), str, f"{path}[{index}].type")
        if not (key := _TEXT_KEYS.get(kind)):
            raise unsupported(f"{path}[{index}]", f"only text is supported, and not {kind!r:.60}")
        texts.append(convert(part.get(key), str, f"{path}[{index}].{key}"))
    return "\n".join(texts)
