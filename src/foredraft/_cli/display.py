"""Prints answers and their statistics."""

import os
import re
import sys
from dataclasses import dataclass
from typing import Annotated

import typer

from foredraft._types.errors import ForedraftError, OptionError
from foredraft._types.options import ReasoningEffort
from foredraft._types.results import Completion, Origin, Piece, Stats

ShowDrafts = Annotated[
    bool, typer.Option("--show-drafts", help="Colour each token by what proposed it.")
]

AnswerOnly = Annotated[
    bool,
    typer.Option(
        "--answer-only", help="Write a thought to standard error, as is done on a terminal."
    ),
]
Effort = Annotated[
    ReasoningEffort | None,
    typer.Option("--reasoning-effort", help="How long a model that reasons may think first."),
]

_COLOURS: dict[Origin, str] = {"draft": "green", "lookup": "cyan", "target": "yellow"}
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


def show_legend() -> None:
    names = [typer.style(origin, colour) for origin, colour in _COLOURS.items()]
    print("Tokens proposed by:", ", ".join(names), file=sys.stderr)


@dataclass
class AnswerPrinter:
    """Prints one answer. A thought that `text` leaves out, or is to leave out, goes to stderr."""

    coloured: bool
    answer_only: bool
    _is_thinking: bool = False
    _has_text: bool = False

    def __post_init__(self) -> None:
        if self.coloured and self.answer_only:
            raise OptionError(
                "--show-drafts colours every token, so it cannot go with --answer-only"
            )

    def show(self, piece: Piece) -> None:
        splits = (self.answer_only or sys.stdout.isatty()) and not self.coloured
        self._has_text |= bool(piece.text)
        if piece.reasoning and (splits or not self._has_text):
            self._is_thinking = True
            typer.secho(_without_controls(piece.reasoning), dim=True, nl=False, err=True)
        if self._is_thinking and (piece.content or piece.completion):
            self._is_thinking = False
            print("\n", file=sys.stderr)
        if self.coloured:
            spans = [(text, _COLOURS[origin]) for text, origin in piece.spans if text]
            write("".join(typer.style(_without_controls(text), colour) for text, colour in spans))
        else:
            text = piece.content if splits else piece.text
            write(_without_controls(text) if sys.stdout.isatty() else text)


def notify(text: str) -> None:
    sys.stderr.write(text + "\n")  # With one write, lines from several threads do not mix.


def write(text: str) -> None:
    # The write is unbuffered, so no failed output is left to raise again at exit.
    data = text.encode(sys.stdout.encoding, errors="replace")
    try:
        while data:
            data = data[os.write(sys.stdout.fileno(), data) :]
    except BrokenPipeError:
        raise typer.Exit(1) from None
    except OSError as error:
        raise ForedraftError(f"cannot write to standard output: {error.strerror}") from None


def ending(completion: Completion) -> str:
    """Returns the answer's statistics, with a notice if it was cut off."""
    figures = statistics(completion.stats, len(completion.token_ids))
    if completion.finish_reason != "length":
        return figures
    return f"Cut off at the length limit, so the answer is incomplete: {figures}"


def statistics(stats: Stats, tokens: int) -> str:
    parts = [f"{tokens} token{'s' * (tokens != 1)}", f"first in {stats.prefill_seconds:.2f} s"]
    if stats.reasoning_tokens:
        parts[0] += f" ({stats.reasoning_tokens} of thought)"
    if stats.cached_prompt_tokens:
        parts[-1] += f" ({stats.cached_prompt_tokens} prompt tokens were cached)"
    if stats.decode_seconds:
        parts.append(f"then {(tokens - 1) / stats.decode_seconds:.1f} tokens/s")
    if stats.acceptance_rate is not None:
        parts.append(f"{stats.tokens_per_round:.2f} a round, {stats.acceptance_rate:.0%} accepted")
    if stats.hit_rate is not None:
        parts.append(f"{stats.hit_rate:.0%} speculation cache hits")
    if predicted := stats.accepted_prediction_tokens + stats.rejected_prediction_tokens:
        parts.append(f"{stats.accepted_prediction_tokens} of {predicted} predicted tokens used")
    return ", ".join(parts)


def _without_controls(text: str) -> str:
    """Replaces control characters, so that a model cannot send escape codes to the terminal."""
    return _CONTROLS.sub("\N{REPLACEMENT CHARACTER}", text)
