"""Keeps the engine full of a file's prompts, and writes each answer as it finishes.

The main thread only reads, so it may wait on a pipe while answers are written. Each record is
answered and written by a thread of the pool, where Ctrl-C cannot interrupt a write.
"""

import json
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import TYPE_CHECKING

from foredraft._api.prompt_files import Entry
from foredraft._api.prompt_record import LABEL_KEYS, PromptRecord
from foredraft._cli import display
from foredraft._cli.batch.answers import Defaults, RecordAnswer, result_of
from foredraft._cli.batch.output_file import RESERVED_KEYS, OutputFile
from foredraft._cli.batch.tally import Tally
from foredraft._core.records import MAX_BATCH
from foredraft._types.errors import ForedraftError, OptionError

if TYPE_CHECKING:
    from foredraft._api.llm import LLM

_READ_AHEAD = 2 * MAX_BATCH  # The most records that have been read and not yet answered.
_MOST_NAMED_KEYS = 30


@dataclass(frozen=True)
class PromptSource:
    entries: Iterator[Entry]
    again: Iterator[Entry] | None  # A second reading, which a pipe does not allow.


class BatchJob:
    """Writes answers to `output`, or else prints them: through `printer`, or else as JSON."""

    def __init__(
        self, defaults: Defaults, output: OutputFile | None, printer: display.AnswerPrinter | None
    ) -> None:
        self._defaults, self._output, self._printer = defaults, output, printer
        self._tally = Tally(output.earlier_answers if output else 0)
        self._slots = threading.Semaphore(_READ_AHEAD)
        self._lock = threading.Lock()  # It guards the output and the tally.
        self._fatal: BaseException | None = None
        self._is_stopping = False
        self._can_write = True
        self._named_keys = set(LABEL_KEYS)

    def run(self, source: PromptSource, open_llm: Callable[[], "LLM"]) -> None:
        entries = self._output.unanswered(source.entries) if self._output else source.entries
        # A run that cannot be resumed refuses early mistakes before it answers anything.
        is_strict = source.again is not None and not self._output
        first = list(islice(entries, 1 if source.again is None else _READ_AHEAD))
        if not first:
            display.notify(f"Nothing is left to do. {self._tally.closing_count()}")
            return
        for entry in first:
            if is_strict and isinstance(entry, OptionError):
                raise entry
        with open_llm() as llm:
            self._check(llm, first, is_strict=is_strict)
            if source.again is not None:
                self._tally.count_in_background(source.again)
            try:
                self._answer_all(llm, chain(first, entries))
            except KeyboardInterrupt:
                advice = "Run the same command to resume"
                advice = advice if self._output else "With --output FILE, a run can be resumed"
                display.notify(f"Interrupted. {self._tally.closing_count()}. {advice}")
                raise
        if failed := self._tally.failed:
            again = "; run the same command to try those again" if self._output else ""
            raise ForedraftError(f"{failed} of the {self._tally.total} prompts failed{again}")

    def _check(self, llm: "LLM", first: list[Entry], *, is_strict: bool) -> None:
        """Validates the first records, or else only the flags, with a stand-in for a prompt.

        A mistake in the flags is thus one error, and not one for each record.
        """
        records = [each for each in first if isinstance(each, PromptRecord)]
        records = [record for record in records if not record.is_openai_request]
        if records and not is_strict:
            records = [PromptRecord("", "Hi")]
        for record in records:
            self._defaults.stream(llm, record)

    def _answer_all(self, llm: "LLM", entries: Iterator[Entry]) -> None:
        has_bar = sys.stderr.isatty() and bool(self._output or not sys.stdout.isatty())
        with self._tally.shown(has_bar=has_bar), ThreadPoolExecutor(MAX_BATCH) as pool:
            try:
                unreadable = self._submit(pool, llm, entries)
                for _ in range(_READ_AHEAD):  # Every slot is free once every answer is written.
                    self._take_slot()
            finally:
                self._is_stopping = True
                llm.close()  # This ends the requests that the pool would wait for.
        display.notify(self._tally.closing_count())
        if unreadable:
            raise unreadable

    def _submit(
        self, pool: ThreadPoolExecutor, llm: "LLM", entries: Iterator[Entry]
    ) -> OptionError | None:
        """Returns the error that kept the rest of the file from being read, if there was one."""
        count = self._output.earlier_answers if self._output else 0
        try:
            for entry in entries:
                count += 1
                if isinstance(entry, OptionError):
                    self._fail(entry)
                    continue
                self._name_extras(entry)
                self._take_slot()
                pool.submit(self._work, llm, entry)
        except OptionError as error:
            return error
        self._tally.total = count
        return None

    def _take_slot(self) -> None:
        self._slots.acquire()
        if self._fatal:
            raise self._fatal

    def _work(self, llm: "LLM", record: PromptRecord) -> None:
        try:
            if not self._is_stopping:
                self._answer(llm, record)
        except BaseException as error:
            self._fatal = self._fatal or error
        finally:
            self._slots.release()

    def _answer(self, llm: "LLM", record: PromptRecord) -> None:
        try:
            answer = self._defaults.answer(llm, record, with_pieces=bool(self._printer))
        except ForedraftError as error:
            llm._service.check_health()  # An engine that has stopped would fail all the rest.
            self._fail(error)
            return
        with self._lock:
            if not self._can_write:
                return
            self._can_write = False  # If this write fails halfway, no other may follow it.
            self._write(record, answer)
            self._can_write = True
            self._tally.add_answer(answer.completions)

    def _write(self, record: PromptRecord, answer: RecordAnswer) -> None:
        result = result_of(record, answer, RESERVED_KEYS)
        if self._output:
            self._output.append(record, result)
            return
        if self._printer and answer.pieces:
            has_id = not record.fields.keys().isdisjoint(("id", "custom_id"))
            label = f", id {json.dumps(record.id)}" if has_id else ""
            display.write(f"==> {record.location}{label} <==\n")
            printer = replace(self._printer)
            for piece in answer.pieces:
                printer.show(piece)
            display.write("\n")
        else:
            display.write(json.dumps(result) + "\n")
        for completion in answer.completions:
            display.notify(display.ending(completion))

    def _fail(self, error: ForedraftError) -> None:
        with self._lock:
            display.notify(str(error))
            self._tally.add_failure()

    def _name_extras(self, record: PromptRecord) -> None:
        """This shows a misspelt setting, which would otherwise be passed through in silence."""
        keys = [key for key in record.extras if key not in self._named_keys]
        if keys and len(self._named_keys) < _MOST_NAMED_KEYS:
            self._named_keys.update(keys)
            names = ", ".join(map(json.dumps, keys))
            display.notify(f"These keys of {record.location} do not affect its answer: {names}")
