"""Keeps the grammar processes within one memory budget.

Nearly every grammar fits in a small process. There are also a few large ones, with higher limits.
Each size has its own share of the budget and its own queue, so a grammar that needs a large process
never keeps another from a small one.
"""

import os
import threading
from collections import deque
from dataclasses import dataclass

from foredraft._core.records import Grammar
from foredraft._text.grammar import messages
from foredraft._text.grammar.connection import ForkServer, GrammarConnection
from foredraft._text.tokenizer import Tokenizer
from foredraft._types.errors import ClosedError, ForedraftError, ForkedError

SMALL_CPU_SECONDS = 0.5
LARGE_CPU_SECONDS = 2.0

_SMALL_BYTES = 8 << 20
_BYTES_PER_CHARACTER = 400  # What a small process gets on top, for the size of its grammar.
_LARGE_BYTES = 256 << 20
_MOST_LARGE = 2
_COPIED_BYTES = 6 << 20  # The fork server's pages that a process writes to. No limit counts them.
_MOST_IDLE = 8
_MOST_FORK_SERVERS = 2  # A worker's engines may differ in their end tokens, and so in their tables.


@dataclass(eq=False)
class GrammarProcess:
    """A reservation of memory. Once it is admitted, its owner starts the process itself."""

    grammar: Grammar
    is_large: bool
    size: int  # In bytes.
    is_admitted: bool = False
    connection: GrammarConnection | None = None
    num_answers: int = 0


class _MemoryShare:
    """Admits processes in order, as its bytes become free."""

    def __init__(self, size: int) -> None:
        self.size = self._free = size
        self.queue: deque[GrammarProcess] = deque()
        self.idle: list[GrammarProcess] = []  # The least recently used is first.

    def admit(self) -> None:
        while self.queue and (self.idle or self._free >= self.queue[0].size):
            if self._free < self.queue[0].size:
                self.remove(self.idle.pop(0))
            else:
                self._free -= self.queue[0].size
                self.queue.popleft().is_admitted = True
        while len(self.idle) > _MOST_IDLE:
            self.remove(self.idle.pop(0))

    def remove(self, process: GrammarProcess) -> None:
        if process.connection:
            process.connection.close()
        if process.is_admitted:
            self._free += process.size
        else:
            self.queue.remove(process)


class GrammarPool:
    """Any thread may call it. A process belongs to one caller, from `acquire` until `release`."""

    def __init__(self, tokenizer: Tokenizer, memory_bytes: int) -> None:
        self._tokenizer = tokenizer
        large = min(memory_bytes // 2, _MOST_LARGE * _LARGE_BYTES)
        self._shares = {False: _MemoryShare(memory_bytes - large), True: _MemoryShare(large)}
        self._lock = threading.Lock()
        self._fork_servers: dict[tuple[int, ...], ForkServer] = {}
        self._fork_lock = threading.Lock()
        self._is_closed = False
        self._owner = os.getpid()

    def acquire(self, grammar: Grammar) -> GrammarProcess:
        """Returns an idle process that has compiled the grammar, or else queues a small one."""
        if os.getpid() != self._owner:
            raise ForkedError
        with self._lock:
            for share in self._shares.values():
                for process in share.idle:
                    if process.grammar == grammar:
                        share.idle.remove(process)
                        return process
            process = self._new_process(grammar, is_large=False)
            self._shares[False].queue.append(process)
            self._shares[False].admit()
        return process

    def replace(self, failed: GrammarProcess, *, is_large: bool) -> GrammarProcess:
        """Queues a new process. One of the same size takes over the memory of the old one."""
        process, share = self._new_process(failed.grammar, is_large), self._shares[is_large]
        with self._lock:
            share.queue.insert(0 if is_large == failed.is_large else len(share.queue), process)
            self._shares[failed.is_large].remove(failed)
            for each in self._shares.values():
                each.admit()
        return process

    def release(self, process: GrammarProcess, *, is_reusable: bool) -> None:
        share = self._shares[process.is_large]
        with self._lock:
            if is_reusable and not self._is_closed:
                share.idle.append(process)
            else:
                share.remove(process)
            share.admit()

    def start(self, process: GrammarProcess) -> GrammarConnection:
        process.connection = self.fork(process.grammar.end_tokens)
        seconds = LARGE_CPU_SECONDS if process.is_large else SMALL_CPU_SECONDS
        settings = messages.Compile(process.grammar.lark, seconds, process.size - _COPIED_BYTES)
        process.connection.send(settings)
        return process.connection

    def fork(self, end_tokens: tuple[int, ...]) -> GrammarConnection:
        """Forks a process, after starting a fork server if these end tokens have none."""
        with self._fork_lock:
            if self._is_closed:
                raise ClosedError
            servers = self._fork_servers
            try:
                if not (end_tokens in servers and servers[end_tokens].is_alive):
                    servers[end_tokens] = ForkServer(self._tokenizer.serialized(), end_tokens)
                    if len(servers) > _MOST_FORK_SERVERS:
                        servers.pop(next(iter(servers))).close()
                return servers[end_tokens].fork()
            except OSError as error:
                raise ForedraftError(f"cannot start a process for a grammar: {error}") from None

    def close(self) -> None:
        with self._fork_lock:
            self._is_closed = True
            while self._fork_servers:
                self._fork_servers.popitem()[1].close()
        with self._lock:
            for share in self._shares.values():
                while share.idle:
                    share.remove(share.idle.pop())
                while share.queue:  # Their owners then try to start them, and get an error.
                    share.queue.pop().is_admitted = True

    def _new_process(self, grammar: Grammar, is_large: bool) -> GrammarProcess:
        small = _COPIED_BYTES + _SMALL_BYTES + _BYTES_PER_CHARACTER * len(grammar.lark)
        size = min(_LARGE_BYTES if is_large else small, _LARGE_BYTES, self._shares[is_large].size)
        return GrammarProcess(grammar, is_large, size)
