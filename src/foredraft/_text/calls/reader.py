"""Splits streamed text into prose and tool calls."""

import re
from collections.abc import Mapping
from dataclasses import replace

from foredraft._text.calls.formats import CallFormat
from foredraft._text.calls.syntax import ArgumentReader
from foredraft._text.json_schemas import Schema
from foredraft._text.lark_rules import CALL_ID
from foredraft._text.markup import Markup, unfinished_length
from foredraft._types.results import ToolCall


class CallReader:
    """It does not validate calls, because a grammar has constrained them.

    With `after_prose` a call may begin anywhere, and otherwise only at the start of the answer.
    """

    def __init__(
        self, form: CallFormat, markup: Markup, schemas: Mapping[str, Schema], *, after_prose: bool
    ) -> None:
        def pattern(*spellings: str) -> str:
            options = "|".join(re.escape(markup.mark(each)) for each in spellings)
            return f"(?:{options.replace(CALL_ID, '.{9}')})"

        head = f"{pattern(form.before_name)}([A-Za-z0-9_.-]+?){pattern(*form.before_arguments)}"
        self._head = re.compile(pattern(*form.openings) + pattern(*form.list_openings) + head)
        self._later_head = re.compile(
            pattern(*form.closings) + pattern(form.separator or "") + head
        )
        self._before_later_name = markup.mark(form.closings[0] + (form.separator or ""))
        self._text_may_follow = text_may_follow(form)
        self._openings = [markup.mark(each) for each in form.openings]  # Those still possible.
        self._after_prose = after_prose
        self._syntax, self._markup, self._schemas = form.syntax, markup, schemas
        self.is_calling = False
        self._held = ""
        self._spaces: list[str] = []  # White space before `_held`. A call would drop it.
        self._arguments: ArgumentReader | None = None
        self._parts: list[list[ToolCall]] = []  # Each call's parts so far.

    @property
    def calls(self) -> list[ToolCall]:
        return [
            replace(parts[0], arguments="".join(part.arguments for part in parts))
            for parts in self._parts
        ]

    @property
    def has_whole_calls(self) -> bool:
        return bool(self._parts) and self._arguments is None

    @property
    def has_trailing_text(self) -> bool:
        """Whether something other than a call has followed the calls, which ends the turn."""
        expected = self._before_later_name
        is_on_track = expected.startswith(self._held[: len(expected)])
        return self._text_may_follow and self.has_whole_calls and not is_on_track

    def push(self, new: str, *, is_last: bool) -> tuple[str, list[ToolCall]]:
        """Takes more text, and returns the prose and the parts of calls that are now certain."""
        self._held += new
        prose = "" if self.is_calling else self._take_prose(is_last)
        parts = []
        while self.is_calling and (part := self._take_part()):
            parts.append(part)
            self._parts[-1].append(part)
        return prose, parts

    def _take_prose(self, is_last: bool) -> str:
        """Releases the held text up to where a call begins, or might yet begin."""
        text = self._held
        start = self._call_start(text)
        self.is_calling = text.startswith(tuple(self._openings), start)
        if not self.is_calling and (is_last or not self._openings):
            prose, self._spaces, self._held = "".join(self._spaces) + text, [], ""
            return prose
        before, self._held = text[:start], text[start:]
        prose = before.rstrip()
        spaces = before[len(prose) :]
        if prose:
            prose, self._spaces = "".join(self._spaces) + prose, []
        self._spaces.append(spaces)
        return prose

    def _call_start(self, text: str) -> int:
        if any(opening.startswith(text[: len(opening)]) for opening in self._openings):
            return 0
        self._openings = self._openings[: int(self._after_prose)]
        if not self._openings:
            return len(text)
        found = text.find(opening := self._openings[0])
        return found if found >= 0 else len(text) - unfinished_length(text, opening)

    def _take_part(self) -> ToolCall | None:
        """Parses the next call's name, or more of the current call's arguments."""
        if self._arguments is None:
            if not (head := (self._later_head if self._parts else self._head).match(self._held)):
                return None
            self._held = self._held[head.end() :]
            self._arguments = self._syntax.reader(self._schemas[head[1]], self._markup)
            self._parts.append([])
            return ToolCall(len(self._parts) - 1, head[1], "")
        text, self._held = self._arguments.read(self._held)
        if self._arguments.is_done:
            self._arguments = None
        return replace(self._parts[-1][0], arguments=text) if text else None


def text_may_follow(form: CallFormat) -> bool:
    """Whether a model may go on with something else after the newline that precedes a later call.

    It often begins a new line for prose, or for the call's result. If only a call could follow,
    it would have to make one, and would repeat the last until the limit.
    """
    return (form.separator or "").startswith("\n")
