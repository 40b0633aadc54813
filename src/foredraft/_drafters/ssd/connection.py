"""Keeps a link to a worker open, and reconnects without making the engine wait."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from time import monotonic

from foredraft._drafters.outages import RECOVERY_ROUNDS, OutageTracker
from foredraft._drafters.ssd import wire
from foredraft._drafters.ssd.link import Link, LinkError
from foredraft._text.tokenizer_description import TokenizerDescription
from foredraft._types.errors import ForedraftError

_log = logging.getLogger("foredraft")

_READING_SECONDS = 0.05  # A worker that sends without pause must not block the engine.


@dataclass(frozen=True)
class Timeouts:
    """Deadlines, in seconds."""

    welcome: float  # For the handshake, which for a local worker includes loading the model.
    reply: float = 1.0  # For a draft. It is longer where verification itself is slow.
    silence: float = 10.0  # For any message at all, after which the engine reconnects.
    first_retry: float = 0.1  # Before reconnecting. It doubles with each failure in a row.
    last_retry: float = 30.0  # The longest that this delay becomes.


class Connection:
    def __init__(
        self,
        name: str,
        connect: Callable[[], Link],
        hello: wire.Hello,
        describe: Callable[[], TokenizerDescription],
        timeouts: Timeouts,
    ) -> None:
        """`describe` gives the target's tokenizer. It is called only if the worker has another."""
        self.link: Link | None = None
        self.is_open = False  # Whether the worker has completed the handshake on this link.
        self.handshakes = 0
        self.version = 1  # The highest version of the protocol that the worker has offered.
        self.timeouts = timeouts
        self.outages = OutageTracker()
        self._name = name
        self._connect = connect
        self._hello = hello
        self._describe = cache(describe)
        self._has_described = False  # On this link.
        self._deadline: float | None = None  # By when the worker must say something.
        self._retry_at = 0.0
        self._retry_delay = timeouts.first_retry
        self._opened_at = 0.0
        self._starting = True
        self._reconnect()

    def await_welcome(self) -> None:
        """A refusal here is a mistake in the set-up, and raises. Silence only gets a warning."""
        while self.link and not self.is_open:
            for _ in self.messages(timeout=0.1):
                pass
        self._starting = False

    def messages(self, timeout: float = 0.0) -> Iterator[wire.ToEngine]:
        """Yields what has arrived, waiting up to `timeout` for the first. Reconnects if due."""
        if not self.link and monotonic() >= self._retry_at:
            self._reconnect()
        stop_at = monotonic() + timeout + _READING_SECONDS
        try:
            while self.link and (message := self.link.receive(timeout)):
                timeout = 0.0
                if self._is_for_caller(message):
                    yield message
                if monotonic() > stop_at:
                    break
        except (LinkError, wire.WireError) as error:
            self.drop(error)
        if self.link and self._deadline and monotonic() > self._deadline:
            self._starting = False
            self.drop(LinkError("does not answer"))

    def send(self, message: wire.Round | wire.Release) -> None:
        if self.link and self.is_open:
            try:
                self.link.send(message)
            except LinkError as error:
                self.drop(error)
                return
            if isinstance(message, wire.Round) and self._deadline is None:
                self._deadline = monotonic() + self.timeouts.silence

    def drop(self, error: LinkError | wire.WireError) -> None:
        if self.is_open and monotonic() - self._opened_at > self.timeouts.last_retry:
            self._retry_delay = self.timeouts.first_retry
        self.close()
        self._retry_at = monotonic() + self._retry_delay
        self._retry_delay = min(2 * self._retry_delay, self.timeouts.last_retry)
        problem = str(error) if isinstance(error, LinkError) else f"was refused: {error}"
        if self._starting:
            raise ForedraftError(f"{self._name} {problem}")
        # A worker that was out of reach is back as soon as it answers a round.
        self.report(problem, 1 if isinstance(error, LinkError) else RECOVERY_ROUNDS)

    def report(self, problem: str, recovery_rounds: int = RECOVERY_ROUNDS) -> None:
        self.outages.count_failure(
            f"Drafting by lookup until the drafter is back: {self._name} {wire.printable(problem)}",
            recovery_rounds,
        )

    def close(self) -> None:
        link, self.link, self.is_open, self._deadline = self.link, None, False, None
        if link:
            link.close()

    def _reconnect(self) -> None:
        try:
            self.link, self._has_described = self._connect(), False
            self.link.send(self._hello)
            self._deadline = monotonic() + self.timeouts.welcome
        except LinkError as error:
            self.drop(error)

    def _is_for_caller(self, message: wire.ToEngine) -> bool:
        if isinstance(message, wire.Refusal):
            self._answer_refusal(message.reason)
            return False
        if isinstance(message, wire.Welcome) == self.is_open:
            raise wire.WireError("the handshake is out of order")
        self._deadline = None
        if isinstance(message, wire.Welcome):
            self.is_open, self._opened_at = True, monotonic()
            self.handshakes += 1
            self.version = 2 if wire.is_offer(message.model) else 1
            _log.debug("%s drafts with %s", self._name, wire.printable(message.model))
        return not isinstance(message, wire.Welcome | wire.Alive)

    def _answer_refusal(self, reason: str) -> None:
        """Describes the target's tokenizer if that is all that the worker lacks, or else raises."""
        if self.link and wire.is_offer(reason) and not (self.is_open or self._has_described):
            hello, self._has_described = self._hello, True
            self.link.send(wire.DescribedHello(hello.tokenizer, hello.settings, self._describe()))
            self._deadline = monotonic() + self.timeouts.welcome
            return
        if reason.endswith("has another tokenizer than the target"):  # So says release 0.1.0.
            reason += "; upgrade the worker's foredraft, or use a draft with the same tokenizer"
        raise LinkError(f"refused this engine: {wire.printable(reason)}")
