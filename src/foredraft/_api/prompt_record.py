"""One prompt of a prompt file, with whatever else its record says."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from dataclasses import fields as declared_fields
from typing import TYPE_CHECKING, Any

from foredraft._text.chat.messages import Message, normalise
from foredraft._types.errors import OptionError, located
from foredraft._types.options import ReasoningEffort, SamplingParams
from foredraft._types.results import Piece
from foredraft._types.validation import checked

if TYPE_CHECKING:
    from foredraft._api.llm import LLM

PROMPT_KEYS = ("prompt", "messages", "turns")
SETTING_TYPES: dict[str, Any] = {
    **{each.name: each.type for each in declared_fields(SamplingParams)},
    "reasoning_effort": ReasoningEffort,
}
LABEL_KEYS = ("id", "custom_id", "question_id")
ANSWER_KEYS = ("answer", "completion", "response")
_OPENAI_KEYS = ("method", "url", "body")
_TEXT_SETTINGS = ("json_schema", "regex", "prediction")
# "1,000" is left out, because it may mean a thousand.
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))")


@dataclass(frozen=True)
class PromptRecord:
    location: str  # The file and the line, for error messages.
    content: str | list[Message]
    question_id: str | None = None
    category: str = "all"
    answer: str | None = None
    system: str | None = None
    index: int = 0  # Its place among the file's records.
    fields: Mapping[str, Any] = field(default_factory=dict)  # The record as the file has it.

    @classmethod
    def parse(cls, location: str, index: int, value: Any) -> "PromptRecord":
        fields = {"prompt": value} if isinstance(value, str) else value
        if _is_conversation(value):
            fields = {"messages": value}
        with located(location):
            content = _content(fields)
            system = checked("system", fields.get("system"), str | None)
        question_id = None if fields.get("question_id") is None else str(fields["question_id"])
        answers = [fields[key] for key in ANSWER_KEYS if type(fields.get(key)) is str]
        return cls(
            location,
            content,
            question_id,
            category=str(fields.get("category", "all")),
            answer=answers[0] if answers else None,
            system=system,
            index=index,
            fields=fields,
        )

    @property
    def id(self) -> Any:
        own = (self.fields.get(key) for key in ("id", "custom_id"))
        return next((each for each in own if each is not None), self.index)

    @property
    def is_openai_request(self) -> bool:
        return _is_openai_request(self.fields)

    @property
    def prompt_messages(self) -> list[Message]:
        """The messages that follow `system`."""
        content = self.content
        return [{"role": "user", "content": content}] if isinstance(content, str) else content

    @property
    def messages(self) -> list[Message]:
        opening = [{"role": "system", "content": self.system}] if self.system else []
        return [*opening, *self.prompt_messages]

    @property
    def text(self) -> str:
        if not isinstance(self.content, str):
            raise OptionError("--raw takes plain prompts, and this one has messages")
        return self.content

    @property
    def extras(self) -> dict[str, Any]:
        """The keys that say nothing about how to answer."""
        used = {*PROMPT_KEYS, *SETTING_TYPES, "system", "id", "question_id"}
        used.update(_OPENAI_KEYS if self.is_openai_request else ())
        return {key: value for key, value in self.fields.items() if key not in used}

    @property
    def has_settings(self) -> bool:
        return self.is_openai_request or not self.fields.keys().isdisjoint(SETTING_TYPES)

    def settings(self) -> dict[str, Any]:
        """The record's own fields of SamplingParams, and its reasoning_effort."""
        return {
            name: _setting(name, value)
            for name, value in self.fields.items()
            if name in SETTING_TYPES and value not in (None, "")
        }

    def stream(
        self,
        llm: "LLM",
        params: SamplingParams,
        *,
        raw: bool,
        effort: ReasoningEffort | None = None,
    ) -> Iterator[Piece]:
        """Validates the prompt at once. Generation starts at the first `next`."""
        with self.errors_located():
            if raw:
                return llm.stream(self.text, params)
            return llm.stream_chat(self.messages, params, reasoning_effort=effort)

    def errors_located(self) -> AbstractContextManager[None]:
        return located(self.location)


def is_message(value: object) -> bool:
    return isinstance(value, dict) and "role" in value


def _is_conversation(value: object) -> bool:
    return isinstance(value, list) and any(map(is_message, value))


def _is_openai_request(fields: Mapping[str, Any]) -> bool:
    return isinstance(fields.get("body"), dict) and fields.keys().isdisjoint(PROMPT_KEYS)


def _content(fields: Any) -> str | list[Message]:
    if isinstance(fields, dict) and _is_openai_request(fields):
        # The server's parser checks the body. Only a plain prompt in it is of use to a benchmark.
        match fields["body"]:
            case {"messages": [_, *_] as messages} if all(map(is_message, messages)):
                return list(messages)
            case {"prompt": str(text)} | {"input": str(text)}:
                return text
        return ""
    if not isinstance(fields, dict) or len(fields.keys() & PROMPT_KEYS) != 1:
        raise OptionError("a record needs exactly one of prompt, messages, turns and body")
    content: str | list[Message]
    if "messages" in fields or _is_conversation(fields.get("prompt")):
        messages = fields.get("messages", fields.get("prompt"))
        if isinstance(messages, str):
            messages = _json_in(messages)
        content = checked("messages", messages, list[dict[str, Any]])
        normalise(content, knows_developer=True)
    elif "turns" in fields:
        turns = checked("turns", fields["turns"], list[str])
        content = turns[0] if turns else ""
    else:
        content = checked("prompt", fields["prompt"], str)
    if not content:
        raise OptionError("the prompt is empty")
    return content


def _setting(name: str, value: Any) -> Any:
    """A table's cells are all text, so text is read as the setting's type."""
    if isinstance(value, str) and name not in _TEXT_SETTINGS:
        if name == "stop":
            listed = _json_in(value)
            is_list = isinstance(listed, list) and {type(each) for each in listed} == {str}
            value = listed if is_list else value
        elif name in ("logit_bias", "stop_token_ids"):
            value = _json_in(value)
        elif _DECIMAL_COMMA.fullmatch(value := value.strip().lower()):
            value = value.replace(",", ".")
    return checked(name, value, SETTING_TYPES[name], strict=False)


def _json_in(text: str) -> Any:
    """Returns the text itself if it is not JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text
