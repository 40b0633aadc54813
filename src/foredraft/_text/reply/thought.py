"""Follows an answer's tokens through the thought that may begin it.

    START --opening--> THOUGHT --closing--> GAP --> ANSWER
      '--------------- any other text ---------------^

The GAP is the newlines after the thought. The engine's masks and the reader both follow this one
machine, so they agree on the token at which the answer begins.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from foredraft._text.markup import Markup, unfinished_length
from foredraft._text.tokenizer import Tokenizer

_LEADING_SPACES = 2  # This much white space may precede the opening.


@dataclass(frozen=True)
class ThoughtFormat:
    opening: str
    closing: str
    tags: tuple[str, ...]  # The parts of those two that may be single tokens.
    newlines: int = 0  # How many may follow the closing.
    closes_on_new_line: bool = False
    around_answer: tuple[str, ...] = ()  # Tags that open and close the answer after it.


THINK = ThoughtFormat(
    "<think>", "</think>", ("<think>", "</think>"), newlines=2, closes_on_new_line=True
)
GRANITE_THINK = replace(THINK, around_answer=("<response>", "</response>"))
MISTRAL_THINK = ThoughtFormat("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]"))
GEMMA_CHANNEL = ThoughtFormat(
    "<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"), closes_on_new_line=True
)
HARMONY_ANALYSIS = ThoughtFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    ("<|channel|>", "<|message|>", "<|end|>", "<|start|>"),
)
THOUGHT_FORMATS = (HARMONY_ANALYSIS, GEMMA_CHANNEL, MISTRAL_THINK, THINK)


class Stage(Enum):
    START = auto()
    THOUGHT = auto()
    GAP = auto()
    ANSWER = auto()


class ThoughtState(NamedTuple):
    stage: Stage
    partial: str = ""  # The last text, if it may be the start of the tag that ends this stage.
    num_tokens: int = 0  # In the thought.
    num_newlines: int = 0  # In the gap.


class ThoughtScanner:
    """Has no state of its own, so it can follow any number of drafted paths."""

    def __init__(
        self, form: ThoughtFormat, start: Stage, markup: Markup, tokenizer: Tokenizer
    ) -> None:
        self.start = ThoughtState(start)
        self.opening, self.closing = markup.mark(form.opening), markup.mark(form.closing)
        self.form = form
        self._spell: Callable[[int], str] = lambda t: markup.mark_of(t) or tokenizer.spell(t)
        self._opening_tokens = self._tokens_by_partial(Stage.START, form.opening, tokenizer)
        self._closing_tokens = self._tokens_by_partial(Stage.THOUGHT, form.closing, tokenizer)
        self._newline = tokenizer.encode_rendered("\n")[-1]
        runs = ("\n" * count for count in range(1, form.newlines + 1))
        self._gap_tokens = {token for run in runs for token in tokenizer.encode_rendered(run)}

    def after(self, state: ThoughtState, token: int) -> ThoughtState:
        if state.stage is Stage.ANSWER:
            return state
        text = state.partial + self._spell(token)
        if state.stage is Stage.THOUGHT:
            if self.closing in text:
                return ThoughtState(Stage.GAP)
            partial = text[len(text) - unfinished_length(text, self.closing) :]
            return ThoughtState(Stage.THOUGHT, partial, state.num_tokens + 1)
        if state.stage is Stage.GAP:
            count = state.num_newlines + len(text)
            if text and not text.strip("\n") and count <= self.form.newlines:
                return ThoughtState(Stage.GAP, num_newlines=count)
            return ThoughtState(Stage.ANSWER)
        tag = text.lstrip()
        if len(text) - len(tag) <= _LEADING_SPACES:
            if tag.startswith(self.opening):
                return ThoughtState(Stage.THOUGHT)
            if self.opening.startswith(tag):
                return ThoughtState(Stage.START, text)
        return ThoughtState(Stage.ANSWER)

    def tokens_besides_answer(self, state: ThoughtState) -> list[int]:
        """At the start or in the gap, the tokens that are allowed whatever the answer must be."""
        if state.stage is Stage.GAP:
            return [each for each in self._gap_tokens if self.after(state, each).stage is Stage.GAP]
        token = self._opening_tokens.get(state.partial)
        return [] if token is None else [token]

    def closing_token(self, state: ThoughtState, limit: int) -> int:
        """The next token of a closing that is forced.

        Without the newline that it expects before the tag, SmolLM3 starts its thought again.
        """
        if self.form.closes_on_new_line and state.num_tokens == limit and not state.partial:
            return self._newline
        return self._closing_tokens.get(state.partial, self._closing_tokens[""])

    def _tokens_by_partial(self, stage: Stage, tag: str, tokenizer: Tokenizer) -> dict[str, int]:
        """The tag's tokens, each under the part of the tag that comes before it."""
        tokens, state = {}, ThoughtState(stage)
        for token in tokenizer.encode_rendered(tag):
            tokens[state.partial] = token
            state = self.after(state, token)
        return tokens
