"""One client's connection, on which every wait for the client has a deadline."""

import asyncio
import time
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from foredraft._server import limits

# All that one read brings is parsed at once, and a body in tiny chunks is slow to parse.
_READ_BYTES = 16 << 10
_REPLY_SECONDS = 1  # The application gets this long to answer an unfinished body with a 408.


class HttpConnection(H11Protocol, asyncio.BufferedProtocol):
    """uvicorn's protocol alone would wait for ever for a client to send or to read."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._buffer = bytearray()
        self._awaited: object = None  # The part of a request that the client has yet to send.
        self._reading = _Deadline(self)
        self._writing = _Deadline(self)
        self._send_seconds: float = limits.SEND_SECONDS  # How much longer this response may wait.

    @property
    def waited_seconds(self) -> float:
        """How long the server has been waiting for the client, or 0 if it is not waiting."""
        return max(self._reading.elapsed, self._writing.elapsed)

    def abort(self) -> None:
        """Unlike `close`, this does not wait for the client to read what is buffered."""
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Any byte that the kernel does not take then pauses writing, and so has a deadline.
        transport.set_write_buffer_limits(0)
        self._watch_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._reading.stop()
        self._writing.stop()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def get_buffer(self, sizehint: int) -> bytearray:
        size = _READ_BYTES
        if self.conn.their_state is h11.IDLE:  # h11 checks the size only of unfinished headers.
            size = min(size, limits.HEADER_BYTES - len(self.conn.trailing_data[0]))
        self._buffer = bytearray(max(size, 1))
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        data, self._buffer = bytes(self._buffer[:nbytes]), bytearray()
        self.data_received(data)
        self._watch_reading()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._send_seconds = limits.SEND_SECONDS
        self._watch_reading()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._writing.start(self._send_seconds)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._send_seconds -= self._writing.elapsed
        self._writing.stop()

    def send_400_response(self, msg: str) -> None:
        """A malformed body can come while the application answers, or after it has."""
        if self.cycle:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            super().send_400_response(msg)
        else:
            self.transport.close()

    def _watch_reading(self) -> None:
        """Starts a deadline when a new part of a request is due. More bytes do not extend it."""
        if self.conn.their_state is h11.SEND_BODY:
            part, seconds = "body", limits.BODY_SECONDS + _REPLY_SECONDS
        elif self.conn.their_state is not h11.IDLE:
            self._reading.stop()
            return
        elif self.cycle and not self.conn.trailing_data[0]:
            part, seconds = "next request", limits.KEEP_ALIVE_SECONDS
        else:
            part, seconds = "headers", limits.HEADER_SECONDS
        if self._awaited != (part, self.cycle):
            self._awaited = part, self.cycle
            self._reading.start(seconds)


class _Deadline:
    """Aborts a connection unless it is stopped in time."""

    def __init__(self, connection: HttpConnection) -> None:
        self._connection = connection
        self._timer: asyncio.TimerHandle | None = None
        self._started = 0.0

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started if self._timer else 0.0

    def start(self, seconds: float) -> None:
        self.stop()
        self._started = time.monotonic()
        self._timer = self._connection.loop.call_later(seconds, self._connection.abort)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
