"""foredraft chat"""

import sys
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Any

from foredraft._cli import display, flags
from foredraft._text.chat.messages import Message
from foredraft._types.errors import ContextError, OptionError
from foredraft._types.options import EngineOptions, ReasoningEffort, SamplingParams, Speculation
from foredraft._types.results import Piece, Stats

if TYPE_CHECKING:
    from foredraft._api.llm import LLM

_OPTIONS = flags.names_of(EngineOptions, Speculation, SamplingParams)
_GREETING = "Type a message, /help for the commands, or /exit to quit."
_HELP = """\
/system TEXT  Set the system message. The conversation stays.
/system       Show the system message.
/system none  Remove it.
/clear        Forget the conversation.
/exit         Quit, as Ctrl-D, /quit and /bye do.
/help         Show this list.
Ctrl-C stops an answer. A line that ends in \\ continues on the next.
Any other line goes to the model, even if it begins with a slash."""


@flags.with_flags([name for name in _OPTIONS if not name.endswith("logprobs")])
def chat(
    model: flags.ModelArgument,
    system: flags.SystemOption = None,
    show_drafts: display.ShowDrafts = False,
    answer_only: display.AnswerOnly = False,
    reasoning_effort: display.Effort = None,
    **option_flags: Any,
) -> None:
    """Chat with a model."""
    options = flags.given(option_flags)
    params = SamplingParams(**flags.pick(options, SamplingParams))
    printer = display.AnswerPrinter(show_drafts, answer_only)
    with flags.open_llm(model, options) as llm:
        session = _ChatSession(llm, params, system, reasoning_effort, printer)
        _enable_line_editing()
        display.notify(_GREETING)
        if show_drafts:
            display.show_legend()
        while True:
            try:
                match (text := _read_message()).strip().split(maxsplit=1):
                    case ["/exit" | "/quit" | "/bye"]:
                        return
                    case ["/help" | "/?"]:
                        display.notify(_HELP)
                    case ["/clear"]:
                        session.history.clear()
                        display.notify("The conversation is forgotten.")
                    case ["/system"]:
                        display.notify(session.system or "There is no system message.")
                    case ["/system", message]:
                        session.set_system(None if message.lower() == "none" else message)
                        display.notify(
                            f"The system message is {'set' if session.system else 'removed'}."
                        )
                    case [_, *_]:
                        session.send(text)
            except EOFError:
                return
            except KeyboardInterrupt:
                display.notify("")
            except (OptionError, UnicodeError) as error:
                display.notify(f"Error: {error}")


class _ChatSession:
    def __init__(
        self,
        llm: "LLM",
        params: SamplingParams,
        system: str | None,
        effort: ReasoningEffort | None,
        printer: display.AnswerPrinter,
    ) -> None:
        self.history: list[Message] = []
        self._llm = llm
        self._params = params
        self._effort = effort
        self._printer = printer
        self.set_system(system)

    def set_system(self, system: str | None) -> None:
        """Opening a stream validates the message and the options. It generates nothing."""
        self._open(system, [{"role": "user", "content": ""}])
        self.system = system

    def send(self, text: str) -> None:
        question = {"role": "user", "content": text}
        pieces: list[Piece] = []
        began, times, printer = perf_counter(), [], replace(self._printer)
        with suppress(KeyboardInterrupt), closing(self._start(question)) as stream:
            for piece in stream:
                times.append(perf_counter() - began)
                pieces.append(piece)
                printer.show(piece)
        display.write("\n")
        if not pieces:
            display.notify("Stopped.")
            return
        answer = {"role": "assistant", "content": "".join(piece.content for piece in pieces)}
        if thought := "".join(piece.reasoning for piece in pieces):
            answer["reasoning_content"] = thought
        self.history += [question, answer]
        if completion := pieces[-1].completion:
            display.notify(display.ending(completion))
        else:
            stats = Stats(prefill_seconds=times[0], decode_seconds=times[-1] - times[0])
            tokens = sum(len(piece.token_ids) for piece in pieces)
            display.notify("Stopped: " + display.statistics(stats, tokens))

    def _start(self, question: Message) -> Generator[Piece, None, None]:
        """Opens the answer's stream, and forgets the oldest messages if the context is full.

        If the question does not fit even alone, the history stays and ContextError is raised.
        """
        kept = len(self.history)
        while True:
            recent = self.history[len(self.history) - kept :]
            try:
                stream = self._open(self.system, [*recent, question])
            except ContextError:
                if not kept:
                    raise
                # Drop half of the question and answer pairs, since each cut costs a whole prefill.
                kept = kept // 4 * 2
                continue
            if kept < len(self.history):
                display.notify(
                    f"The context is full, so {len(self.history) - kept} messages are forgotten."
                )
                self.history = recent
            return stream

    def _open(self, system: str | None, turns: list[Message]) -> Generator[Piece, None, None]:
        opening = [{"role": "system", "content": system}] if system else []
        return self._llm.stream_chat(
            [*opening, *turns], self._params, reasoning_effort=self._effort
        )


def _enable_line_editing() -> None:
    with suppress(ImportError):  # Some builds of Python lack it.
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            # With bracketed paste, pasted lines become one message.
            readline.parse_and_bind("set enable-bracketed-paste on")


def _read_message() -> str:
    is_typed = sys.stdin.isatty() and sys.stdout.isatty()
    lines = [input("> " * is_typed)]
    while lines[-1].endswith("\\"):
        lines[-1] = lines[-1][:-1]
        try:
            lines.append(input(". " * is_typed))
        except EOFError:
            break
    return "\n".join(lines)
