"""The formats in which models write tool calls, and a streaming parser for them."""

import re
from dataclasses import dataclass, replace

from foredraft._types.results import ToolCall


@dataclass(frozen=True)
class CallFormat:
    """The fixed text around a call's name and arguments. `write` shows the order of the parts."""

    opening: str
    before_name: str
    before_arguments: str
    closing: str
    stands_alone: bool  # Whether a call must be the whole answer, with no prose or other call.

    def write(self, name: str, arguments: str) -> str:
        head = self.opening + self.before_name + name + self.before_arguments
        return head + arguments + "}" + self.closing

    @property
    def tags(self) -> tuple[str, str]:
        """The opening and closing tags, each of which may be a single token."""
        return self.opening, self.closing.strip()


# Hermes and Qwen write the tagged format, and Llama 3.1 writes the bare one.
TAGGED = CallFormat("<tool_call>", '\n{"name": "', '", "arguments": ', "\n</tool_call>", False)
BARE = CallFormat('{"name": "', "", '", "parameters": ', "", True)


class CallReader:
    """Splits streamed text into prose and tool calls.

    It does not validate calls, because a grammar has constrained them. With `after_prose` a call
    may begin anywhere, and otherwise only at the start of the answer.
    """

    def __init__(self, call_format: CallFormat, *, after_prose: bool) -> None:
        self._opening = call_format.opening
        before_name = re.escape(call_format.opening + call_format.before_name)
        self._head = re.compile(f'{before_name}([^"]*){re.escape(call_format.before_arguments)}')
        self._after_prose = after_prose
        self._may_call = True
        self._is_calling = False
        self._held = ""
        self._spaces: list[str] = []  # White space before `_held`. A call would drop it.
        self._arguments: _ObjectScanner | None = None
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

    def push(self, new: str, *, is_last: bool) -> tuple[str, list[ToolCall]]:
        """Takes more text, and returns the prose and the parts of calls that are now certain."""
        self._held += new
        prose = "" if self._is_calling else self._take_prose(is_last)
        parts = []
        while self._is_calling and (part := self._take_part()):
            parts.append(part)
            self._parts[-1].append(part)
        return prose, parts

    def _take_prose(self, is_last: bool) -> str:
        """Releases the held text up to where a call begins, or might yet begin."""
        text, opening = self._held, self._opening
        starts = range(len(text) if self._after_prose else int(self._may_call))
        start = next(
            (at for at in starts if opening.startswith(text[at : at + len(opening)])), None
        )
        self._is_calling = start is not None and text.startswith(opening, start)
        self._may_call = start is not None
        if not self._is_calling and (is_last or not (self._after_prose or self._may_call)):
            prose, self._spaces, self._held = "".join(self._spaces) + text, [], ""
            return prose
        before = text[:start]
        self._held = text[len(before) :]
        prose = before.rstrip()
        spaces = before[len(prose) :]
        if prose:
            prose, self._spaces = "".join(self._spaces) + prose, []
        self._spaces.append(spaces)
        return prose

    def _take_part(self) -> ToolCall | None:
        """Parses the next call's name, or more of the current call's arguments."""
        if self._arguments is None:
            if not (head := self._head.search(self._held)):
                return None
            self._held, self._arguments = self._held[head.end() :], _ObjectScanner()
            self._parts.append([])
            return ToolCall(len(self._parts) - 1, head[1], "")
        end = self._arguments.end_in(self._held)
        text = self._held[:end]
        self._held = self._held[len(text) :]
        if end is not None:
            self._arguments = None
        return replace(self._parts[-1][0], arguments=text) if text else None


class _ObjectScanner:
    """Finds where a JSON object ends, given its text in parts."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._is_escaped = False

    def end_in(self, text: str) -> int | None:
        for at, char in enumerate(text, 1):
            if self._is_escaped or char == "\\":
                self._is_escaped = not self._is_escaped
            elif char == '"':
                self._in_string = not self._in_string
            elif char in "{}" and not self._in_string:
                self._depth += 1 if char == "{" else -1
                if self._depth == 0:
                    return at
        return None
