"""Turns messages and their blocks of content into chat messages."""

from collections.abc import Iterator
from itertools import groupby
from typing import Literal

from msgspec import Struct

from foredraft._server.adapting import function_call, unsupported
from foredraft._server.blocks import unpack_thought
from foredraft._server.errors import Json
from foredraft._server.request_body import convert

Content = str | list[Json]
_PlacedBlock = tuple[str, Json]  # A block's path in the body, and the block.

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
    # Messages of one role that follow each other are a single turn.
    for role, run in groupby(enumerate(messages), lambda each: each[1].role):
        blocks = [each for index, message in run for each in _blocks(index, message.content)]
        if role == "assistant":
            conversation.append(_assistant_message(blocks))
        else:
            conversation += _results_and_text(role, blocks)
    return conversation


def _blocks(index: int, content: Content) -> list[_PlacedBlock]:
    listed = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [(f"messages[{index}].content[{at}]", block) for at, block in enumerate(listed)]


def _assistant_message(blocks: list[_PlacedBlock]) -> Json:
    thoughts, texts, calls = [], [], []
    for place, block in blocks:
        if block.get("type") == "thinking":
            thought = convert(block, _ThinkingBlock, place)
            thoughts.append(thought.thinking or unpack_thought(thought.signature))
        elif block.get("type") == "tool_use":
            call = convert(block, _ToolUseBlock, place)
            calls.append(function_call(call.id, call.name, call.input))
        elif block.get("type") != "redacted_thinking":  # Only Anthropic can read that.
            texts.append(_text(block, place))
    optional = {"reasoning_content": "\n\n".join(filter(None, thoughts)), "tool_calls": calls}
    message = {"role": "assistant", "content": "".join(texts)}
    return message | {name: value for name, value in optional.items() if value}


def _results_and_text(role: str, blocks: list[_PlacedBlock]) -> Iterator[Json]:
    """Results come first, because a template expects them right after their calls."""
    texts = []
    for place, block in blocks:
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
