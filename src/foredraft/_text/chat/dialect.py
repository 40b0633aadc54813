"""Finds out what a chat template can write, and how, by rendering sample conversations."""

import re
from collections.abc import Callable, Container, Sequence
from functools import cached_property
from typing import Any

from foredraft._text.calls.formats import CALL_FORMATS, GRANITE_3, HERMES, LFM2, CallFormat
from foredraft._text.chat.messages import Conversation
from foredraft._text.lark_rules import CALL_ID
from foredraft._text.reply.thought import GRANITE_THINK, THINK, THOUGHT_FORMATS, ThoughtFormat
from foredraft._types.errors import OptionError

THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
THOUGHT_PART = "content"  # Mistral's templates take a thought as a part of the content.

_ID = "call00001"
_TOOL = {
    "type": "function",
    "function": {
        "name": "sample",
        "description": "Sample0Tool",
        "parameters": {"type": "object", "properties": {}},
    },
}
_SYSTEM = {"role": "system", "content": "Sample0System"}
_USER = {"role": "user", "content": "Sample0User"}
_ANSWER = {"role": "assistant", "content": "Sample0Answer"}
_FUNCTION = {"name": "sample", "arguments": {"Sample0Key": 1}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": _ID, "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "tool_call_id": _ID, "content": "Sample0Result"}
_THOUGHT = "Sample0Thought"

Render = Callable[[Conversation, Sequence[Any], dict[str, Any]], str]


class Dialect:
    """Each property is found when it is first needed, so a plain chat pays for few."""

    def __init__(self, source: str, render: Render, tokens: Container[str]) -> None:
        self.render = render
        self._source = source
        self._tokens = tokens

    def reads(self, variable: str) -> bool:
        """Whether the template uses this variable, and does not just have the word in its text."""
        before = r"(\b(if|elif|not|and|or|set) |\{\{-?|[+~=(]) *"
        return bool(re.search(rf"{before}{variable}\b", self._source))

    @property
    def knows_developer(self) -> bool:
        return "developer" in self._source

    @cached_property
    def takes_system(self) -> bool:
        return self._keeps("Sample0System", [_SYSTEM, _USER])

    @cached_property
    def keeps_system_after_results(self) -> bool:
        """Mistral Nemo's template writes it only if the last message is the user's."""
        return "Sample0System" in self._sample([_SYSTEM, _USER, _CALL, _RESULT], [_TOOL])

    @cached_property
    def takes_later_system(self) -> bool:
        return self._keeps("Sample0System", [_USER, _ANSWER, _SYSTEM, _USER])

    @cached_property
    def own_call_format(self) -> CallFormat | None:
        """None unless the template shows tools, and its model's calls have a known format."""
        prompt = self._sample([_USER], [_TOOL])
        if "Sample0Tool" not in prompt:
            return None
        if self.writes_calls:
            return _format_written_in(self._sample([_USER, _CALL], [_TOOL]))
        # These families expect the calls inside a message's content.
        if "<tool_call>" in prompt:
            return HERMES
        for form in (GRANITE_3, LFM2):
            if form.openings[0] in self._tokens or form.openings[0] in prompt:
                return form
        return None

    @cached_property
    def writes_calls(self) -> bool:
        return "Sample0Key" in self._sample([_USER, _CALL], [_TOOL])

    @cached_property
    def writes_results(self) -> bool:
        """Whether a tool's result is written, and can be told from a message of the user's."""
        text = self._sample([_USER, _CALL, _RESULT], [_TOOL])
        as_user_message = self._sample([_USER, _CALL, _RESULT | {"role": "user"}], [_TOOL])
        return "Sample0Result" in text and text != as_user_message

    @cached_property
    def writes_prose_before_calls(self) -> bool:
        message = self.with_thought(_CALL | {"content": "Sample0Answer"}, _THOUGHT)
        return "Sample0Key" in self._sample([_USER, message], [_TOOL]).partition("Sample0Answer")[2]

    @cached_property
    def thought_format(self) -> ThoughtFormat | None:
        if all(
            tag in self._source for tag in (GRANITE_THINK.opening, *GRANITE_THINK.around_answer)
        ):
            return GRANITE_THINK
        for form in THOUGHT_FORMATS:
            if form.opening in self._source or form.closing in self._source:
                return form
        return next((f for f in THOUGHT_FORMATS if all(t in self._tokens for t in f.tags)), None)

    @cached_property
    def thought_field(self) -> str | None:
        """The field of a message from which the template takes an earlier thought."""
        for field in (*THOUGHT_FIELDS, THOUGHT_PART):
            after_call = self._sample([_USER, _in_field(_CALL, field, _THOUGHT), _RESULT], [_TOOL])
            text = after_call + self._sample([_USER, _in_field(_ANSWER, field, _THOUGHT)])
            # A template that does not know parts may print the whole list.
            if _THOUGHT in text and not re.search(rf"""["']{_THOUGHT}""", text):
                return field
        return None

    @property
    def leaves_thoughts_to_caller(self) -> bool:
        """Whether its model thinks, but the template neither writes thoughts nor drops them."""
        handles_thoughts = self.thought_field or self._reads_inline_thoughts
        return self.thought_format is THINK and not handles_thoughts

    def with_thought(self, message: dict[str, Any], thought: str) -> dict[str, Any]:
        if self.thought_field:
            return _in_field(message, self.thought_field, thought)
        return (
            self._with_thought_inline(message, thought) if self._reads_inline_thoughts else message
        )

    @cached_property
    def _reads_inline_thoughts(self) -> bool:
        """Whether the template looks for thoughts in the content, as it must to drop old ones."""
        answer = self._with_thought_inline(_ANSWER, _THOUGHT)
        text = self._sample([_USER, answer, _USER, _ANSWER, _USER])
        return "Sample0Answer" in text and _THOUGHT not in text

    def _with_thought_inline(self, message: dict[str, Any], thought: str) -> dict[str, Any]:
        if not (form := self.thought_format):
            return message
        return message | {"content": form.opening + thought + form.closing + message["content"]}

    def _keeps(self, text: str, conversation: Conversation) -> bool:
        """Whether the template writes `text`. True if it cannot render even the simplest sample."""
        return text in self._sample(conversation) or "Sample0User" not in self._sample([_USER])

    def _sample(self, conversation: Conversation, tools: Sequence[Any] = ()) -> str:
        is_open = conversation[-1]["role"] != "assistant"
        try:
            return self.render(conversation, tools, {"add_generation_prompt": is_open})
        except OptionError:
            return ""


def _in_field(message: dict[str, Any], field: str, thought: str) -> dict[str, Any]:
    if field != THOUGHT_PART:
        return message | {field: thought}
    parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": message[field]}]
    return message | {field: parts}


def _format_written_in(text: str) -> CallFormat | None:
    if "<tool_call>" in text and '"arguments": {"Sample0Key": 1}' in text:
        return HERMES  # Some of its templates write the name last.
    dense = "".join(text.split())
    for form in CALL_FORMATS:
        for opening in form.openings:
            start = f"{opening}{form.list_openings[0]}{form.before_name}sample"
            heads = (start + each.replace(CALL_ID, _ID) for each in form.before_arguments)
            if any("".join(head.split()) in dense for head in heads):
                return form
    return None
