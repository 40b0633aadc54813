"""Reads files of prompts: JSON Lines, a JSON array, a table, or text with a prompt on each line."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader, TextIOWrapper
from itertools import chain
from pathlib import Path
from typing import Any

from foredraft._api.json_reader import JsonReader
from foredraft._api.prompt_record import PromptRecord, is_message
from foredraft._api.table_reader import TITLE_LINES, TableHeader, table_rows
from foredraft._types.errors import OptionError

_log = logging.getLogger("foredraft")

# An error in a record's place concerns that record alone, and the rest can still be read.
Entry = PromptRecord | OptionError

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
_JSON_START = re.compile(r'\s*([\[{]\s*)+"')
_ONLY_BRACKETS = re.compile(r"[\s\[{]*")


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


def read_text(path: Path) -> str:
    with _reading(path) as file:
        return "".join(read_lines(file, str(path)))


def read_prompts(path: Path) -> list[PromptRecord]:
    return list(stream_prompts(path))


def select(records: list[PromptRecord], question_ids: str) -> list[PromptRecord]:
    """Returns the records with these comma-separated ids, or all records if no id is given."""
    wanted = set(map(str.strip, question_ids.split(","))) - {""}
    if missing := wanted - {record.question_id for record in records}:
        raise OptionError(f"no prompt has the question id {min(missing)}")
    return [record for record in records if not wanted or record.question_id in wanted]


def stream_prompts(path: Path) -> Iterator[PromptRecord]:
    """Yields a file's records to a command that uses only their prompts, and stops at a bad one."""
    has_warned = False
    for entry in file_entries(path):
        if isinstance(entry, OptionError):
            raise entry
        if not entry.content:
            raise OptionError(f"{entry.location}: this request has no messages or plain prompt")
        if entry.has_settings and not has_warned:
            has_warned = True
            _log.warning("%s has settings of its own, which only generate uses", entry.location)
        yield entry


def file_entries(path: Path) -> Iterator[Entry]:
    if path.suffix.lower() in _WORKBOOK_SUFFIXES:
        raise OptionError(f"{path} is a workbook; save its sheet as CSV in UTF-8")
    with _reading(path) as file:
        yield from entries(file, str(path), path.suffix.lower())


def entries(file: "BufferedReader[Any]", origin: str, suffix: str = "") -> Iterator[Entry]:
    """Yields each record as soon as it has been read, so the file may be a pipe or of any size."""
    index = -1
    for index, (number, value) in enumerate(_values(read_lines(file, origin), origin, suffix)):
        location = f"{origin}, line {number}"
        entry: Entry
        if isinstance(value, OptionError):
            entry = OptionError(f"{location}: {value}")
        else:
            try:
                entry = PromptRecord.parse(location, index, value)
            except OptionError as error:
                entry = error
        yield entry
    if index < 0:
        raise OptionError(f"{origin} holds no prompts")


@contextmanager
def _reading(path: Path) -> Iterator["BufferedReader[Any]"]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None


def _values(lines: Iterator[str], origin: str, suffix: str) -> Iterator[tuple[int, Any]]:
    """Chooses a reader by the file's suffix, or else by its first line of text."""
    head = []
    for line in lines:
        head.append(line)
        if not _ONLY_BRACKETS.fullmatch(line):
            break
    lines = chain(head, lines)
    if suffix in _JSON_SUFFIXES or _JSON_START.match("".join(head)):
        return JsonReader(lines, origin).values(is_part=is_message)
    if suffix in _TABLE_SUFFIXES or (head and _sure_header(head[-1])):
        return table_rows(lines, origin)
    return _plain_lines(lines, origin)


def _sure_header(line: str) -> TableHeader | None:
    """Like TableHeader.of, but rejects a sentence such as "Define model, prompt, and token"."""
    header = TableHeader.of(line)
    return header if header and not header.is_padded and "prompt" in header.names else None


def _plain_lines(lines: Iterator[str], origin: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines, 1):
        if number <= TITLE_LINES and (header := _sure_header(line)) and len(header.cells) > 1:
            raise OptionError(
                f"{origin}, line {number} is a table's header, so the lines above it may be a "
                "title; remove them, or give the file a name that ends in .csv"
            )
        if line.strip():
            yield number, line.removesuffix("\n")
