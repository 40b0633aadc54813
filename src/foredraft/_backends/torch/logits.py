"""The logits of one pass, kept on the device. Only reading a result waits for it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from foredraft._backends.torch.sampler import Sampler
from foredraft._backends.torch.transfers import Download, upload
from foredraft._core.interfaces import PendingToken, Queued
from foredraft._core.records import SampleRequest, TopK
from foredraft._types.results import TokenLogprob

# Sampling a row takes up to 50 bytes for each token of the vocabulary, so rows go in chunks.
_CHUNK_ROWS = 64

_Result = TypeVar("_Result")
_DeviceContext = Callable[[], AbstractContextManager[None]]


class _QueuedRows(Generic[_Result]):
    """Implements Queued. It does not refer to the logits, so it can outlive them."""

    def __init__(
        self,
        count: int,
        compute: Callable[[slice], tuple[Tensor, ...]],
        read: Callable[..., _Result],
        device_context: _DeviceContext,
    ) -> None:
        """`compute` takes a chunk of the `count` items, and gives tensors with a row for each.

        `read` takes an item's row of each tensor, on the host, and gives its result.
        """
        self._read, self._device_context = read, device_context
        with device_context():
            starts = range(0, count, _CHUNK_ROWS)
            self.chunks = [compute(slice(start, start + _CHUNK_ROWS)) for start in starts]
            tensors = [tensor for chunk in self.chunks for tensor in chunk]
            self._download = Download(tensors) if tensors else None

    def __call__(self) -> list[_Result]:
        if not self._download:
            return []
        with self._device_context():
            arrays = iter(self._download.wait())
        chunks = [[next(arrays) for _ in chunk] for chunk in self.chunks]
        return [self._read(*rows) for chunk in chunks for rows in zip(*chunk, strict=True)]


class TorchLogits:
    """Implements DeviceLogits."""

    def __init__(
        self, rows: Tensor, device_context: _DeviceContext, sampler: type[Sampler] = Sampler
    ) -> None:
        """`device_context` is the model's: CUDA reports a failed pass only when it is awaited."""
        self.rows = rows  # [num_logits, vocabulary]
        self._device_context = device_context
        self._sampler = sampler

    def top_k(
        self, requests: Sequence[SampleRequest], count: int, *, noisy: bool = True
    ) -> list[TopK]:
        return self.queue_top_k(requests, count, noisy=noisy)()

    def queue_top_k(
        self,
        requests: Sequence[SampleRequest],
        count: int,
        *,
        noisy: bool = True,
        drafted: Sequence[Sequence[PendingToken]] = (),
    ) -> Queued[TopK]:
        def top_k_of(chunk: slice) -> tuple[Tensor, ...]:
            some, paths = requests[chunk], drafted[chunk]
            is_needed = any(paths) and any(request.history for request in some)
            sampler = self._sampler(self.rows, some, self._gather(paths) if is_needed else None)
            return *sampler.top_k(count, noisy=noisy), sampler.max_logits

        return _QueuedRows(len(requests), top_k_of, _read_top_k, self._device_context)

    def gather(self, tokens: Sequence[PendingToken]) -> Tensor:
        with self._device_context():
            return self._gather([tokens])[0]

    def probabilities(self, requests: Sequence[SampleRequest]) -> list[NDArray[np.float32]]:
        def probabilities_of(chunk: slice) -> tuple[Tensor, ...]:
            return (self._sampler(self.rows, requests[chunk]).probabilities(),)

        return _QueuedRows(len(requests), probabilities_of, np.asarray, self._device_context)()

    def logprobs(self, picks: Sequence[tuple[int, int]], count: int) -> list[TokenLogprob]:
        return self.queue_logprobs(picks, count)()

    def queue_logprobs(self, picks: Sequence[tuple[int, int]], count: int) -> Queued[TokenLogprob]:
        def logprobs_of(chunk: slice) -> tuple[Tensor, ...]:
            rows, tokens = upload(np.array(picks[chunk], np.int64).T.copy(), self.rows.device)
            # On CUDA the order of a row's sum depends on its address, so rows are aligned alike.
            logits, size = self.rows.index_select(0, rows).float(), self.rows.shape[1]
            aligned = functional.pad(logits, (0, -size % 8), value=-torch.inf)
            logprobs = aligned.log_softmax(1)[:, :size]
            top_logprobs, top_tokens = logprobs.topk(min(count, size))
            return tokens, logprobs.gather(1, tokens[:, None]), top_tokens, top_logprobs

        return _QueuedRows(len(picks), logprobs_of, _read_logprob, self._device_context)

    def _gather(self, paths: Sequence[Sequence[PendingToken]]) -> Tensor:
        """The tokens of each path, as [path, longest path], padded with -1."""
        tables: list[Tensor] = []  # The chunks of every top-k that the paths refer to.
        first_rows: dict[Queued[TopK], int] = {}
        for queued in dict.fromkeys(token.top_k for path in paths for token in path):
            assert isinstance(queued, _QueuedRows)
            first_rows[queued] = sum(map(len, tables))
            tables += [chunk[0] for chunk in queued.chunks]
        width, depth = tables[0].shape[1], max(map(len, paths))
        indices = np.zeros((len(paths), depth), np.int64)  # Index 0 is the padding.
        for row, path in zip(indices, paths, strict=True):
            row[: len(path)] = [
                1 + (first_rows[queued] + request) * width + min(rank, width - 1)
                for queued, request, rank in path
            ]
        # A row with no usable logits may list any ids, and a bad one would break the device.
        tokens = torch.cat(tables).long().clamp_(0, self.rows.shape[1] - 1)
        tokens = functional.pad(tokens.view(-1), (1, 0), value=-1)
        return tokens.index_select(0, upload(indices.ravel(), tokens.device)).view(-1, depth)


def _read_top_k(
    tokens: NDArray[Any], scores: NDArray[Any], eligible: NDArray[Any], max_logit: NDArray[Any]
) -> TopK:
    """Masked tokens are dropped. A row with a NaN or +inf logit gives no tokens at all."""
    kept = int((scores > -np.inf).sum()) if np.isfinite(max_logit[0]) else 0
    return TopK(tokens[:kept].tolist(), scores[:kept].tolist(), min(kept, int(eligible[0])))


def _read_logprob(
    token: np.int64, logprob: NDArray[Any], top_tokens: NDArray[Any], top_logprobs: NDArray[Any]
) -> TokenLogprob:
    top = dict(zip(top_tokens.tolist(), top_logprobs.tolist(), strict=True))
    return TokenLogprob(int(token), float(logprob[0]), top)
