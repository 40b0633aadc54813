"""Keeps the memory that requests hold within the server's budget for them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from foredraft._server.errors import ApiError, overloaded

_SMALL_BYTES = 256 << 10
_SMALL_UPLOAD_BYTES = 16 << 10


class RequestMemory:
    """The last quarter of the budget is kept for small requests, so they flow among large ones."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.large_budget = budget * 3 // 4
        self.used = 0
        self.lock = threading.Lock()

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

    def grow(self, count: int, *, is_uploading: bool = False) -> None:
        """Takes `count` more bytes, or raises.

        A client can draw an upload out at no cost, so only a very small one counts as small.
        """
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
            is_small = size <= (_SMALL_UPLOAD_BYTES if is_uploading else _SMALL_BYTES)
            if memory.used + count > (memory.budget if is_small else memory.large_budget):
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
