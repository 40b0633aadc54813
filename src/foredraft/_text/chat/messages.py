"""Turns messages as clients write them into what chat templates expect."""

from collections.abc import Mapping
from typing import Any

from foredraft._types.errors import OptionError
from foredraft._types.validation import checked, json_object

Message = Mapping[str, Any]
Conversation = list[dict[str, Any]]


def normalise(messages: object, *, knows_developer: bool) -> Conversation:
    """Returns a copy in which each content is a string, and each call's arguments an object.

    Other fields are passed through unchanged.
    """
    conversation: Conversation = checked("a conversation", messages, list[dict[str, Any]])
    if not conversation:
        raise OptionError("the conversation is empty")
    for number, message in enumerate(conversation, 1):
        location = f"message {number}"
        role = checked(f"the role of {location}", message.get("role"), str)
        if role == "developer" and not knows_developer:
            message["role"] = "system"
        for name in ("function_call", "audio"):
            if message.pop(name, None) is not None:
                raise OptionError(f"{location} has {name}, which is not supported")
        calls = message.pop("tool_calls", None)
        if calls := checked(f"the tool_calls of {location}", calls, list[dict[str, Any]] | None):
            message["tool_calls"] = [_call(call, location) for call in calls]
        content = message.get("content")
        if content is None and role == "assistant":
            content = ""
        message["content"] = _text(content, location)
    return conversation


def _text(content: object, location: str) -> str:
    if not isinstance(content, list):
        return str(checked(f"the content of {location}", content, str))
    texts = []
    for part in checked(f"the content of {location}", content, list[dict[str, Any]]):
        if (kind := part.get("type")) not in ("text", "refusal"):
            raise OptionError(
                f"{location} has a part of type {kind!r:.40}, and only text is supported"
            )
        texts.append(checked(f"the {kind} in {location}", part.get(kind), str))
    return "\n".join(texts)


def _call(call: dict[str, Any], location: str) -> dict[str, Any]:
    function = checked(f"the function called in {location}", call.get("function"), dict[str, Any])
    name = checked(f"the function's name in {location}", function.get("name"), str)
    arguments = function.get("arguments") or {}
    try:
        arguments = json_object(f"the arguments in {location}", arguments)
    except OptionError:
        # A string that is not valid JSON is kept, since the call may have been cut short.
        if not isinstance(arguments, str):
            raise
    return {"type": "function", **call, "function": {"name": name, "arguments": arguments}}
