"""Samples from the logits of a native pass, without copying them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from foredraft import _native
from foredraft._core.interfaces import Logits
from foredraft._core.records import MAX_BATCH, Mask, SampleRequest, Sampling, TopK
from foredraft._types.results import TokenLogprob


class NativeLogits(Logits):
    """Its sampler is in C++. The host does the work itself, so nothing is ever left queued."""

    def __init__(self, device: _native.Device, rows: NDArray[np.float32]) -> None:
        self._device = device
        self.rows = rows

    def top_k(
        self, requests: Sequence[SampleRequest], count: int, *, noisy: bool = True
    ) -> list[TopK]:
        results = self._device.top_k(
            self.rows, [_to_native(request) for request in requests], count, noisy
        )
        return [TopK(*fields) for fields in results]

    def probabilities(self, requests: Sequence[SampleRequest]) -> list[NDArray[np.float32]]:
        return [self._device.probabilities(self.rows, _to_native(request)) for request in requests]

    def logprobs(self, picks: Sequence[tuple[int, int]], count: int) -> list[TokenLogprob]:
        scored = self._device.logprobs(self.rows, picks, count)
        return [
            TokenLogprob(token, logprob, dict(zip(top_tokens, top_logprobs, strict=True)))
            for (_, token), (logprob, top_tokens, top_logprobs) in zip(picks, scored, strict=True)
        ]


def _to_native(
    request: SampleRequest,
) -> tuple[int, _native.Sampling, int, Any, Mask | None]:
    """The history is `Any` because the stub asks for NumPy arrays, though any buffer will do."""
    return (
        request.row,
        _native_sampling(request.sampling),
        request.position,
        request.history,
        request.allowed,
    )


@lru_cache(maxsize=2 * MAX_BATCH)
def _native_sampling(sampling: Sampling) -> _native.Sampling:
    fields = asdict(sampling)
    # Each request brings what the sampler needs of these: its mask and its history.
    del fields["grammar"], fields["prompt_length"]
    return _native.Sampling(**fields)
