"""Keeps the memory that requests hold within the server's budget for them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from foredraft._server.errors import ApiError, overloaded

Stage = Literal["upload", "preparation", "answer"]

_SMALL_BYTES = 256 << 10
_SMALL_UPLOAD_BYTES = 16 << 10


class RequestMemory:
    """The more that a request holds, the sooner it is refused as the budget fills.

    So a few large requests, or slow uploads, can neither keep out smaller ones nor end their
    answers. An answer that has begun may grow where a new request of its size is refused.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.large_budget = budget * 3 // 4
        self.used = 0
        self.lock = threading.Lock()

    def ceiling(self, size: int, stage: Stage) -> int:
        """How full the budget may become for a request that would hold `size` bytes."""
        if stage == "upload" and size > _SMALL_UPLOAD_BYTES:
            return self.budget // 2
        if size <= _SMALL_BYTES:
            return self.budget
        if size > self.budget // 16:
            return self.large_budget
        return self.budget * (15 if stage == "answer" else 13) // 16

    @contextmanager
    def claim(self) -> Iterator["MemoryClaim"]:
        claim = MemoryClaim(self)
        try:
            yield claim
        finally:
            claim.close()


class MemoryClaim:
    """The bytes that one request holds, from its first byte to its last. Any thread may use it."""

    def __init__(self, memory: RequestMemory) -> None:
        self._memory = memory
        self._size = 0
        self._is_open = True

    @property
    def is_large(self) -> bool:
        return self._size > _SMALL_BYTES

    def grow(self, count: int, stage: Stage = "preparation") -> None:
        """Takes `count` more bytes, or raises an error for the client."""
        memory = self._memory
        with memory.lock:
            if not self._is_open:  # A thread can outlast the request that it works for.
                return
            size = self._size + count
            if size > memory.large_budget:
                raise ApiError(
                    400,
                    f"the request needs more than the {memory.large_budget / 1e6:.0f} MB of memory "
                    "that one may take; ask for fewer prompts, choices, tokens or logprobs",
                    code="request_too_large",
                )
            if memory.used + count > memory.ceiling(size, stage):
                raise overloaded("the memory for requests is full")
            self._size = size
            memory.used += count

    def shrink(self, count: int) -> None:
        with self._memory.lock:
            self._size -= count
            self._memory.used -= count

    def close(self) -> None:
        self._is_open = False
        with self._memory.lock:
            self._memory.used -= self._size
            self._size = 0
