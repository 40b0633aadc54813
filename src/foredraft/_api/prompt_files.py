"""Reads files of prompts: JSON Lines, a JSON array, or plain text with a prompt on each line."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader, TextIOWrapper
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from foredraft._api.json_reader import JsonReader
from foredraft._text.chat.messages import Message, normalise
from foredraft._types.errors import OptionError
from foredraft._types.options import ReasoningEffort, SamplingParams
from foredraft._types.results import Piece
from foredraft._types.validation import checked

if TYPE_CHECKING:
    from foredraft._api.llm import LLM

_HEAD_LINES = 1000  # These tell whether a file is JSON, if its name does not.
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_ANSWER_FIELDS = ("answer", "completion", "response")
_JSON_START = re.compile(r'\s*([\[{]\s*)+"')


@dataclass(frozen=True)
class PromptRecord:
    location: str  # The file and the line, for error messages.
    content: str | list[Message]
    question_id: str | None = None
    category: str = "all"
    answer: str | None = None

    @property
    def messages(self) -> list[Message]:
        content = self.content
        return [{"role": "user", "content": content}] if isinstance(content, str) else content

    @property
    def text(self) -> str:
        if not isinstance(self.content, str):
            raise OptionError("--raw takes plain prompts, and this one has messages")
        return self.content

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

    @contextmanager
    def errors_located(self) -> Iterator[None]:
        """Puts this record's location in front of the message of any OptionError."""
        try:
            yield
        except OptionError as error:
            if not self.location:
                raise
            raise type(error)(f"{self.location}: {error}") from None


def read_lines(file: "BufferedReader[Any]", origin: str) -> Iterator[str]:
    """Decodes UTF-8 or UTF-16 lines, with or without a byte-order mark, with any line ending."""
    number, encoding = 1, json.detect_encoding(file.peek(4)[:4])
    try:
        for line in TextIOWrapper(file, encoding, "surrogateescape"):
            if "\0" in line:
                raise OptionError(f"{origin} is not UTF-8 or UTF-16 text; save it as UTF-8")
            line.encode()  # This fails if the line has bytes that could not be decoded.
            yield line.removeprefix("\ufeff")  # Concatenated files have a mark at each start.
            number += 1
    except UnicodeError:
        raise OptionError(
            f"{origin}, line {number}: not UTF-8 or UTF-16; save it as UTF-8"
        ) from None


def read_prompts(path: Path) -> list[PromptRecord]:
    return list(stream_prompts(path))


def select(records: list[PromptRecord], question_ids: str) -> list[PromptRecord]:
    """Returns the records with these comma-separated ids, or all records if no id is given."""
    wanted = set(map(str.strip, question_ids.split(","))) - {""}
    if missing := wanted - {record.question_id for record in records}:
        raise OptionError(f"no prompt has the question id {min(missing)}")
    return [record for record in records if not wanted or record.question_id in wanted]


def stream_prompts(path: Path) -> Iterator[PromptRecord]:
    """Yields a file's records as it reads them, so that memory does not grow with the file.

    A record is a string, or an object with `prompt`, `messages` or, as in Spec-Bench, `turns`.
    """
    try:
        with path.open("rb") as file:
            records = _records(read_lines(file, str(path)), path)
            if not (first := next(records, None)):
                raise OptionError(f"{path} holds no prompts")
            yield first
            yield from records
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None


def _records(lines: Iterator[str], path: Path) -> Iterator[PromptRecord]:
    head = list(islice(lines, _HEAD_LINES))
    if path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match("".join(head)):
        for number, value in JsonReader(chain(head, lines), str(path)).values(is_part=_is_message):
            yield _record(f"{path}, line {number}", value)
        return
    for number, line in enumerate(chain(head, lines), 1):
        if line.strip():
            yield PromptRecord(f"{path}, line {number}", line.removesuffix("\n"))


def _is_conversation(value: object) -> bool:
    return isinstance(value, list) and any(map(_is_message, value))


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and "role" in value


def _record(location: str, value: Any) -> PromptRecord:
    fields = {"prompt": value} if isinstance(value, str) else value
    if _is_conversation(value):
        fields = {"messages": value}
    if not isinstance(fields, dict) or len(fields.keys() & {"prompt", "messages", "turns"}) != 1:
        raise OptionError(f"{location}: a record needs exactly one of prompt, messages and turns")
    if "messages" in fields or _is_conversation(fields.get("prompt")):
        messages = fields.get("messages", fields.get("prompt"))
        content = checked(f"{location}: messages", messages, list[dict[str, Any]])
        try:
            normalise(content, knows_developer=True)
        except OptionError as error:
            raise OptionError(f"{location}: {error}") from None
    elif "turns" in fields:
        turns = checked(f"{location}: turns", fields["turns"], list[str])
        content = turns[0] if turns else ""
    else:
        content = checked(f"{location}: prompt", fields["prompt"], str)
    if not content:
        raise OptionError(f"{location}: the prompt is empty")
    question_id = None if fields.get("question_id") is None else str(fields["question_id"])
    answer = next((fields[name] for name in _ANSWER_FIELDS if type(fields.get(name)) is str), None)
    return PromptRecord(location, content, question_id, str(fields.get("category", "all")), answer)
