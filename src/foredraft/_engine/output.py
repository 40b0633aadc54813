"""An answer as it grows: where it ends, its text and its statistics."""

import time
from collections.abc import Callable, Sequence

from foredraft._core.records import Draft
from foredraft._engine.request import Request
from foredraft._results import Completion, FinishReason, Piece, Stats, TokenLogprob
from foredraft._text.stream import Detokenizer, StopMatcher


class Output:
    def __init__(self, request: Request, decode: Callable[[Sequence[int]], str]) -> None:
        self.tokens: list[int] = []
        self.prompt_logprobs: list[TokenLogprob | None] = [None]
        self.stats = Stats()
        self._request = request
        self._detokenizer = Detokenizer(decode, request.prompt)
        self._stops = StopMatcher(request.stop_strings)
        self._texts: list[str] = []
        self._logprobs: list[TokenLogprob] = []
        self._finish_reason: FinishReason | None = None
        self._began = time.perf_counter()

    def extend(
        self, run: list[int], logprobs: list[TokenLogprob], draft: Draft, rejected: bool
    ) -> Piece:
        """Takes a round's tokens one at a time, as plain decoding would, until the answer ends."""
        before = len(self.tokens)
        text = ""
        for token in run:
            text += self._append(token)
            if self._finish_reason:
                break
        kept = len(self.tokens) - before
        self._texts.append(text)
        self._logprobs += logprobs[:kept]

        elapsed = time.perf_counter() - self._began
        if before == 0:
            self.stats.prefill_seconds = elapsed
        else:
            self.stats.decode_seconds = elapsed - self.stats.prefill_seconds
            self._count_round(draft, kept, cut_short=kept < len(run), rejected=rejected)
        return Piece(
            text=text,
            token_ids=run[:kept],
            logprobs=None if self._request.logprobs is None else logprobs[:kept],
            completion=self._completion(),
        )

    def _append(self, token: int) -> str:
        self.tokens.append(token)
        may_stop = len(self.tokens) > self._request.min_tokens
        is_stop = token in self._request.stop_tokens
        is_last = is_stop or len(self.tokens) == self._request.max_tokens
        text = "" if is_stop else self._detokenizer.push(token)
        if is_last:
            text += self._detokenizer.flush()
        text = self._stops.push(text, may_stop=may_stop)
        if is_stop or self._stops.matched:
            self._finish_reason = "stop"
        elif is_last:
            self._finish_reason = "length"
        return text + self._stops.flush() if is_last else text

    def _count_round(self, draft: Draft, kept: int, *, cut_short: bool, rejected: bool) -> None:
        """The last token kept counts as the round's own, and nothing after it counts at all."""
        stats = self.stats
        stats.rounds += 1
        stats.accepted += kept - 1
        stats.drafted += kept - 1 if cut_short else len(draft.tokens)
        stats.rejections += rejected and not cut_short
        stats.outcome_hits += draft.outcome_hit is True
        stats.outcome_misses += draft.outcome_hit is False

    def _completion(self) -> Completion | None:
        if self._finish_reason is None:
            return None
        request = self._request
        return Completion(
            text="".join(self._texts),
            token_ids=self.tokens,
            prompt_token_ids=request.prompt,
            finish_reason=self._finish_reason,
            logprobs=None if request.logprobs is None else self._logprobs,
            prompt_logprobs=None if request.prompt_logprobs is None else self.prompt_logprobs,
            stats=self.stats,
        )
