"""The file of --output. docs/batches.md describes its format.

The file is only ever appended to, a whole line in one write, so it is its own record of progress.
Each line says which record and which settings it came from. So a killed run leaves at worst a part
of one last line, and a later run can tell whether the file belongs to its job.
"""

import fcntl
import hashlib
import json
import os
import reprlib
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any, Self

import msgspec

from foredraft._api.prompt_files import Entry
from foredraft._api.prompt_record import PromptRecord
from foredraft._system.atomic import writing
from foredraft._types.errors import OptionError
from foredraft._types.json_text import escape_line_separators

RESERVED_KEYS = ("foredraft", "origin")

_VERSION = 1
_LINE_START = b'{"foredraft": %d, "id": ' % _VERSION
_LONGEST_SETTING = 200  # A longer value, such as a schema, is stored as its digest.
_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".parquet")
_START_AFRESH = "or name another file with --output"


class _LineOrigin(msgspec.Struct):
    record: str
    settings: dict[str, Any]


class _OutputLine(msgspec.Struct):
    id: Any
    origin: _LineOrigin


class OutputFile:
    """`settings` holds the flags that can change an answer, by their spelling."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        if path.suffix.lower() in _OTHER_FORMATS or str(path) == "-":
            raise OptionError("--output writes a file of JSON Lines; name it answers.jsonl, say")
        self.path = path
        self.earlier_answers = 0
        self._settings = {flag: _brief(value) for flag, value in settings.items()}
        self._whole_bytes = 0  # What follows is a line that was cut short.
        self._lacks_newline = False
        with ExitStack() as cleanup, writing(path):
            if path.exists() and not path.is_file():
                raise OSError("it is not a file")
            self._file = cleanup.enter_context(path.open("a+b", buffering=0))
            self._lock()
            # This database spills into a temporary file, so memory does not grow with the job.
            self._ids = cleanup.enter_context(closing(sqlite3.connect("")))
            self._ids.execute(
                "CREATE TABLE ids (id TEXT PRIMARY KEY, digest TEXT, answer_line INT, seen_at TEXT)"
            )
            self._read()
            self._cleanup = cleanup.pop_all()
        self._is_mended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._cleanup, writing(self.path):
            os.fsync(self._file.fileno())

    def unanswered(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        """Leaves out the records that have answers.

        It first reads until it has met them all, so that nothing is added to another job's file.
        """
        passed_over, unmatched = [], self.earlier_answers
        checked = map(self._unless_answered, entries)
        while unmatched:
            try:
                entry = next(checked)
            except StopIteration:
                raise self._lacks_record() from None
            if entry is None:
                unmatched -= 1
            else:
                passed_over.append(entry)
        return chain(passed_over, filter(None, checked))

    def append(self, record: PromptRecord, result: dict[str, Any]) -> None:
        origin = {"record": _record_digest(record), "settings": self._settings}
        text = json.dumps({"foredraft": _VERSION, **result, "origin": origin}, ensure_ascii=False)
        # A lone surrogate has no UTF-8, and Python's escape for it is also JSON's.
        data = escape_line_separators(text.encode(errors="backslashreplace")) + b"\n"
        with writing(self.path):
            if not self._is_mended:  # Only now is the file known to belong to this job.
                self._file.truncate(self._whole_bytes)
                data, self._is_mended = b"\n" * self._lacks_newline + data, True
            while data:
                data = data[self._file.write(data) :]

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OptionError(f"another run is writing {self.path}") from None

    def _read(self) -> None:
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    value = json.loads(line) if line.strip() else None
                except (ValueError, RecursionError):
                    if self._is_cut_short(line):
                        return
                    raise self._holds_something_else(number) from None
                if line.strip():
                    self._note_answer(number, value)
                self._whole_bytes += len(line)
                self._lacks_newline = not line.endswith(b"\n")

    def _is_cut_short(self, line: bytes) -> bool:
        if self.earlier_answers:  # After a power cut, a file may end in zeros.
            line = line.partition(b"\0")[0] if line.endswith(b"\0") else line
        return not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)])

    def _note_answer(self, number: int, value: Any) -> None:
        version = value.get("foredraft") if isinstance(value, dict) else None
        if isinstance(version, int) and version > _VERSION:
            raise OptionError(f"{self.path} is from a newer foredraft; upgrade, {_START_AFRESH}")
        try:
            line = msgspec.convert(value if version == _VERSION else None, _OutputLine)
        except msgspec.ValidationError:
            raise self._holds_something_else(number) from None
        self._check_settings(line.origin.settings)
        row = json.dumps(line.id), line.origin.record, number
        try:
            self._ids.execute("INSERT INTO ids VALUES (?, ?, ?, NULL)", row)
        except sqlite3.IntegrityError:
            raise OptionError(
                f"{self.path}, line {number} is a second answer with the id {row[0]}; remove it"
            ) from None
        self.earlier_answers += 1

    def _check_settings(self, earlier: dict[str, Any]) -> None:
        for flag in {**earlier, **self._settings}:
            then, now = earlier.get(flag), self._settings.get(flag)
            if then != now:
                raise OptionError(
                    f"the answers in {self.path} were made with {_spelt(flag, then)}, and this "
                    f"run has {_spelt(flag, now)}; use the earlier setting, {_START_AFRESH}"
                )

    def _unless_answered(self, entry: Entry) -> Entry | None:
        if isinstance(entry, OptionError):
            return entry
        key, place = json.dumps(entry.id), entry.location.rpartition(", ")[2]
        query = "SELECT digest, answer_line, seen_at FROM ids WHERE id = ?"
        if not (found := self._ids.execute(query, [key]).fetchone()):
            self._ids.execute("INSERT INTO ids VALUES (?, NULL, NULL, ?)", [key, place])
            return entry
        digest, answer_line, seen_at = found
        if seen_at is not None:
            return OptionError(f"{entry.location}: the id {key} is already that of {seen_at}")
        if digest != _record_digest(entry):
            raise OptionError(
                f"{entry.location or 'the prompt'} is not the record that line {answer_line} of "
                f"{self.path} answers (id {key}); restore it, remove that line, {_START_AFRESH}"
            )
        self._ids.execute("UPDATE ids SET seen_at = ? WHERE id = ?", [place, key])
        return None

    def _lacks_record(self) -> OptionError:
        query = "SELECT id, min(answer_line) FROM ids WHERE seen_at IS NULL"
        key, line = self._ids.execute(query).fetchone()
        return OptionError(
            f"line {line} of {self.path} answers a record with the id {key}, which the prompts "
            f"do not have; restore it, remove that line, {_START_AFRESH}"
        )

    def _holds_something_else(self, number: int) -> OptionError:
        remedy = "mend or remove it, " if self.earlier_answers else "move the file away, "
        return OptionError(
            f"{self.path}, line {number} is not an answer that --output wrote, so the file is left "
            f"as it is; {remedy}{_START_AFRESH}"
        )


def _record_digest(record: PromptRecord) -> str:
    """A table may be saved again with its columns moved, or its header in other letter case."""
    return _digest(sorted((k.lower(), json.dumps(v)) for k, v in record.fields.items()))


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _brief(value: object) -> Any:
    """Returns the value as it will be read back from the file."""
    text = json.dumps(value)
    # Strict JSON has no infinity, with which --logit-bias bans a token.
    is_stored = len(text) <= _LONGEST_SETTING and "Infinity" not in text
    return json.loads(text) if is_stored else f"sha256:{_digest(value)}"


def _spelt(flag: str, value: object) -> str:
    if value is None:
        return f"no {flag}"
    return flag if value is True else f"{flag} {value if flag == 'MODEL' else reprlib.repr(value)}"
