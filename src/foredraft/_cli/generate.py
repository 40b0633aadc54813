"""foredraft generate"""

import errno
import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from io import BufferedReader
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from foredraft._api.prompt_files import entries, file_entries, read_lines
from foredraft._api.prompt_record import PromptRecord
from foredraft._cli import display, flags
from foredraft._cli.batch.answers import Defaults, completion_fields
from foredraft._types.errors import OptionError
from foredraft._types.options import EngineOptions, SamplingParams, Speculation
from foredraft._types.results import Piece
from foredraft._types.validation import json_object

if TYPE_CHECKING:
    from foredraft._cli.batch.job import PromptSource

_PROMPT_HELP = "The prompt. Piped text is added after it, or is the prompt if there is none."
_PROMPTS_HELP = "Answer each prompt in this file: JSON, CSV, TSV or text. - is standard input."
_OUTPUT_HELP = "Write the answers to this file as JSON Lines. If it has some already, resume."
# A job reads each prompt once, so only their common start is worth keeping. The default would let
# its memory grow for thousands of prompts.
_BATCH_OPTIONS: flags.OptionValues = {"prefix_cache_tokens": 4096}
# These options of the engine can change a text, so they must not change within a job. max_context
# is left out, so that it can be raised for prompts that did not fit.
_TEXT_OPTIONS = ("quantize", "kv_quantize", "dtype", "chat_template", "special_tokens_in_messages")
_SILENT_PIPE_SECONDS = 2


@flags.with_flags(flags.names_of(EngineOptions, Speculation, SamplingParams))
def generate(
    model: flags.ModelArgument,
    prompt: Annotated[str | None, typer.Argument(help=_PROMPT_HELP)] = None,
    system: flags.SystemOption = None,
    prompts: Annotated[Path | None, typer.Option(help=_PROMPTS_HELP, metavar="FILE")] = None,
    output: Annotated[Path | None, typer.Option(help=_OUTPUT_HELP, metavar="FILE")] = None,
    raw: flags.RawOption = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print each completion as a line of JSON.")
    ] = False,
    show_drafts: display.ShowDrafts = False,
    answer_only: display.AnswerOnly = False,
    reasoning_effort: display.Effort = None,
    **option_flags: Any,
) -> None:
    """Stream the answer to a prompt, or answer a file of prompts."""
    options = flags.given(option_flags)
    defaults = Defaults(flags.pick(options, SamplingParams), raw, system, reasoning_effort)
    params, writes_json = SamplingParams(**defaults.sampling), as_json or output is not None
    if not writes_json and (params.logprobs is not None or params.prompt_logprobs is not None):
        raise OptionError("log-probabilities are printed only with --json; add that flag")
    if writes_json and show_drafts:
        raise OptionError("--show-drafts colours text, so it cannot go with --json or --output")
    if raw and (reasoning_effort or system):
        flag = "--system" if system else "--reasoning-effort"
        raise OptionError(f"{flag} acts through the chat template, so not with --raw")
    if prompt is not None and prompts is not None:
        raise OptionError("give a prompt or --prompts, not both")
    printer = None if writes_json else display.AnswerPrinter(show_drafts, answer_only)
    if show_drafts:
        display.show_legend()

    if prompts is None and output is None:
        record = _single_record(prompt)
        with flags.open_llm(model, options) as llm:
            _show(defaults.stream(llm, record), printer)
        return

    from foredraft._cli.batch.job import BatchJob
    from foredraft._cli.batch.output_file import OutputFile

    flags.split_options(options)  # A bad option is refused before the output file is made.
    source = _source(prompt, prompts)
    opened = OutputFile(output, _settings(model, options, defaults)) if output else nullcontext()
    with opened as output_file:
        job = BatchJob(defaults, output_file, printer)
        job.run(source, partial(flags.open_llm, model, _BATCH_OPTIONS | options))


def _source(prompt: str | None, prompts: Path | None) -> "PromptSource":
    from foredraft._cli.batch.job import PromptSource

    if prompts is None:
        return PromptSource(iter([_single_record(prompt)]), None)
    if str(prompts) == "-":
        return PromptSource(entries(_standard_input(), "standard input"), None)
    # On macOS, two readers of /dev/stdin would share one position in the file.
    is_file = os.path.isfile(prompts) and not prompts.is_relative_to("/dev")  # noqa: PTH113
    records = file_entries(prompts)
    first = next(records)  # A file that cannot be read is refused before the output file is made.
    return PromptSource(chain([first], records), file_entries(prompts) if is_file else None)


def _settings(model: str, options: flags.OptionValues, defaults: Defaults) -> dict[str, Any]:
    """Returns what must stay the same for a job to resume."""
    from foredraft._checkpoint.source import absolute_name
    from foredraft._text.chat.template import read_template

    chosen = {name: options.get(name) for name in _TEXT_OPTIONS} | defaults.sampling
    chosen |= {"raw": defaults.raw or None, "system": defaults.system or None}
    chosen["reasoning_effort"] = defaults.reasoning_effort
    chosen.pop("prediction", None)
    if chosen["dtype"] == "auto":  # It means the same as no flag.
        del chosen["dtype"]
    if template := chosen["chat_template"]:
        chosen["chat_template"] = read_template(template)
    if (schema := chosen.get("json_schema")) is not None:
        chosen["json_schema"] = json_object("json_schema", schema)
    return {
        "MODEL": absolute_name(model),
        **{flags.flag_of(name): value for name, value in chosen.items() if value is not None},
    }


def _single_record(prompt: str | None) -> PromptRecord:
    parts = [prompt or ""]
    if sys.stdin and not sys.stdin.isatty():
        # A script may have left its own standard input open, with nothing to come.
        notice = "Waiting for standard input to end. If there is none, add </dev/null."
        timer = threading.Timer(_SILENT_PIPE_SECONDS, print, [notice], {"file": sys.stderr})
        timer.start()
        try:
            parts.append(_read_standard_input())
        finally:
            timer.cancel()
    elif sys.stdin and prompt is None:
        print("Type a prompt, then press Ctrl-D.", file=sys.stderr)
        parts.append(_read_standard_input())
    if not (text := "\n\n".join(filter(None, parts))):
        raise OptionError("the prompt is empty; give one after the model, or on standard input")
    return PromptRecord("", text, fields={"prompt": text})


def _read_standard_input() -> str:
    try:
        return "".join(read_lines(_standard_input(), "standard input")).removesuffix("\n")
    except OSError as error:
        if error.errno == errno.EBADF:  # nohup replaces a terminal with a write-only descriptor.
            return ""
        raise OptionError(f"cannot read standard input: {error.strerror}") from None


def _standard_input() -> "BufferedReader[Any]":
    if not sys.stdin:
        raise OptionError("standard input is closed")
    assert isinstance(sys.stdin.buffer, BufferedReader)
    return sys.stdin.buffer


def _show(pieces: Iterator[Piece], printer: display.AnswerPrinter | None) -> None:
    """Streams the answer through `printer`, or else writes the finished answer as JSON."""
    for piece in pieces:
        if printer:
            printer.show(piece)
        if completion := piece.completion:
            display.write("\n" if printer else json.dumps(completion_fields(completion)) + "\n")
            print(display.ending(completion), file=sys.stderr)
