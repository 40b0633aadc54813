"""Follows an answer through a text that it copies with edits, one token at a time.

While the answer copies, the alignment moves along the text. When a token differs, the end of the
answer is searched for in the text, around the anchor: the place where the copy last stopped. An
insertion resumes at the anchor, and a deletion or a replacement a little after it. A match far away
is more likely to be chance, so each is scored by its

    evidence = tokens matched - log4(1 + tokens jumped)

The best is followed, and the anchor moves with it only once its evidence is enough.
"""

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

_LONGEST_SEARCH = 8  # In tokens. A longer match is seldom in another place.
_ENOUGH_EVIDENCE = 2
_BACKWARD_COST = 16  # Answers skip text far more often than they repeat it.


class Alignment(NamedTuple):
    """Where in the text some answer has got to. The default is that of the empty answer."""

    position: int = 0  # Of the token that is expected next.
    run: int = 0  # How many tokens before that position are also the answer's last.
    jump: float = 0.0  # What it cost in evidence to get to the start of that run.
    anchor: int = 0
    gap: int = 0  # The answer's tokens since the anchor last moved. It is 0 during a copy.
    recent: str = ""  # The answer's last tokens.

    @property
    def evidence(self) -> float:
        return self.run - self.jump


class Aligner:
    """Keeps a character for each token, so that `str.find` searches and no index is needed."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._text = _characters(tokens)

    def __len__(self) -> int:
        return len(self._text)

    def extend(self, tokens: Sequence[int]) -> None:
        self._text += _characters(tokens)

    def token_at(self, position: int) -> int | None:
        return ord(self._text[position]) if position < len(self._text) else None

    def after(self, alignment: Alignment, token: int) -> Alignment:
        """The alignment once `token` is added to the answer."""
        position, run, jump, anchor, gap, recent = alignment
        recent = recent[1 - _LONGEST_SEARCH :] + _characters((token,))
        if (run or not gap) and self._text.startswith(recent[-1], position):
            position, run = position + 1, run + 1
        else:
            position, run, jump = self._search(recent, anchor)
        if run - jump >= min(_ENOUGH_EVIDENCE, len(self._text)) and run:
            return Alignment(position, run, jump, position, 0, recent)
        return Alignment(position, run, jump, anchor, gap + 1, recent)

    def _search(self, recent: str, anchor: int) -> tuple[int, int, float]:
        """The position, run and jump of the best match. With none, the run is 0."""
        best, best_evidence = (anchor, 0, 0.0), -math.inf
        for is_forward in (True, False):
            for run in range(1, len(recent) + 1):
                if is_forward:
                    start = self._text.find(recent[-run:], max(0, anchor - run + 1))
                else:
                    start = self._text.rfind(recent[-run:], 0, anchor)
                if start < 0:
                    break
                distance = start - anchor if is_forward else _BACKWARD_COST * (anchor - start)
                jump = math.log(1 + abs(distance), 4)
                if run - jump > best_evidence:
                    best, best_evidence = (start + run, run, jump), run - jump
        return best


class CopyCounter:
    """Counts the tokens of a text that an answer has copied. No token of either counts twice."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.count = 0
        self._aligner = Aligner(tokens)
        self._alignment = Alignment()
        self._is_copied = bytearray(len(self._aligner))

    def append(self, token: int) -> None:
        uncounted = self._alignment.gap + 1
        self._alignment = alignment = self._aligner.after(self._alignment, token)
        if not alignment.gap:
            start = alignment.position - min(alignment.run, uncounted)
            for position in range(start, alignment.position):
                self.count += not self._is_copied[position]
                self._is_copied[position] = True


def _characters(tokens: Sequence[int]) -> str:
    """No real vocabulary has ids past the last character. They would only be aligned badly."""
    try:
        return "".join(map(chr, tokens))
    except ValueError:
        return "".join(chr(min(token, sys.maxunicode)) for token in tokens)
