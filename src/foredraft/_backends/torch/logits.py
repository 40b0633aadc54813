"""The logits of one pass, kept on the device. Each method call synchronizes with it once."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from foredraft._backends.torch.devices import fetch, upload
from foredraft._backends.torch.sampler import Sampler
from foredraft._core.records import SampleRequest, TopK
from foredraft._types.results import TokenLogprob

# Sampling a row takes about 50 bytes for each token of the vocabulary, so rows go in chunks.
_CHUNK_ROWS = 64

_Item = TypeVar("_Item")


class TorchLogits:
    """Implements Logits."""

    def __init__(
        self,
        rows: Tensor,
        device_context: Callable[[], AbstractContextManager[None]],
        sampler: type[Sampler] = Sampler,
    ) -> None:
        """`device_context` is the model's: CUDA reports a failed pass only when it is awaited."""
        self.rows = rows  # [num_logits, vocabulary]
        self._device_context = device_context
        self._sampler = sampler

    def top_k(
        self, requests: Sequence[SampleRequest], count: int, *, noisy: bool = True
    ) -> list[TopK]:
        def top_k_of(chunk: Sequence[SampleRequest]) -> tuple[Tensor, ...]:
            sampler = self._sampler(self.rows, chunk)
            return *sampler.top_k(count, noisy=noisy), sampler.max_logits

        results = []
        for tokens, scores, eligible, max_logit in self._map_chunks(top_k_of, requests):
            # Masked tokens are dropped. A row with a NaN or +inf logit gives no tokens at all.
            kept = int((scores > -np.inf).sum()) if np.isfinite(max_logit[0]) else 0
            results.append(
                TopK(tokens[:kept].tolist(), scores[:kept].tolist(), min(kept, int(eligible[0])))
            )
        return results

    def probabilities(self, requests: Sequence[SampleRequest]) -> list[NDArray[np.float32]]:
        def probabilities_of(chunk: Sequence[SampleRequest]) -> tuple[Tensor, ...]:
            return (self._sampler(self.rows, chunk).probabilities(),)

        return [row for (row,) in self._map_chunks(probabilities_of, requests)]

    def logprobs(self, picks: Sequence[tuple[int, int]], count: int) -> list[TokenLogprob]:
        def logprobs_of(chunk: Sequence[tuple[int, int]]) -> tuple[Tensor, ...]:
            rows, tokens = upload(np.array(chunk, np.int64), self.rows.device).unbind(1)
            logprobs = self.rows.index_select(0, rows).float().log_softmax(1)
            top_logprobs, top_tokens = logprobs.topk(min(count, logprobs.shape[1]))
            return logprobs.gather(1, tokens[:, None]), top_tokens, top_logprobs

        results = []
        outputs = self._map_chunks(logprobs_of, picks)
        for (_, token), (logprob, top_tokens, top_logprobs) in zip(picks, outputs, strict=True):
            top = dict(zip(top_tokens.tolist(), top_logprobs.tolist(), strict=True))
            results.append(TokenLogprob(token, float(logprob[0]), top))
        return results

    def _map_chunks(
        self, compute: Callable[[Sequence[_Item]], tuple[Tensor, ...]], items: Sequence[_Item]
    ) -> list[tuple[NDArray[Any], ...]]:
        """Runs `compute` on each chunk of items, then copies all its outputs to the host at once.

        `compute` returns tensors with one row for each item. The result has one tuple for each
        item, which holds that item's row of each tensor.
        """
        if not items:
            return []
        with self._device_context():
            starts = range(0, len(items), _CHUNK_ROWS)
            outputs = [compute(items[start : start + _CHUNK_ROWS]) for start in starts]
            arrays = iter(fetch(*(tensor for output in outputs for tensor in output)))
        groups = [[next(arrays) for _ in output] for output in outputs]
        return [row for group in groups for row in zip(*group, strict=True)]
