"""Turns messages and their blocks of content into chat messages."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from foredraft._server.adapting import function_call, unsupported
from foredraft._server.blocks import unpack_thought
from foredraft._server.errors import Json
from foredraft._server.request_body import convert

Content = str | list[Json]

# Claude Code begins its system prompt with a block that changes, and so would miss the cache.
_BILLING_HEADER = "x-anthropic-billing-header:"


# Clients send blocks back with every field that they came with, so these ignore unknown fields.
class InputMessage(Struct):
    role: Literal["user", "assistant", "system"]
    content: Content


class _ThinkingBlock(Struct):
    thinking: str
    signature: str | None = None


class _ToolUseBlock(Struct):
    id: str
    name: str
    input: Json


class _ToolResultBlock(Struct):
    tool_use_id: str
    content: Content | None = None
    is_error: bool | None = None


def chat_messages(system: Content, messages: list[InputMessage]) -> list[Json]:
    texts = [each for each in _texts(system, "system") if not each.startswith(_BILLING_HEADER)]
    conversation = [{"role": "system", "content": "\n".join(texts)}] if any(texts) else []
    for index, message in enumerate(messages):
        path = f"messages[{index}].content"
        if isinstance(message.content, str):
            conversation.append({"role": message.role, "content": message.content})
        elif message.role == "assistant":
            conversation.append(_assistant_message(message.content, path))
        else:
            conversation += _results_and_text(message.role, message.content, path)
    return conversation


def _assistant_message(blocks: list[Json], path: str) -> Json:
    thoughts, texts, calls = [], [], []
    for index, block in enumerate(blocks):
        place = f"{path}[{index}]"
        if block.get("type") == "thinking":
            thought = convert(block, _ThinkingBlock, place)
            thoughts.append(thought.thinking or unpack_thought(thought.signature))
        elif block.get("type") == "tool_use":
            call = convert(block, _ToolUseBlock, place)
            calls.append(function_call(call.id, call.name, call.input))
        elif block.get("type") != "redacted_thinking":  # Only Anthropic can read that.
            texts.append(_text(block, place))
    optional = {"reasoning_content": "\n\n".join(filter(None, thoughts)), "tool_calls": calls}
    message = {"role": "assistant", "content": "\n".join(texts)}
    return message | {name: value for name, value in optional.items() if value}


def _results_and_text(role: str, blocks: list[Json], path: str) -> Iterator[Json]:
    """Results come first, because a template expects them right after their calls."""
    texts = []
    for index, block in enumerate(blocks):
        place = f"{path}[{index}]"
        if block.get("type") != "tool_result":
            texts.append(_text(block, place))
            continue
        result = convert(block, _ToolResultBlock, place)
        text = "\n".join(_texts(result.content or "", f"{place}.content"))
        content = f"Error: {text}" if result.is_error else text
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
    if texts or not blocks:
        yield {"role": role, "content": "\n".join(texts)}


def _texts(content: Content, path: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [_text(block, f"{path}[{index}]") for index, block in enumerate(content)]


def _text(block: Json, path: str) -> str:
    match block:
        case {"type": "text"}:
            return convert(block.get("text"), str, f"{path}.text")
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            if block.get("citations") == {"enabled": True}:
                raise unsupported(f"{path}.citations", "citations are not supported")
            parts = block.get("title"), block.get("context"), text
            return "\n".join(part for part in parts if isinstance(part, str))
    raise unsupported(path, f"a block of type {block.get('type')!r:.60} is not supported here")
