"""Keeps the memory that requests hold within the server's budget for them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from foredraft._server.errors import ApiError, overloaded

_SMALL_BYTES = 256 << 10
_SMALL_UPLOAD_BYTES = 16 << 10


class RequestMemory:
    """Uploads may fill half of the budget, large requests three quarters, and small ones all.

    So slow uploads cannot end an answer that is growing, and small requests flow among large ones.
    """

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
            ceiling = memory.large_budget if size > _SMALL_BYTES else memory.budget
            if is_uploading and size > _SMALL_UPLOAD_BYTES:
                ceiling = memory.budget // 2
            if memory.used + count > ceiling:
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
