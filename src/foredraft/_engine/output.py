"""Builds an answer as its tokens arrive: its text, its statistics, and where it ends."""

import time

from foredraft._core.alignment import CopyCounter
from foredraft._core.records import ROOT, Draft
from foredraft._engine.request import EngineRequest
from foredraft._text.reply.reader import ReplyDelta, ReplyReader
from foredraft._text.tokenizer import Tokenizer
from foredraft._types.results import (
    Completion,
    FinishReason,
    Origin,
    Piece,
    Stats,
    TokenLogprob,
)


class OutputBuilder:
    def __init__(self, request: EngineRequest, tokenizer: Tokenizer) -> None:
        self.tokens: list[int] = []
        self.prompt_logprobs: list[TokenLogprob | None] = [None]
        self.stats = Stats()
        self._request = request
        self._tokenizer = tokenizer
        self._reader = ReplyReader(request.reply.form, tokenizer, request.prompt)
        self._copied = CopyCounter(request.prediction) if request.prediction else None
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._contents: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        # A request for no tokens only scores its prompt.
        self._finish_reason: FinishReason | None = None if request.max_tokens else "length"
        self._began = time.perf_counter()

    def extend(
        self, draft: Draft, path: list[int], bonus: int | None, logprobs: list[TokenLogprob]
    ) -> Piece:
        """Takes a round's tokens one at a time, as plain decoding would, until the answer ends."""
        outcome: list[tuple[int, Origin]] = [
            (draft.tokens[node], "lookup" if node in draft.looked_up else "draft") for node in path
        ]
        if bonus is not None:
            outcome.append((bonus, "target"))
        before = len(self.tokens)
        deltas = [self._append(token) for token, _ in outcome if not self._finish_reason]
        spans = [(delta.text, origin) for delta, (_, origin) in zip(deltas, outcome, strict=False)]
        kept = len(deltas)
        text = _join(self._texts, [delta.text for delta in deltas])
        reasoning = _join(self._thoughts, [delta.reasoning for delta in deltas])
        content = _join(self._contents, [delta.content for delta in deltas])
        self.stats.reasoning_tokens = self._reader.reasoning_tokens
        self._logprobs += logprobs[:kept]
        self._count_prediction(self.tokens[before:])

        elapsed = time.perf_counter() - self._began
        if before == 0:
            self.stats.prefill_seconds = elapsed
        else:
            self.stats.decode_seconds = elapsed - self.stats.prefill_seconds
            rejected = (path[-1] if path else ROOT) in draft.parents
            self._count_round(draft, kept, cut_short=kept <= len(path), rejected=rejected)
        return Piece(
            text=text,
            token_ids=self.tokens[before:],
            logprobs=None if self._request.logprobs is None else logprobs[:kept],
            spans=spans,
            tool_calls=[part for delta in deltas for part in delta.calls],
            prompt_logprobs=None if before else self._wanted_prompt_logprobs,
            completion=self._completion(),
            reasoning=reasoning,
            content=content,
        )

    @property
    def matched_stop(self) -> str | None:
        """The stop string that ended the answer. One that is a special token matched by its id."""
        last = self._tokenizer.decode(self.tokens[-1:], with_special=True)
        is_token = self._finish_reason == "stop" and last in self._tokenizer.special_tokens
        stops = self._request.reply.form.stops
        return self._reader.matched_stop or (last if is_token and last in stops else None)

    @property
    def _wanted_prompt_logprobs(self) -> list[TokenLogprob | None] | None:
        return None if self._request.prompt_logprobs is None else self.prompt_logprobs

    def _append(self, token: int) -> ReplyDelta:
        self.tokens.append(token)
        may_stop = len(self.tokens) > self._request.min_tokens
        is_stop = token in self._request.stop_tokens
        is_last = is_stop or len(self.tokens) == self._request.max_tokens
        delta = self._reader.read(None if is_stop else token, is_last=is_last, may_stop=may_stop)
        calls = self._reader.calls
        if is_stop or self._reader.matched_stop or (calls and calls.has_trailing_text):
            self._finish_reason = "tool_calls" if calls and calls.has_whole_calls else "stop"
        elif is_last:
            self._finish_reason = "length"
        return delta

    def _count_round(self, draft: Draft, kept: int, *, cut_short: bool, rejected: bool) -> None:
        """Counts the last token kept as the bonus, and ignores what was drafted past the end."""
        stats = self.stats
        stats.rounds += 1
        stats.accepted += kept - 1
        stats.drafted += kept - 1 if cut_short else len(draft.tokens)
        stats.rejections += rejected and not cut_short

    def _count_prediction(self, tokens: list[int]) -> None:
        """Compares the texts and ignores the drafts, so the counts are the same for any method."""
        if copied := self._copied:
            for token in tokens:
                copied.append(token)
            self.stats.accepted_prediction_tokens = copied.count
            self.stats.rejected_prediction_tokens = len(self._request.prediction) - copied.count

    def _completion(self) -> Completion | None:
        if self._finish_reason is None:
            return None
        request = self._request
        return Completion(
            text="".join(self._texts),
            token_ids=self.tokens,
            prompt_token_ids=request.prompt,
            finish_reason=self._finish_reason,
            tool_calls=self._reader.calls.calls if self._reader.calls else [],
            logprobs=None if request.logprobs is None else self._logprobs,
            prompt_logprobs=self._wanted_prompt_logprobs,
            stats=self.stats,
            reasoning="".join(self._thoughts),
            content="".join(self._contents),
        )


def _join(kept: list[str], parts: list[str]) -> str:
    """Joins a round's parts of one text, and adds them to those of the earlier rounds."""
    if text := "".join(parts):
        kept.append(text)
    return text
