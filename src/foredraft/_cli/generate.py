"""foredraft generate"""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from io import BufferedReader, BytesIO
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from typing import Annotated, Any

import typer

from foredraft._api.prompt_files import PromptRecord, read_lines, stream_prompts
from foredraft._cli import display, flags
from foredraft._types.errors import ForedraftError, OptionError
from foredraft._types.options import EngineOptions, SamplingParams, Speculation
from foredraft._types.results import Completion, Piece

_Start = Callable[[PromptRecord], Iterator[Piece]]


@flags.with_flags(flags.names_of(EngineOptions, Speculation, SamplingParams))
def generate(
    model: flags.ModelArgument,
    prompt: Annotated[
        str | None, typer.Argument(help="The prompt. If unset, it is read from standard input.")
    ] = None,
    prompts: Annotated[Path | None, typer.Option(help="Answer each prompt in this file.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Leave out the chat template.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print each completion as a line of JSON.")
    ] = False,
    show_drafts: display.ShowDrafts = False,
    answer_only: display.AnswerOnly = False,
    reasoning_effort: display.Effort = None,
    **option_flags: Any,
) -> None:
    """Stream the answer to a prompt, or answer a file of prompts."""
    from foredraft._core.records import MAX_BATCH

    options = flags.given(option_flags)
    params = SamplingParams(**flags.pick(options, SamplingParams))
    if not as_json and (params.logprobs is not None or params.prompt_logprobs is not None):
        raise OptionError("log-probabilities are printed only with --json; add that flag")
    if as_json and show_drafts:
        raise OptionError("--show-drafts colours text, so it cannot go with --json")
    if raw and reasoning_effort:
        raise OptionError("--reasoning-effort acts through the chat template, so not with --raw")
    printer = None if as_json else display.AnswerPrinter(show_drafts, answer_only)
    records = _records(prompt, prompts)
    # With twice a batch in hand, the engine stays full while answers are printed.
    first = list(islice(records, 2 * MAX_BATCH))
    # The LLM closes before the pool, so Ctrl-C ends the requests that the pool waits for.
    with ThreadPoolExecutor(MAX_BATCH) as pool, flags.open_llm(model, options) as llm:
        start = partial(
            PromptRecord.stream, llm=llm, params=params, raw=raw, effort=reasoning_effort
        )
        # A mistake that spoils every record is thus one error, and comes before any answer.
        streams = list(map(start, first))
        if show_drafts:
            display.show_legend()
        if prompts is None:
            _show(streams[0], {}, printer)
            return
        answers = _FileAnswers(pool, printer)
        for record, stream in zip(first, streams, strict=True):
            answers.add(record, stream)
        answers.finish(records, start)


class _FileAnswers:
    """Prints each answer as it finishes, so that an interruption or a failure cannot lose it."""

    def __init__(self, pool: ThreadPoolExecutor, printer: display.AnswerPrinter | None) -> None:
        self._pool = pool
        self._printer = printer
        self._pending: dict[Future[list[Piece]], tuple[int, PromptRecord]] = {}
        self._finished: SimpleQueue[Future[list[Piece]]] = SimpleQueue()
        self._count = self._failures = 0

    def add(self, record: PromptRecord, stream: Iterator[Piece]) -> None:
        answer = self._pool.submit(list, stream)
        self._pending[answer] = self._count, record
        self._count += 1
        answer.add_done_callback(self._finished.put)

    def finish(self, rest: Iterator[PromptRecord], start: _Start) -> None:
        """Adds one of the `rest` for each answer that it prints, so that memory stays constant."""
        unreadable = None
        while self._pending:
            self._show_next()
            try:
                self._add_next(rest, start)
            except OptionError as error:  # The answers under way are still printed.
                unreadable = error
        if unreadable:
            raise unreadable
        if self._failures:
            raise ForedraftError(f"{self._failures} of the {self._count} prompts failed")

    def _add_next(self, rest: Iterator[PromptRecord], start: _Start) -> None:
        for record in rest:
            try:
                self.add(record, start(record))
                return
            except OptionError as error:
                self._count += 1
                self._failures += 1
                print(error, file=sys.stderr)

    def _show_next(self) -> None:
        answer = self._finished.get()
        index, record = self._pending.pop(answer)
        try:
            pieces = answer.result()
        except ForedraftError as error:
            self._failures += 1
            print(f"{record.location}: {error}", file=sys.stderr)
            return
        if self._printer:
            display.write(f"==> {record.location} <==\n")
        labels = {"index": index, "question_id": record.question_id}
        _show(pieces, labels, self._printer and replace(self._printer))


def _records(prompt: str | None, prompts: Path | None) -> Iterator[PromptRecord]:
    if prompts is not None:
        if prompt is not None:
            raise OptionError("give a prompt or --prompts, not both")
        return stream_prompts(prompts)
    if prompt is None and sys.stdin:
        if sys.stdin.isatty():
            print("Type a prompt, then press Ctrl-D.", file=sys.stderr)
        piped = BufferedReader(BytesIO(sys.stdin.buffer.read()))
        prompt = "".join(read_lines(piped, "standard input")).removesuffix("\n")
    if not prompt:
        raise OptionError("the prompt is empty; give one after the model, or on standard input")
    return iter([PromptRecord("", prompt)])


def _show(
    pieces: Iterable[Piece], labels: dict[str, Any], printer: display.AnswerPrinter | None
) -> None:
    """Without a printer, it writes JSON."""
    for piece in pieces:
        if printer:
            printer.show(piece)
        if completion := piece.completion:
            display.write("\n" if printer else json.dumps(labels | _as_dict(completion)) + "\n")
            print(display.statistics(completion.stats, len(completion.token_ids)), file=sys.stderr)


def _as_dict(completion: Completion) -> dict[str, Any]:
    record = asdict(completion)
    for name in ("tokens_per_round", "acceptance_rate", "hit_rate"):
        record["stats"][name] = getattr(completion.stats, name)
    return record
