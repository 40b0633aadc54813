"""Rewrites a conversation into the messages that one chat template can write.

Many templates silently drop what they do not know, such as a second system message, or a call.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from foredraft._text.calls.formats import HERMES, MISTRAL, MISTRAL_LIST, CallFormat
from foredraft._text.calls.json_arguments import JSON_ARGUMENTS
from foredraft._text.calls.syntax import to_json
from foredraft._text.chat.dialect import THOUGHT_FIELDS, Dialect
from foredraft._text.chat.messages import Conversation
from foredraft._text.reply.thought import THINK

_SYSTEM_ROLES = ("system", "developer")
_TOOLS_PROMPT = """You can call these functions:
{tools}

When one of them would help, answer with a call in exactly this form:
<tool_call>
{{"name": "NAME", "arguments": {{"PARAMETER": VALUE}}}}
</tool_call>
Its result will come back in <tool_response> tags. Otherwise, answer in plain words."""

_Message = dict[str, Any]


def adapt(
    conversation: Conversation, tools: Sequence[Mapping[str, Any]], dialect: Dialect
) -> Conversation:
    """If the template has no call format of its own, this describes the tools in a message."""
    if uses_tools := bool(tools) or any("tool_calls" in message for message in conversation):
        conversation = _with_calls_adapted(conversation, dialect)
        if tools and not dialect.own_call_format:
            conversation = _with_tools_described(conversation, tools)
    conversation = [_with_thought_placed(each, dialect) for each in conversation]
    return _with_system_placed(conversation, dialect, uses_tools)


def alternating(conversation: Conversation) -> Conversation:
    """For a template that wants the user and the assistant to take turns."""
    turns: Conversation = []
    awaits_reply = has_begun = False
    for message in _with_runs_joined(conversation):
        if (role := message["role"]) == "user" and awaits_reply:
            turns.append({"role": "assistant", "content": "OK."})
        elif role == "assistant" and not has_begun:
            turns.append({"role": "user", "content": "Hello."})
        turns.append(message)
        if role not in _SYSTEM_ROLES:
            awaits_reply, has_begun = role != "assistant" or "tool_calls" in message, True
    return turns


def _with_runs_joined(conversation: Conversation) -> Iterator[_Message]:
    for role, group in groupby(conversation, lambda message: message["role"]):
        *earlier, last = run = list(group)
        is_text = all(isinstance(each["content"], str) for each in run)
        if (
            role in ("user", "assistant")
            and is_text
            and all("tool_calls" not in m for m in earlier)
        ):
            yield run[0] | last | {"content": _join(*(each["content"] for each in run))}
        else:
            yield from run


def _with_calls_adapted(conversation: Conversation, dialect: Dialect) -> Conversation:
    own = dialect.own_call_format
    form = own or HERMES
    if form.syntax is not JSON_ARGUMENTS:
        conversation = list(map(_with_object_arguments, conversation))
    if form in (MISTRAL, MISTRAL_LIST):
        conversation = list(_with_short_ids(conversation))
    if form.separator is None:
        conversation = list(_one_call_at_a_time(conversation))
    if not (own and dialect.writes_calls):
        if own and dialect.leaves_thoughts_to_caller:
            conversation = _with_current_thoughts_as_text(conversation)
        conversation = [_with_calls_as_text(message, form) for message in conversation]
    if not (own and dialect.writes_results):
        conversation = list(_with_results_as_text(conversation))
    return conversation


def _with_object_arguments(message: _Message) -> _Message:
    """The arguments of a call that was cut short are a string, which only JSON can hold."""
    for call in message.get("tool_calls", []):
        if isinstance(text := call["function"]["arguments"], str):
            call["function"]["arguments"] = {"arguments": text}
    return message


def _with_short_ids(conversation: Conversation) -> Iterator[_Message]:
    """Mistral's templates refuse any id but one of nine letters and digits."""

    def short(id_: object) -> str:
        if isinstance(id_, str) and re.fullmatch("[A-Za-z0-9]{9}", id_):
            return id_
        return hashlib.sha256(ascii(id_).encode()).hexdigest()[:9]

    unanswered: list[str] = []
    for number, message in enumerate(conversation):
        if calls := message.get("tool_calls"):
            unanswered = [short(call.get("id") or (number, at)) for at, call in enumerate(calls)]
            calls = [call | {"id": id_} for call, id_ in zip(calls, unanswered, strict=True)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            in_order = unanswered.pop(0) if unanswered else None
            message = message | {"tool_call_id": short(message.get("tool_call_id") or in_order)}
        yield message


def _one_call_at_a_time(conversation: Conversation) -> Iterator[_Message]:
    """Gives each call a message of its own, followed by its result."""
    at = 0
    while at < len(conversation):
        message, at = conversation[at], at + 1
        if len(calls := message.get("tool_calls", [])) < 2:
            yield message
            continue
        results = []
        while at < len(conversation) and conversation[at]["role"] == "tool":
            results.append(conversation[at])
            at += 1
        positions = {str(call.get("id")): index for index, call in enumerate(calls)}
        results.sort(key=lambda result: positions.get(str(result.get("tool_call_id")), len(calls)))
        for index, call in enumerate(calls):
            yield (message if index == 0 else {"role": "assistant", "content": ""}) | {
                "tool_calls": [call]
            }
            yield from results[index : index + 1]
        yield from results[len(calls) :]


def _with_current_thoughts_as_text(conversation: Conversation) -> Conversation:
    """Keeps the thoughts behind the calls since the user last spoke, as most templates do.

    SmolLM3 ends a tool loop with an answer more often when it sees them.
    """
    written = list(conversation)
    for at, message in reversed(list(enumerate(conversation))):
        if message["role"] == "user":
            break
        if "tool_calls" in message and (thought := _thought_of(message)):
            parts = [THINK.opening + thought + THINK.closing, message["content"]]
            written[at] = message | {"content": "\n".join(filter(None, parts))}
    return written


def _with_calls_as_text(message: _Message, form: CallFormat) -> _Message:
    rest = dict(message)
    if not (functions := [call["function"] for call in rest.pop("tool_calls", [])]):
        return message
    return rest | {"content": "\n".join(filter(None, [message["content"], form.write(functions)]))}


def _with_results_as_text(conversation: Conversation) -> Iterator[_Message]:
    for is_result, group in groupby(conversation, lambda message: message["role"] == "tool"):
        if is_result:
            results = [f"<tool_response>\n{each['content']}\n</tool_response>" for each in group]
            yield {"role": "user", "content": "\n".join(results)}
        else:
            yield from group


def _with_tools_described(
    conversation: Conversation, tools: Sequence[Mapping[str, Any]]
) -> Conversation:
    note = _TOOLS_PROMPT.format(tools="\n".join(to_json(tool["function"]) for tool in tools))
    first, *rest = conversation
    if first["role"] in _SYSTEM_ROLES:
        return [first | {"content": f"{first['content']}\n\n{note}"}, *rest]
    return [{"role": "system", "content": note}, *conversation]


def _with_thought_placed(message: _Message, dialect: Dialect) -> _Message:
    if message["role"] != "assistant":
        return message
    thought = _thought_of(message)
    has_prose_and_calls = message["content"] and "tool_calls" in message
    if has_prose_and_calls and dialect.thought_field and not dialect.writes_prose_before_calls:
        thought = _join(thought, message["content"])
        message = {key: value for key, value in message.items() if key not in THOUGHT_FIELDS}
        message["content"] = ""
    return dialect.with_thought(message, thought) if thought else message


def _thought_of(message: _Message) -> str:
    given = (message.get(field) for field in THOUGHT_FIELDS)
    return next((each for each in given if each and isinstance(each, str)), "")


def _with_system_placed(
    conversation: Conversation, dialect: Dialect, uses_tools: bool
) -> Conversation:
    is_system = [message["role"] in _SYSTEM_ROLES for message in conversation]
    if not any(is_system):
        return conversation
    has_results = uses_tools and dialect.own_call_format and dialect.writes_results
    is_dropped = not dialect.takes_system or (
        has_results and not dialect.keeps_system_after_results
    )
    if any(is_system[1:]) and (is_dropped or not dialect.takes_later_system):
        # Moving a later one to the front would change the prompt's start, and so miss the cache.
        count = [*is_system, False].index(False)
        text = _join(*(message["content"] for message in conversation[:count]))
        conversation = [each | {"content": text} for each in conversation[: min(count, 1)]] + [
            each | {"role": "user"} if each["role"] in _SYSTEM_ROLES else each
            for each in conversation[count:]
        ]
    if is_system[0] and is_dropped:
        first, *rest = conversation
        if rest and rest[0]["role"] == "user":
            return [rest[0] | {"content": _join(first["content"], rest[0]["content"])}, *rest[1:]]
        return [first | {"role": "user"}, *rest]
    return conversation


def _join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
