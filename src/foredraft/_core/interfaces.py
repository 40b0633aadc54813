"""What the engine needs from a model and from a drafter."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from foredraft._core.cache_groups import CacheGroups
from foredraft._core.records import (
    Batch,
    Draft,
    DrafterStatus,
    DraftRequest,
    Prices,
    SampleRequest,
    TopK,
)
from foredraft._types.results import TokenLogprob


class Logits(Protocol):
    """The logit rows of one pass, in order. They stay on the device, until the next pass."""

    def top_k(
        self, requests: Sequence[SampleRequest], count: int, *, noisy: bool = True
    ) -> list[TopK]:
        """The best `count` tokens for each request. With noise, the first is an exact sample."""

    def probabilities(self, requests: Sequence[SampleRequest]) -> list[NDArray[np.float32]]:
        """The distribution that each request samples from. Its temperature must be positive."""

    def logprobs(self, picks: Sequence[tuple[int, int]], count: int) -> list[TokenLogprob]:
        """The logprob of each (row, token), with that row's `count` likeliest tokens."""


class Model(Protocol):
    """A loaded model and the memory of its KV cache. The caller decides who holds which page."""

    vocabulary: int
    max_context: int
    page_size: int
    page_count: int
    cache_groups: CacheGroups

    @property
    def fault(self) -> str | None:
        """Why the model can never run again, as when a rank has died; None while it can."""

    def run(self, batch: Batch) -> Logits: ...

    def move(
        self,
        pages: Sequence[int],
        moves: Sequence[tuple[int, int]],
        window_pages: Sequence[int] = (),
    ) -> None:
        """Copies KV cache entries, each (from, to) in turn, to keep one branch of a tree."""

    def halt(self) -> None:
        """Makes the current pass, and every later one, raise. Any thread may call it."""


class Drafter(Protocol):
    """Proposes tokens. It finds out which were accepted from the sequence's next request."""

    def propose(self, requests: Sequence[DraftRequest], prices: Prices) -> list[Draft]:
        """One draft for each request, within its budget, and as large as the prices justify."""

    def release(self, sequence_id: int) -> None:
        """Frees what the drafter holds for a sequence. An unknown id is ignored."""

    def status(self) -> DrafterStatus:
        """Whether it works, as of its latest round. Any thread may call it."""
        return DrafterStatus()

    def halt(self) -> None:
        """Says that the engine is closing, so failures are expected. Any thread may call it."""
        return

    def close(self) -> None: ...
