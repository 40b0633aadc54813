"""Reads an answer token by token, and splits it into its thought, its content and its calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from foredraft._text.calls.reader import CallReader
from foredraft._text.markup import Markup, unfinished_length
from foredraft._text.reply.channels import HeaderFilter
from foredraft._text.reply.thought import Stage, ThoughtScanner, ThoughtState
from foredraft._text.stream import Detokenizer, StopMatcher
from foredraft._text.tokenizer import Tokenizer
from foredraft._types.results import ToolCall


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    markup: Markup
    stops: Sequence[str] = ()
    thought: ThoughtScanner | None = None
    has_headers: bool = False
    new_call_reader: Callable[[], CallReader] | None = None
    has_answer_rule: bool = False  # Whether a schema or a regex decides each character of content.
    text_has_thought: bool = True


class ReplyDelta(NamedTuple):
    text: str
    reasoning: str
    content: str
    calls: list[ToolCall]


class _Split(NamedTuple):
    written: str  # The thought as the model wrote it, with its tags and white space.
    reasoning: str
    answer: str


class ReplyReader:
    """Each step holds back the text that later tokens could change the meaning of."""

    def __init__(self, form: ReplyFormat, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._form, self._markup, self._tokenizer = form, form.markup, tokenizer
        self._detokenizer = Detokenizer(tokenizer.decode, prompt)
        self._thought = _ThoughtReader(form.thought) if form.thought else None
        self.calls = form.new_call_reader() if form.new_call_reader else None
        self._headers = HeaderFilter(form.markup) if form.has_headers else None
        self._has_content = False
        # A stop string can hold a special token only if that token's mark gets as far as the stops.
        self._unmarking = form.markup.unmarking()
        stopping = special_tokens_in(form.stops, tokenizer)
        self._unmarking_for_stops = form.markup.unmarking(keep=stopping)
        self._spellings = {stop: stop for stop in form.stops}
        for stop in form.stops if stopping else ():
            self._spellings[form.markup.mark(stop).translate(self._unmarking_for_stops)] = stop
        self._stops = StopMatcher(list(self._spellings))

    @property
    def matched_stop(self) -> str | None:
        return self._stops.matched and self._spellings[self._stops.matched]

    @property
    def reasoning_tokens(self) -> int:
        return self._thought.num_tokens if self._thought else 0

    def read(self, token: int | None, *, is_last: bool, may_stop: bool) -> ReplyDelta:
        """`token` is None for a stop token, which has no text."""
        text = "" if token is None else self._text_of(token)
        if is_last:
            text += self._detokenizer.flush()
        written = reasoning = ""
        if self._thought:
            keeps_rest = not (self._form.has_answer_rule or self.calls)
            written, reasoning, text = self._thought.read(token, text, is_last, keeps_rest)
        text, parts = self.calls.push(text, is_last=is_last) if self.calls else (text, [])
        lead, text = self._split_lead(text)
        content = self._stops.push(text.translate(self._unmarking_for_stops), may_stop=may_stop)
        if is_last or (self.calls and self.calls.is_calling):
            content += self._stops.flush()
        content = content.translate(self._unmarking)
        before = (written + lead).translate(self._unmarking) if self._form.text_has_thought else ""
        return ReplyDelta(before + content, reasoning.translate(self._unmarking), content, parts)

    def _text_of(self, token: int) -> str:
        if not (mark := self._markup.mark_of(token)):
            return self._detokenizer.push(token)
        # An unfinished character before a tag must not come out after it.
        text = self._detokenizer.flush()
        self._detokenizer.restart(token)
        return text + mark

    def _split_lead(self, text: str) -> tuple[str, str]:
        """Splits off what precedes the content: a header, or white space after a thought."""
        header, text = self._headers.push(text) if self._headers else ("", text)
        if self._has_content:
            return "", text
        is_trimmed = self._thought and self._thought.has_thought and not self._form.has_answer_rule
        content = text.lstrip() if is_trimmed else text
        self._has_content = bool(content)
        return header + text[: len(text) - len(content)], content


class _ThoughtReader:
    def __init__(self, scanner: ThoughtScanner) -> None:
        self._scanner = scanner
        self._state: ThoughtState = scanner.start
        self.has_thought = scanner.start.stage is Stage.THOUGHT
        self.num_tokens = 0
        self._held = ""  # What may be the start of a tag.
        self._spaces: list[str] | None = None  # Trailing white space. None until the first word.

    def read(self, token: int | None, text: str, is_last: bool, keeps_rest: bool) -> _Split:
        """`keeps_rest` is false under a grammar, which never sees a closing token's last text."""
        before = self._state.stage
        if token is not None:
            self._state = self._scanner.after(self._state, token)
        stage = self._state.stage
        if before is Stage.THOUGHT:
            self.num_tokens += token is not None
            return self._read_thought(text, is_last, keeps_rest)
        if stage is Stage.GAP:
            return _Split(text, "", "")
        text, self._held = self._held + text, ""
        if stage is Stage.THOUGHT:
            self.has_thought = True
            self.num_tokens += 1
            return _Split(text, self._trimmed(text.partition(self._scanner.opening)[2]), "")
        if stage is Stage.START and not is_last:
            text, self._held = "", text
        return _Split("", "", text)

    def _read_thought(self, new: str, is_last: bool, keeps_rest: bool) -> _Split:
        text, closing, rest = self._held + new, self._scanner.closing, ""
        if self._state.stage is Stage.THOUGHT:
            end = len(text) - (0 if is_last else unfinished_length(text, closing))
            text, self._held = text[:end], text[end:]
        else:
            (text, _, rest), self._held = text.partition(closing), ""
        rest *= keeps_rest
        return _Split(new[: len(new) - len(rest)], self._trimmed(text), rest)

    def _trimmed(self, text: str) -> str:
        """Leaves out the white space at both ends of the thought."""
        words = text.rstrip()
        if not words:
            if self._spaces is not None:
                self._spaces.append(text)
            return ""
        before, self._spaces = self._spaces, [text[len(words) :]]
        return words.lstrip() if before is None else "".join(before) + words


def special_tokens_in(stops: Sequence[str], tokenizer: Tokenizer) -> list[str]:
    """The special tokens that are a part of some stop string, but not all of it."""
    partly = [stop for stop in stops if stop not in tokenizer.special_tokens]
    return [each for stop in partly for each in tokenizer.quoter.spellings_in(stop)]
