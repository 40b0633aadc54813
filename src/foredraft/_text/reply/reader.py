"""Reads an answer token by token, and splits it into its thought, its content and its calls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from foredraft._text.calls.reader import CallReader
from foredraft._text.markup import Markup, unfinished_length
from foredraft._text.reply.channels import HeaderFilter
from foredraft._text.reply.thought import ThoughtScanner
from foredraft._text.reply.thought_reader import ThoughtReader, ThoughtText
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


class ReplyReader:
    """Each step holds back the text that later tokens could change the meaning of."""

    def __init__(self, form: ReplyFormat, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._form, self._markup, self._tokenizer = form, form.markup, tokenizer
        self._detokenizer = Detokenizer(tokenizer.decode, prompt)
        self._thought = ThoughtReader(form.thought) if form.thought else None
        self.calls = form.new_call_reader() if form.new_call_reader else None
        self._headers = HeaderFilter(form.markup) if form.has_headers else None
        tags = form.thought.form.around_answer if form.thought else ()
        self._answer_tags = _TagFilter(tags) if tags else None
        closing = form.thought.closing if form.thought else ""
        self._closing_mark = closing if closing in form.markup.ids else ""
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
        thought = ThoughtText("", "", "", text)
        if self._thought:
            thought = self._thought.read(token, text, is_last)
        text, parts = thought.answer, list[ToolCall]()
        if self.calls:
            text, parts = self.calls.push(text, is_last=is_last)
        # A grammar has not seen this text, so it can only be prose.
        text = text if self._form.has_answer_rule else thought.after_closing + text
        if self._answer_tags and not self._form.has_answer_rule:
            text = self._answer_tags.push(text, is_last=is_last)
        header, analysis, text = self._headers.push(text) if self._headers else ("", "", text)
        gap, text = self._split_gap(text)
        written, reasoning = (
            thought.written + header + analysis + gap,
            thought.reasoning + analysis,
        )
        content = self._stops.push(text.translate(self._unmarking_for_stops), may_stop=may_stop)
        if is_last or (self.calls and self.calls.is_calling):
            content += self._stops.flush()
        content = content.translate(self._unmarking)
        before = written.translate(self._unmarking) if self._form.text_has_thought else ""
        return ReplyDelta(before + content, reasoning.translate(self._unmarking), content, parts)

    def _text_of(self, token: int) -> str:
        if not (mark := self._markup.mark_of(token)):
            return self._detokenizer.push(token)
        # An unfinished character before a tag must not come out after it.
        text = self._detokenizer.flush()
        self._detokenizer.restart(token)
        return text + mark

    def _split_gap(self, text: str) -> tuple[str, str]:
        """Splits off the newlines between a thought and the content, and any repeated closing."""
        is_after_thought = self._thought and self._thought.has_thought
        if self._has_content or self._form.has_answer_rule or not is_after_thought:
            return "", text
        content = text.lstrip("\n" + self._closing_mark)
        self._has_content = bool(content)
        return text[: len(text) - len(content)], content


class _TagFilter:
    def __init__(self, tags: Sequence[str]) -> None:
        self._tags = tags
        self._held = ""

    def push(self, new: str, *, is_last: bool) -> str:
        text = self._held + new
        for tag in self._tags:
            text = text.replace(tag, "")
        end = len(text) - (0 if is_last else max(unfinished_length(text, t) for t in self._tags))
        self._held = text[end:]
        return text[:end]


def special_tokens_in(stops: Sequence[str], tokenizer: Tokenizer) -> list[str]:
    """The special tokens that are a part of some stop string, but not all of it."""
    partly = [stop for stop in stops if stop not in tokenizer.special_tokens]
    return [each for stop in partly for each in tokenizer.quoter.spellings_in(stop)]
