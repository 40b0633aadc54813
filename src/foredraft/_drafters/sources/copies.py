"""Sources that follow a text which the answer copies with edits: a prediction, or the prompt.

Lookup knows only how the text ends, so an edit makes it lose its place. These keep their place.
"""

import math
from collections.abc import Sequence

from foredraft._core.alignment import Aligner, Alignment
from foredraft._core.ema import Ema
from foredraft._drafters.sources.base import (
    DraftSource,
    Features,
    SequenceInfo,
    SourceQuery,
    SourceState,
    Suggestion,
    TokenPath,
)
from foredraft._types.options import MAX_DRAFT_TOKENS

_MOST_EVIDENCE = 32  # A longer run is no more reliable.
_LONGEST_GAP = 8  # After this many tokens without a copy, a weak match is just chance.
# By this length, lookup has the same match in the prompt. A second opinion would count its evidence
# twice, and short quotations would get drafts that are far too long.
_RESUMED_RUN = 8
_HIGHEST_HIT_RATE = 0.998
_TYPICAL_LOG_ODDS = 3
# Without a match, the last token may have been inserted, or have replaced one or two.
_REPLACED_TOKENS = (0, 1, 2)


class PredictionSource(DraftSource):
    """Predicted outputs. The features are those of `_CopyState`."""

    prior = (1.13, 2.36, 0.87, 2.1, -1.08, -2.21)
    second_opinion_prior = (0.09, 0.16, -0.39)

    def start(self, tokens: Sequence[int], info: SequenceInfo) -> SourceState:
        if not info.prediction:
            return _NothingToCopy()
        return _CopyState(tokens, info.sampling.prompt_length, info.prediction)


class PromptCopySource(DraftSource):
    """Resumes a quotation from the prompt after an edit."""

    prior = (-0.13, 2.83, 1.15, 2.29, -0.49, -2.23)
    second_opinion_prior = (0.06, 1.74, -0.24)

    def start(self, tokens: Sequence[int], info: SequenceInfo) -> SourceState:
        return _CopyState(tokens, info.sampling.prompt_length, None)


class _NothingToCopy(SourceState):
    def suggest(self, query: SourceQuery) -> list[Suggestion]:
        return []

    def commit(self, tokens: Sequence[int]) -> None:
        """The request has no prediction, so there is no alignment to move."""


class _CopyState(SourceState):
    """Follows the prediction, or else the prompt.

    After the constant, the features are two for a copy and three for a gap, with zeros for the
    others. For a copy: 1, and the log-odds that this sequence's copies have gone on for another
    token, less their typical value. For a gap: the logs of the evidence and of the gap's length,
    and 1 if nothing matches.
    """

    def __init__(
        self, tokens: Sequence[int], prompt_length: int, prediction: Sequence[int] | None
    ) -> None:
        self._aligner = Aligner(prediction or ())
        self._follows_prompt = prediction is None
        self._prompt_left = prompt_length
        self._hit_rate = Ema(0.9, weight=8, memory=128)
        # An answer is expected to begin as its prediction does, but not as its prompt does.
        start = Alignment(gap=_LONGEST_GAP + 1) if self._follows_prompt else Alignment()
        self._alignments: dict[TokenPath, Alignment] = {(): start}
        self.commit(tokens)

    def suggest(self, query: SourceQuery) -> list[Suggestion]:
        # While the text is not being copied, searching it for every drafted token would be a waste.
        if self._alignments[()].gap > _LONGEST_GAP:
            return []
        alignment = self._alignment(query.path)
        if alignment.gap > _LONGEST_GAP or (self._follows_prompt and alignment.run > _RESUMED_RUN):
            return []
        strength = math.log(min(1 + max(alignment.evidence, 0), _MOST_EVIDENCE))
        is_guess = alignment.gap > 0 and not alignment.run
        features: Features = 1, 0, 0, strength, math.log1p(alignment.gap), is_guess
        if not alignment.gap:
            hit_rate = min(self._hit_rate.value, _HIGHEST_HIT_RATE)
            features = 1, 1, math.log(hit_rate / (1 - hit_rate)) - _TYPICAL_LOG_ODDS, 0, 0, 0
        positions = [alignment.position]
        if is_guess:
            positions = [alignment.anchor + count for count in _REPLACED_TOKENS]
        tokens = dict.fromkeys(map(self._aligner.token_at, positions))
        return [Suggestion(token, features, strength) for token in tokens if token is not None]

    def commit(self, tokens: Sequence[int]) -> None:
        if self._follows_prompt and self._prompt_left:
            self._aligner.extend(tokens[: self._prompt_left])
        alignment = self._alignments[()]
        # A preempted sequence brings its whole answer again, and only the end decides its place.
        for token in tokens[self._prompt_left :][-MAX_DRAFT_TOKENS - 1 :]:
            if not alignment.gap:
                self._hit_rate.add(token == self._aligner.token_at(alignment.position))
            alignment = self._aligner.after(alignment, token)
        self._prompt_left = max(0, self._prompt_left - len(tokens))
        self._alignments = {(): alignment}

    def _alignment(self, path: TokenPath) -> Alignment:
        if path not in self._alignments:
            self._alignments[path] = self._aligner.after(self._alignment(path[:-1]), path[-1])
        return self._alignments[path]
