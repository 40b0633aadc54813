"""One sequence's position in its grammar.

The engine commits accepted tokens. The engine and the drafter both ask for the mask after a path of
drafted tokens. A mask depends on the text alone, so it is the same whichever process computes it.
Whether a process fails does not: its lexer grows with every path that it has seen, drafted or from
an earlier request. So a failure counts only in a new process that was given the accepted tokens and
nothing else. After any other failure the process is replaced:

    a new small process refuses the accepted tokens    the request fails
    a new small process runs into a limit on them      a large process takes over
    a new large process does either                    the request fails
    any other failure                                  a new process, large from the second time on

A large process is never asked about drafts.
"""

import math
import signal
from collections.abc import Iterable, Sequence
from time import perf_counter

import numpy as np

from foredraft._core.records import Grammar, Mask
from foredraft._text.grammar import messages, pool
from foredraft._text.grammar.connection import GrammarConnection
from foredraft._text.grammar.pool import GrammarPool, GrammarProcess
from foredraft._types.errors import ForedraftError, GrammarLimitError, NestingError, OptionError

EMPTY_MASK: Mask = np.zeros(1, np.uint8)
_SMALL_FAILURES = 2

_Path = tuple[int, ...]


class WaitBudget:
    """The time for which a loop that serves many sequences may still wait for masks."""

    def __init__(self, seconds: float = 0.0) -> None:
        self.renew(seconds)

    def renew(self, seconds: float) -> None:
        self._seconds = self._left = seconds

    @property
    def is_spent(self) -> bool:
        return self._left <= 0

    def wait(self, matchers: Iterable["GrammarMatcher"]) -> bool:
        """Waits for any reply. Returns False, at once, if there is none that it may wait for.

        A mask's time counts from when it was asked for, so a slow one is waited for only once.
        """
        now = perf_counter()
        recent = [each for each in matchers if (each.asked_at or -math.inf) > now - self._seconds]
        if self.is_spent or not recent:
            return False
        newest = max(each.asked_at or now for each in recent)
        wait_for_any(recent, min(self._left, newest + self._seconds - now, 1))
        self._left -= perf_counter() - now
        return True


def wait_for_any(matchers: Iterable["GrammarMatcher"], seconds: float) -> None:
    connections = [each.awaited for each in matchers]
    GrammarConnection.wait_for_any(filter(None, connections), seconds)


class GrammarMatcher:
    """It holds a process from its first mask until `close`."""

    def __init__(self, processes: GrammarPool, grammar: Grammar) -> None:
        self.error: ForedraftError | None = None  # Why the committed tokens can have no mask.
        self.wait_budget = WaitBudget(math.inf)
        self.asked_at: float | None = None  # When the query that is still open was sent.
        self._pool = processes
        self._grammar = grammar
        self._process: GrammarProcess | None = None
        self._failures = 0
        self._committed: list[int] = []
        self._num_sent = 0  # The process has been sent this many of the committed tokens.
        self._masks: dict[_Path, Mask] = {}
        self._asked: _Path | None = None  # That query's path, unless a commit has made it stale.
        self._is_closed = False

    @property
    def awaited(self) -> GrammarConnection | None:
        return self._process.connection if self._process and self.asked_at else None

    @property
    def takes_drafts(self) -> bool:
        return not (self._process and self._process.is_large)

    @property
    def is_ready(self) -> bool:
        """Whether the mask after the committed tokens has arrived."""
        return () in self._masks

    def poll(self) -> bool:
        """Works toward that mask without waiting. Returns whether it, or an error, has arrived."""
        self._advance(())
        return self.is_ready or self.error is not None

    def commit(self, tokens: Sequence[int]) -> None:
        head, count = tuple(tokens), len(tokens)
        self._committed += tokens
        self._masks = {path[count:]: m for path, m in self._masks.items() if path[:count] == head}
        if self._asked is not None:
            self._asked = self._asked[count:] if self._asked[:count] == head else None

    def restart(self) -> None:
        """Forgets the committed tokens."""
        if self._committed:
            self._committed, self._num_sent, self._masks, self._asked = [], 0, {}, None

    def allowed(self, path: Sequence[int]) -> Mask:
        """The mask after `path`, computed once for the drafter and the verifier.

        It is empty if the path has ended or has left the grammar, and also if the mask does not
        come within the wait budget. No token is then drafted or accepted after the path.
        """
        mask = self.find(path)
        return EMPTY_MASK if mask is None else mask

    def find(self, path: Sequence[int]) -> Mask | None:
        """Like `allowed`, but None if the path has ended or its mask is late."""
        path = tuple(path)
        if path not in self._masks and not any(end in path for end in self._grammar.end_tokens):
            while not self.wait_budget.is_spent:
                self._advance(path)
                if path in self._masks or not self.wait_budget.wait([self]):
                    break
        return self._masks.get(path)

    def close(self) -> None:
        """Gives the process back. One that is still at work is killed."""
        process, self._process, self._is_closed = self._process, None, True
        if process:
            is_reusable = process.num_answers > 0 and not (self.asked_at or self.error)
            self._pool.release(process, is_reusable=is_reusable)

    def _advance(self, path: _Path) -> None:
        """Takes in any reply, and then asks for the mask after `path` if the process is free."""
        if (connection := self.awaited) and (reply := connection.receive()):
            self._take(reply)
        if path in self._masks or self.asked_at or self.error or self._is_closed:
            return
        try:
            self._process = process = self._process or self._pool.acquire(self._grammar)
            if process.is_admitted and (self.takes_drafts or not path):
                self._ask(process.connection or self._pool.start(process), path)
        except ForedraftError as error:
            self.error = error

    def _ask(self, connection: GrammarConnection, path: _Path) -> None:
        unsent = self._committed[self._num_sent :]
        connection.send(messages.MaskQuery(self._num_sent, [*unsent, *path]))
        self._num_sent, self._asked, self.asked_at = len(self._committed), path, perf_counter()

    def _take(self, reply: messages.Reply) -> None:
        assert self._process
        process, path, self.asked_at = self._process, self._asked, None
        if isinstance(reply, messages.MaskBits):
            process.num_answers += 1
            if path is not None:
                self._masks[path] = np.frombuffer(reply.bits or b"\0", np.uint8)
            return
        is_clean = path == () and process.num_answers == 0
        if is_clean and (process.is_large or isinstance(reply, messages.GrammarRefusal)):
            self.error = _error_for(reply, process.size)
            self.close()
            return
        self._failures += 1
        is_large = process.is_large or is_clean or self._failures >= _SMALL_FAILURES
        self._process, self._num_sent = self._pool.replace(process, is_large=is_large), 0


def _error_for(reply: messages.Reply, memory_bytes: int) -> ForedraftError:
    match reply:
        case messages.GrammarRefusal(message):
            return OptionError(message)
        case messages.ProcessEnded(signal.SIGPROF):
            cause = f"it takes over {pool.LARGE_CPU_SECONDS:g} seconds to compile, or for one token"
        case messages.ProcessEnded(signal.SIGABRT):
            cause = f"it needs more than {memory_bytes >> 20} MiB of memory"
        case messages.ProcessEnded(signal.SIGSEGV | signal.SIGBUS):
            return NestingError()
        case _:
            return ForedraftError("a grammar's process was killed, or could not be started")
    return GrammarLimitError(f"the schema or regex cannot be enforced: {cause}")
