"""Builds an answer as its tokens arrive: its text, its statistics, and where it ends."""

import time
from functools import partial

from foredraft._core.alignment import CopyCounter
from foredraft._core.records import ROOT, Draft
from foredraft._engine.request import EngineRequest
from foredraft._text.stream import Detokenizer, StopMatcher
from foredraft._text.tokenizer import Tokenizer
from foredraft._types.results import (
    Completion,
    FinishReason,
    Origin,
    Piece,
    Stats,
    TokenLogprob,
    ToolCall,
)


class OutputBuilder:
    def __init__(self, request: EngineRequest, tokenizer: Tokenizer) -> None:
        self.tokens: list[int] = []
        self.prompt_logprobs: list[TokenLogprob | None] = [None]
        self.stats = Stats()
        self._request = request
        decode = partial(tokenizer.decode, keep=request.call_tags)
        self._detokenizer = Detokenizer(decode, request.prompt)
        self._stops = StopMatcher(request.stop_strings)
        self._calls = request.call_reader() if request.call_reader else None
        self._copied = CopyCounter(request.prediction) if request.prediction else None
        self._texts: list[str] = []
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
        spans: list[tuple[str, Origin]] = []
        calls: list[ToolCall] = []
        for token, origin in outcome:
            if not self._finish_reason:
                text, parts = self._append(token)
                spans.append((text, origin))
                calls += parts
        kept = len(spans)
        self._texts.append("".join(text for text, _ in spans))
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
            text=self._texts[-1],
            token_ids=self.tokens[before:],
            logprobs=None if self._request.logprobs is None else logprobs[:kept],
            spans=spans,
            tool_calls=calls,
            prompt_logprobs=None if before else self._wanted_prompt_logprobs,
            completion=self._completion(),
        )

    @property
    def _wanted_prompt_logprobs(self) -> list[TokenLogprob | None] | None:
        return None if self._request.prompt_logprobs is None else self.prompt_logprobs

    def _append(self, token: int) -> tuple[str, list[ToolCall]]:
        """Returns the text and tool call parts that the token completes. Stops apply to text."""
        self.tokens.append(token)
        may_stop = len(self.tokens) > self._request.min_tokens
        is_stop = token in self._request.stop_tokens
        is_last = is_stop or len(self.tokens) == self._request.max_tokens
        text = "" if is_stop else self._detokenizer.push(token)
        if is_last:
            text += self._detokenizer.flush()
        text, parts = self._calls.push(text, is_last=is_last) if self._calls else (text, [])
        text = self._stops.push(text, may_stop=may_stop)
        if is_stop or self._stops.matched:
            has_called = self._calls and self._calls.has_whole_calls
            self._finish_reason = "tool_calls" if has_called else "stop"
        elif is_last:
            self._finish_reason = "length"
        return (text + self._stops.flush() if is_last else text), parts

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
            tool_calls=self._calls.calls if self._calls else [],
            logprobs=None if request.logprobs is None else self._logprobs,
            prompt_logprobs=self._wanted_prompt_logprobs,
            stats=self.stats,
        )
