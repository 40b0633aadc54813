"""Takes the thought out of an answer's text, token by token."""

from typing import NamedTuple

from foredraft._text.markup import unfinished_length
from foredraft._text.reply.thought import Stage, ThoughtScanner


class ThoughtText(NamedTuple):
    written: str  # The thought as the model wrote it, with its tags and white space.
    reasoning: str
    after_closing: str = ""  # The rest of the token in which the closing ends.
    answer: str = ""


class ThoughtReader:
    def __init__(self, scanner: ThoughtScanner) -> None:
        self._scanner = scanner
        self._state = scanner.start
        self.has_thought = scanner.start.stage is Stage.THOUGHT
        self.num_tokens = 0
        self._held = ""  # What may be the start of a tag.
        self._spaces: list[str] | None = None  # Trailing white space. None until the first word.

    def read(self, token: int | None, text: str, is_last: bool) -> ThoughtText:
        before = self._state.stage
        if token is not None:
            self._state = self._scanner.after(self._state, token)
        stage = self._state.stage
        if before is Stage.THOUGHT:
            self.num_tokens += token is not None
            return self._read_thought(text, is_last)
        if stage is Stage.GAP:
            return ThoughtText(text, "")
        text, self._held = self._held + text, ""
        if stage is Stage.THOUGHT:
            self.has_thought = True
            self.num_tokens += 1
            return ThoughtText(text, self._trimmed(text.partition(self._scanner.opening)[2]))
        if stage is Stage.START and not is_last:
            text, self._held = "", text
        return ThoughtText("", "", answer=text)

    def _read_thought(self, new: str, is_last: bool) -> ThoughtText:
        text, closing, rest = self._held + new, self._scanner.closing, ""
        if self._state.stage is Stage.THOUGHT:
            end = len(text) - (0 if is_last else unfinished_length(text, closing))
            text, self._held = text[:end], text[end:]
        else:
            (text, _, rest), self._held = text.partition(closing), ""
        return ThoughtText(new[: len(new) - len(rest)], self._trimmed(text), rest)

    def _trimmed(self, text: str) -> str:
        """Leaves out the white space at both ends of the thought."""
        words = text.rstrip()
        if not words:
            if self._spaces is not None:
                self._spaces.append(text)
            return ""
        before, self._spaces = self._spaces, [text[len(words) :]]
        return words.lstrip() if before is None else "".join(before) + words
