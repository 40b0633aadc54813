"""Keeps a grammar out of the thought, and ends a thought that has used up its tokens."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from foredraft._core.records import Mask
from foredraft._text.grammar.matcher import EMPTY_MASK, GrammarMatcher
from foredraft._text.reply.thought import Stage, ThoughtScanner, ThoughtState


@dataclass(frozen=True)
class ThoughtRule:
    scanner: ThoughtScanner
    max_tokens: int | None
    vocabulary: int
    banned: Collection[int]  # Inside the thought: the end tokens, if the answer is constrained.

    @cached_property
    def thought_mask(self) -> Mask | None:
        if not self.banned:
            return None
        bits = np.ones(self.vocabulary, np.bool_)
        bits[list(self.banned)] = False
        return np.packbits(bits, bitorder="little")


class _Followed(NamedTuple):
    state: ThoughtState
    answer: list[int]  # The tokens that are for the grammar.
    has_opened: bool


class ThoughtGate:
    """Wraps one sequence's matcher, and gives it only the tokens of the answer.

    A mask depends on the tokens alone, so it is the same under every method of speculation. Inside
    the thought no grammar's process is asked, and drafts cost what they do without a grammar.
    """

    def __init__(self, rule: ThoughtRule, matcher: GrammarMatcher | None) -> None:
        self._rule = rule
        self._matcher = matcher
        self._state = rule.scanner.start

    def allowed(self, path: Sequence[int]) -> Mask | None:
        """Like the matcher's method, but None where every token is allowed."""
        rule, matcher = self._rule, self._matcher
        state, answer, has_opened = self._follow(path)
        if state.stage is Stage.THOUGHT:
            if rule.max_tokens is not None and state.num_tokens >= rule.max_tokens:
                return _with_tokens(
                    EMPTY_MASK, [rule.scanner.closing_token(state, rule.max_tokens)]
                )
            return rule.thought_mask
        if not matcher:
            return None
        # If the matcher has read the start of the opening, only a commit can make it start again.
        mask = None if has_opened and self._state.partial else matcher.find(answer)
        if mask is None:
            return EMPTY_MASK
        if state.stage is Stage.ANSWER:
            return mask
        return _with_tokens(mask, rule.scanner.tokens_besides_answer(state))

    def commit(self, tokens: Sequence[int]) -> None:
        self._state, answer, has_opened = self._follow(tokens)
        if self._matcher:
            if has_opened:
                self._matcher.restart()
            self._matcher.commit(answer)

    def _follow(self, tokens: Sequence[int]) -> _Followed:
        state, answer, has_opened = self._state, [], False
        for token in tokens:
            before, state = state, self._rule.scanner.after(state, token)
            if state.stage is Stage.ANSWER or (state.stage is Stage.START and state != before):
                answer.append(token)
            elif before.stage is Stage.START and state.stage is Stage.THOUGHT:
                answer, has_opened = [], True
        return _Followed(state, answer, has_opened)


def _with_tokens(mask: Mask, tokens: Iterable[int]) -> Mask:
    for token in tokens:
        mask = np.pad(mask, (0, max(0, token // 8 + 1 - len(mask))))  # This is always a copy.
        mask[token // 8] |= 1 << token % 8
    return mask
