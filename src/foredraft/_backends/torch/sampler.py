"""Sampling on the device, for many rows at once. It follows the steps of csrc/sampler.cpp.

A sample is the argmax of logit + temperature * Gumbel noise, over the tokens that truncation keeps
(top-k, top-p and min-p). Nothing here reads a tensor's value on the host, so nothing synchronizes.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from foredraft._backends.torch.noise import gumbel, noise_key
from foredraft._backends.torch.transfers import upload
from foredraft._core.history import History
from foredraft._core.records import SampleRequest, Sampling

# Penalties and biases are clamped to this, so that they cannot overflow. They skip a logit that is
# not finite, because clamping it would hide the model's own overflow.
MAX_LOGIT = 1e30
MIN_TEMPERATURE = 1e-30  # Avoids 0 / 0 where a temperature rounds to zero in float32.
_MIN_BIAS = -3.4e38  # A lower bias does not fit in float32, and bans its token.


class Sampler:
    """Holds each request's logits after penalties, bias and masks, as [request, vocabulary].

    A step that none of the requests uses is skipped.
    """

    def __init__(
        self, logits: Tensor, requests: Sequence[SampleRequest], drafted: Tensor | None = None
    ) -> None:
        """`drafted` is [request, depth], on the device. It holds tokens that follow each history's
        path and that the host does not know yet. Its negative entries are padding.
        """
        self._requests = requests
        self._drafted = drafted
        self._samplings = [request.sampling for request in requests]
        self._device = logits.device
        self._vocab_size = min(logits.shape[1], max(each.vocabulary for each in self._samplings))
        # [request, 1]. A row is usable exactly if this is finite.
        self.max_logits = self._process(logits)

    def top_k(self, count: int, *, noisy: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's best tokens and their scores, both [request, count], best first.

        The third tensor, [request, 1], says how many of those tokens truncation keeps.
        """
        count = min(count, self._vocab_size)
        noisy = noisy and any(each.temperature for each in self._samplings)
        if any(map(self._truncates, self._samplings)):
            return self._truncated_top_k(count, noisy=noisy)
        scores = self._with_noise(self._logits, self._token_ids()) if noisy else self._logits
        best, tokens = _top_k(scores, count)
        return tokens, best, torch.full_like(tokens[:, :1], count)

    def probabilities(self) -> Tensor:
        """The distribution of each request's sample. An unusable row is all zeros."""
        weights = self._unnormalised_probabilities(self._logits)
        if any(map(self._truncates, self._samplings)):
            _, sorted_tokens, kept = self._truncate()
            weights *= torch.zeros_like(kept).scatter_(1, sorted_tokens, kept)
        return torch.where(self.max_logits.isfinite(), weights / weights.sum(1, keepdim=True), 0)

    def _process(self, logits: Tensor) -> Tensor:
        """Applies penalties, bias and masks. Returns each row's maximum, which keeps a NaN."""
        rows = self._upload([request.row for request in self._requests], np.int64)
        self._logits = logits.index_select(0, rows)[:, : self._vocab_size].float().contiguous()
        for step in (self._apply_penalties, self._add_bias, self._apply_masks, self._mask_withheld):
            step()
        return self._logits.amax(1, keepdim=True)

    def _truncated_top_k(self, count: int, *, noisy: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Lists the kept tokens by score, and then the truncated tokens by logit.

        A drafter can use the truncated tokens, because the target's truncation may keep them.
        """
        sorted_logits, sorted_tokens, kept = self._truncate()
        eligible = kept.sum(1, keepdim=True).clamp_(max=count)
        columns = self._token_ids()[:count].expand(len(sorted_tokens), -1)  # Of the sorted rows.
        scores = sorted_logits[:, :count] - self.max_logits
        if noisy:
            noisy_scores = self._with_noise(sorted_logits, sorted_tokens)
            best, best_columns = _top_k(noisy_scores.masked_fill_(~kept, -torch.inf), count)
            is_eligible = columns < eligible
            # Scores must not rise along a row, so a truncated token's is capped at the lowest kept.
            lowest_kept = best.gather(1, eligible - 1)
            scores = torch.where(is_eligible, best, torch.minimum(scores, lowest_kept))
            columns = torch.where(is_eligible, best_columns, columns)
        return sorted_tokens.gather(1, columns), scores, eligible

    def _truncate(self) -> tuple[Tensor, Tensor, Tensor]:
        """Sorts each row, largest first. Returns the logits, their tokens, and which are kept."""
        sorted_logits, sorted_tokens = self._logits.sort(dim=1, descending=True, stable=True)
        settings = [
            (each.top_k or self._vocab_size, each.top_p if each.top_p < 1 else np.inf, each.min_p)
            if each.temperature
            else (self._vocab_size, np.inf, 0)
            for each in self._samplings
        ]
        top_k, top_p, min_p = self._upload(settings, np.float32).split(1, 1)
        in_top_k = self._token_ids() < top_k
        weights = self._unnormalised_probabilities(sorted_logits) * in_top_k
        mass = weights.cumsum(1)
        kept = in_top_k & (mass - weights < top_p * mass[:, -1:]) & (weights >= min_p)
        kept[:, 0].fill_(True)  # The best token is always kept.
        return sorted_logits, sorted_tokens, kept

    def _truncates(self, sampling: Sampling) -> bool:
        limits = 0 < sampling.top_k < self._vocab_size or sampling.top_p < 1 or sampling.min_p > 0
        return sampling.temperature > 0 and limits

    def _unnormalised_probabilities(self, logits: Tensor) -> Tensor:
        """Scaled so that the best token has 1. min_p can then be compared with them directly."""
        return ((logits - self.max_logits) / self._temperatures().clamp(min=MIN_TEMPERATURE)).exp_()

    def _with_noise(self, logits: Tensor, tokens: Tensor) -> Tensor:
        keys = [[noise_key(request.sampling.seed, request.position)] for request in self._requests]
        noise = gumbel(self._upload(keys, np.int64), tokens)
        return torch.addcmul(logits - self.max_logits, self._temperatures(), noise)

    def _temperatures(self) -> Tensor:
        return self._upload([[each.temperature] for each in self._samplings], np.float32)

    def _apply_penalties(self) -> None:
        """The repetition penalty counts the prompt too. Presence and frequency count the output."""
        if all(request.history is None for request in self._requests):
            return
        settings = [
            (each.repetition_penalty, each.presence_penalty, each.frequency_penalty, bool(history))
            for _, each, _, history, _ in self._requests
        ]
        columns = self._upload(settings, np.float32).split(1, 1)
        repetition, presence, frequency, has_history = columns
        tokens, occurrences = self._earlier_tokens()
        occurrences *= has_history
        logits, counts = self._logits.gather(1, tokens), occurrences.floor()
        scaled = torch.where(logits > 0, logits / repetition, logits * repetition)
        penalties = presence * (counts > 0) + frequency * counts
        penalised = scaled.clamp_(-MAX_LOGIT, MAX_LOGIT) - penalties
        is_penalised = (occurrences > 0) & logits.isfinite()
        # A token that is listed twice gets the same value twice.
        self._logits.scatter_(1, tokens, torch.where(is_penalised, penalised, logits))

    def _earlier_tokens(self) -> tuple[Tensor, Tensor]:
        """Lists each request's earlier tokens, with repeats and with other tokens as padding.

        The second tensor is how often each is in the output, plus a half if it is committed.
        """
        histories, indices = _distinct_histories(self._requests)
        rows = self._upload(indices, np.int64)
        committed = self._upload_lists([each.tokens for each in histories]).index_select(0, rows)
        counts = self._upload_lists([each.counts for each in histories]).index_select(0, rows)
        later = self._upload_lists([r.history.path if r.history else () for r in self._requests])
        if self._drafted is not None:
            later = torch.cat((later, self._drafted.long()), 1)
        listed = torch.cat((committed, later), 1)
        tokens = listed.clamp(0, self._vocab_size - 1)
        amounts = torch.cat((counts + 0.5, torch.ones_like(later).float()), 1) * (tokens == listed)
        occurrences = torch.zeros_like(self._logits).scatter_add_(1, tokens, amounts)
        return tokens, occurrences.gather(1, tokens)

    def _add_bias(self) -> None:
        biases = {
            row * self._vocab_size + token: bias if bias > _MIN_BIAS else -np.inf
            for row, sampling in enumerate(self._samplings)
            for token, bias in sampling.bias
            if token < self._vocab_size
        }
        if biases:
            index = self._upload(list(biases), np.int64)
            amounts = self._upload(list(biases.values()), np.float32)
            logits = self._flat_logits.index_select(0, index)
            biased = (logits + amounts).clamp_(max=MAX_LOGIT)
            self._flat_logits.index_copy_(0, index, torch.where(logits.isfinite(), biased, logits))

    def _apply_masks(self) -> None:
        """Masks the ids that a request's target lacks, and the tokens that its grammar forbids."""
        if any(each.vocabulary < self._vocab_size for each in self._samplings):
            vocab_sizes = self._upload([[each.vocabulary] for each in self._samplings], np.int64)
            self._logits.masked_fill_(self._token_ids() >= vocab_sizes, -torch.inf)
        if any(request.allowed is not None for request in self._requests):
            banned = np.zeros(self._logits.shape, bool)
            for row, request in zip(banned, self._requests, strict=True):
                if request.allowed is not None:
                    bits = np.unpackbits(request.allowed, count=self._vocab_size, bitorder="little")
                    row[:] = bits == 0
            self._logits.masked_fill_(upload(banned, self._device), -torch.inf)

    def _mask_withheld(self) -> None:
        """Masks the stop tokens before min_tokens, unless a grammar allows no other token."""
        indices = [
            row * self._vocab_size + token
            for row, request in enumerate(self._requests)
            if request.position < request.sampling.withheld_until
            for token in request.sampling.withheld
            if token < self._vocab_size
        ]
        if indices:
            rest = self._flat_logits.index_fill(0, self._upload(indices, np.int64), -torch.inf)
            rest = rest.view_as(self._logits)
            self._logits = torch.where(rest.amax(1, keepdim=True) == -torch.inf, self._logits, rest)

    @property
    def _flat_logits(self) -> Tensor:
        """A flat view for index_select and index_copy_, because MPS lacks take and put_."""
        return self._logits.view(-1)

    def _token_ids(self) -> Tensor:
        return torch.arange(self._vocab_size, device=self._device)

    def _upload_lists(self, lists: Sequence[Sequence[int]]) -> Tensor:
        """Pads them with -1 to one length, which is at least 1."""
        table = np.full((len(lists), max(1, *map(len, lists))), -1, np.int64)
        for row, values in zip(table, lists, strict=True):
            row[: len(values)] = values
        return upload(table, self._device)

    def _upload(self, values: Any, dtype: DTypeLike) -> Tensor:
        return upload(np.ascontiguousarray(values, dtype), self._device)


def _distinct_histories(requests: Sequence[SampleRequest]) -> tuple[list[History], list[int]]:
    """One history for each sequence, and each request's index among them (0 if it has none).

    A sequence's rows share their arrays, so the arrays' identity tells the sequences apart.
    """
    histories = {id(each.history.counts): each.history for each in requests if each.history}
    indices = {key: index for index, key in enumerate(histories)}
    return list(histories.values()), [
        indices[id(each.history.counts)] if each.history else 0 for each in requests
    ]


def _top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Uses max for a single token, because max breaks a tie by the lowest id and topk may not."""
    best, columns = scores.max(1, keepdim=True) if count == 1 else scores.topk(count)
    return best, columns
