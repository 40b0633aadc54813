"""Reads files of prompts: JSON Lines, a JSON array, or plain text with a prompt on each line."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foredraft._api import LLM
from foredraft._errors import OptionError
from foredraft._options import SamplingParams, checked
from foredraft._results import Piece
from foredraft._text.messages import Message, normalise

_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"\S")
_NEXT_ITEM = re.compile(r"[^\s,]")
_JSON_START = re.compile(r'\s*([\[{]\s*)+"')


@dataclass(frozen=True)
class PromptRecord:
    place: str  # For messages: the file and the line.
    content: str | list[Message]
    question_id: str | None = None
    category: str = "all"

    @property
    def messages(self) -> list[Message]:
        content = self.content
        return [{"role": "user", "content": content}] if isinstance(content, str) else content

    def stream(self, llm: LLM, params: SamplingParams, *, raw: bool) -> Iterator[Piece]:
        """Checks the prompt at once. The answer starts at the first `next`."""
        try:
            if not raw:
                return llm.stream_chat(self.messages, params)
            if not isinstance(self.content, str):
                raise OptionError("--raw takes plain prompts, and this one has messages")
            return llm.stream(self.content, params)
        except OptionError as error:
            raise OptionError(f"{self.place}: {error}") if self.place else error from None


def decode_text(data: bytes, origin: str) -> str:
    """Text as editors and shells save it: with or without a byte-order mark, and any line ends."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise OptionError(f"{origin}, line {line}: not UTF-8 or UTF-16; save it as UTF-8") from None
    if "\0" in text:
        raise OptionError(f"{origin} is not UTF-8 or UTF-16 text; save it as UTF-8")
    # Files that were joined have a mark at the start of each.
    return re.sub("(\r\n|\r|\n)\ufeff?", "\n", text)


def read_prompts(path: Path) -> list[PromptRecord]:
    """A record is a string, or has `prompt`, `messages` or, as in Spec-Bench, `turns`."""
    try:
        text = decode_text(path.read_bytes(), str(path))
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text):
        records = [_record(f"{path}, line {n}", value) for n, value in _json_values(text, path)]
    else:
        lines = enumerate(text.split("\n"), 1)
        records = [PromptRecord(f"{path}, line {n}", line) for n, line in lines if line.strip()]
    if not records:
        raise OptionError(f"{path} holds no prompts")
    return records


def _json_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each record with the line on which it starts, whether it stands alone or in an array."""
    end, line, counted = 0, 1, 0
    while next_value := _NOT_SPACE.search(text, end):
        start = next_value.start()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            if isinstance(error, json.JSONDecodeError) and text[start] == "[":
                start = error.pos
            line += text.count("\n", counted, start)
            raise OptionError(f"{path}, line {line}: not valid JSON: {error}") from None
        is_array = isinstance(value, list) and not _is_conversation(value)
        for at, record in _items(text, start, value) if is_array else [(start, value)]:
            line, counted = line + text.count("\n", counted, at), at
            yield line, record


def _items(text: str, start: int, array: list[Any]) -> Iterator[tuple[int, Any]]:
    """Finds where each item begins, which the decoder does not say."""
    end = start + 1
    for item in array:
        start = next(_NEXT_ITEM.finditer(text, end)).start()
        _, end = _DECODER.raw_decode(text, start)
        yield start, item


def _is_conversation(value: object) -> bool:
    return isinstance(value, list) and any(type(each) is dict and "role" in each for each in value)


def _record(place: str, value: Any) -> PromptRecord:
    fields = {"prompt": value} if isinstance(value, str) else value
    if _is_conversation(value):
        fields = {"messages": value}
    if not isinstance(fields, dict) or len(fields.keys() & {"prompt", "messages", "turns"}) != 1:
        raise OptionError(f"{place}: a record needs exactly one of prompt, messages and turns")
    if "messages" in fields or _is_conversation(fields.get("prompt")):
        messages = fields.get("messages", fields.get("prompt"))
        content = checked(f"{place}: messages", messages, list[dict[str, Any]])
        try:
            normalise(content, knows_developer=True)
        except OptionError as error:
            raise OptionError(f"{place}: {error}") from None
    elif "turns" in fields:
        content = next(iter(checked(f"{place}: turns", fields["turns"], list[str])), "")
    else:
        content = checked(f"{place}: prompt", fields["prompt"], str)
    if not content:
        raise OptionError(f"{place}: the prompt is empty")
    question_id = None if fields.get("question_id") is None else str(fields["question_id"])
    return PromptRecord(place, content, question_id, str(fields.get("category", "all")))
