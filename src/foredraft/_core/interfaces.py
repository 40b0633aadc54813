"""What the engine needs from a model and from a drafter."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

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
    Verification,
)
from foredraft._types.results import TokenLogprob

_Result = TypeVar("_Result")

# Work that a device has been given. Calling it waits until the work is done, and gives the results.
# A device works in order, so that costs no wait once the results of any later work have been read.
Queued = Callable[[], list[_Result]]


def collect(queued: Sequence[Queued[_Result]]) -> list[list[_Result]]:
    """The results of work that was queued in this order. Reading the last first makes one wait."""
    return [each() for each in reversed(queued)][::-1]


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

    def queue_top_k(
        self, requests: Sequence[SampleRequest], count: int, *, noisy: bool = True
    ) -> Queued[TopK]:
        """Like `top_k`, but need not wait. Its results can be read even after later passes."""
        results = self.top_k(requests, count, noisy=noisy)
        return lambda: results

    def queue_logprobs(self, picks: Sequence[tuple[int, int]], count: int) -> Queued[TokenLogprob]:
        """Like `logprobs`, but need not wait."""
        results = self.logprobs(picks, count)
        return lambda: results


class Network(Protocol):
    """A model or a head, and its KV cache's memory. The caller decides who holds which page."""

    vocabulary: int
    max_context: int
    page_size: int
    page_count: int
    cache_groups: CacheGroups

    def move(
        self,
        pages: Sequence[int],
        moves: Sequence[tuple[int, int]],
        window_pages: Sequence[int] = (),
    ) -> None:
        """Copies KV cache entries, each (from, to) in turn, to keep one branch of a tree."""

    def swap_tokens(self, places: Sequence[int], tokens: Sequence[int]) -> None:
        """Puts these tokens in these places of a trimmed vocabulary."""


# Rows of numbers that stay on a back end's device. The only thing to do with them is to slice them.
DeviceRows = Any


class HeadResult(NamedTuple):
    """The results of a head's pass. `HeadOutput` in _models/heads/base.py describes the fields."""

    logits: Sequence[Logits]
    states: DeviceRows


class Head(Network, Protocol):
    """A draft head. `features` come in pieces, which together have a row for each token."""

    def read_features(self, pages: Sequence[int], entries: range) -> DeviceRows:
        """The features of some entries in the target's pages."""

    def run(self, batch: Batch, features: Sequence[DeviceRows]) -> HeadResult: ...

    def write_context(self, batch: Batch, features: Sequence[DeviceRows]) -> None:
        """Writes the KV cache entries of committed tokens, for a head that drafts in blocks."""

    def to_host(self, rows: DeviceRows) -> NDArray[np.float32]:
        """Copies the rows from the device, which waits for the pass that gives them."""


class Model(Network, Protocol):
    @property
    def fault(self) -> str | None:
        """Why the model can never run again, as when a rank has died; None while it can."""

    @property
    def head(self) -> Head | None:
        """The head that was loaded with it, for which each of its passes stores features."""

    def run(self, batch: Batch) -> Logits: ...

    def halt(self) -> None:
        """Makes the current pass, and every later one, raise. Any thread may call it."""


class PendingToken(NamedTuple):
    """A token that only the device knows so far: the one at `rank` in a request's queued top-k."""

    top_k: Queued[TopK]
    request: int
    rank: int


class DeviceLogits(Logits, Protocol):
    """The logits of a DeviceModel or a DeviceHead, which pass tokens on without the host."""

    def queue_top_k(
        self,
        requests: Sequence[SampleRequest],
        count: int,
        *,
        noisy: bool = True,
        drafted: Sequence[Sequence[PendingToken]] = (),
    ) -> Queued[TopK]:
        """`drafted` has, for each request, the tokens that follow its history's path."""

    def gather(self, tokens: Sequence[PendingToken]) -> DeviceRows:
        """The tokens' ids. Where a top-k turns out to lack the rank, any valid id stands in."""


class DeviceModel(Model, Protocol):
    """What a model must offer where `Limits.draft_waits_once`."""

    def run(self, batch: Batch, tokens: DeviceRows = None) -> DeviceLogits:
        """`tokens` has one id for each row. They take the place of the batch's."""


class DeviceHead(Head, Protocol):
    """What a head must offer where `Limits.draft_waits_once`. `tokens` is as for DeviceModel."""

    def run(
        self, batch: Batch, features: Sequence[DeviceRows], tokens: DeviceRows = None
    ) -> HeadResult: ...


class Drafter(Protocol):
    """Proposes tokens. It finds out which were accepted from the sequence's next request."""

    def propose(self, requests: Sequence[DraftRequest], prices: Prices) -> list[Draft]:
        """One draft for each request, within its budget, and as large as the prices justify."""

    def observe(self, verifications: Sequence[Verification], logits: Logits) -> None:
        """Shows the target's logits for the drafts last proposed, before anything is committed."""
        return

    def release(self, sequence_id: int) -> None:
        """Frees what the drafter holds for a sequence. An unknown id is ignored."""

    def status(self) -> DrafterStatus:
        """Whether it works, as of its latest round. Any thread may call it."""
        return DrafterStatus()

    def halt(self) -> None:
        """Says that the engine is closing, so failures are expected. Any thread may call it."""
        return

    def close(self) -> None: ...
