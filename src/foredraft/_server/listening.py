"""Opens the server's socket, and accepts connections on it until a signal comes."""

import asyncio
import ipaddress
import logging
import resource
import socket
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import cast

import uvicorn
from starlette.types import Receive, Scope, Send

from foredraft._server import limits
from foredraft._server.app import make_app, make_loading_app
from foredraft._server.async_engine import AsyncEngine
from foredraft._server.connection import HttpConnection
from foredraft._server.origins import OriginPolicy
from foredraft._types.errors import ForedraftError

_log = logging.getLogger("foredraft")

_ERROR_DELIVERY_SECONDS = 3  # Time for aborted requests' errors to reach their clients.
_GRACE_SECONDS = 0.1  # A new connection is not closed to make room for this long.
_SIGNAL_POLL_SECONDS = 0.1
_SPARE_DESCRIPTORS = 256  # For the model's files, workers and grammars' processes.
_WANTED_DESCRIPTORS = 10_240  # macOS allows no more than this.
_SEND_BUFFER_BYTES = 256 << 10


def listen(host: str, port: int) -> socket.socket:
    """Binds the socket. Call this before the model loads, so that a bad address fails at once."""
    _raise_descriptor_limit()
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise ForedraftError(
            f"cannot listen on {host!r}, port {port}: {reason}; choose another --host or --port"
        ) from None
    # Connections inherit this option. Without it, Nagle's algorithm can delay a chunk by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Otherwise the kernel would keep megabytes for each client that does not read.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    return listener


def _raise_descriptor_limit() -> None:
    """The usual soft limits, 256 and 1,024, are too low for a full queue's connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = (
        _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
    )
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class DrainingServer(uvicorn.Server):
    """On a signal, stops accepting requests and gives the running ones time to finish.

    It answers 503 until it is given an engine. It runs on a thread of its own, and leaves the main
    thread to load the model: only there can a signal interrupt a download or a load, which then
    removes its temporary files and ends its workers.

    It accepts connections itself, because asyncio would accept until the descriptors run out.
    """

    def __init__(
        self, api_key: bytes | None, origins: OriginPolicy, max_queue: int, drain_seconds: int
    ) -> None:
        super().__init__(
            uvicorn.Config(
                self._dispatch,
                interface="asgi3",
                loop="asyncio",
                http=HttpConnection,
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="error",  # Its warnings are about malformed requests, a line for each.
                access_log=False,  # It would log whatever a client put in the URL.
                server_header=False,
                h11_max_incomplete_event_size=limits.HEADER_BYTES - 1,
                timeout_keep_alive=limits.KEEP_ALIVE_SECONDS,
            )
        )
        self._api_key = api_key
        self._origins = origins
        self._max_queue = max_queue
        self._engine: AsyncEngine | None = None
        self._app = make_loading_app(origins)
        self._drain_seconds = drain_seconds
        self._connections = cast(set[HttpConnection], self.server_state.connections)
        self._accepting: list[asyncio.Task[None]] = []

    @contextmanager
    def running(self, listener: socket.socket) -> Iterator[Future[None]]:
        """Serves on another thread, and yields that thread's result. Leaving the block stops it."""
        with ThreadPoolExecutor(1, "foredraft server") as thread:
            try:
                yield thread.submit(self.run, [listener])
            finally:
                self.should_exit = True

    def set_engine(self, engine: AsyncEngine) -> None:
        """From now on the engine answers, on the connections that are already open too."""
        self._engine = engine
        self._app = make_app(engine, self._api_key, self._origins)

    def serve_until_signal(self, engine: AsyncEngine, serving: Future[None], url: str) -> None:
        """Call this on the main thread, with what `running` yields.

        Once the running requests have finished, the signal goes on to its earlier handler.
        """
        with self.capture_signals():
            self.set_engine(engine)
            _log.info("Listening on %s", url)  # Scripts take this line to mean that it is ready.
            # A signal that the kernel gives to another thread would not end a wait with no timeout.
            while not serving.done():
                wait([serving], _SIGNAL_POLL_SECONDS)
            serving.result()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        for listener in sockets or []:
            self._accepting.append(asyncio.create_task(self._accept(listener)))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._engine:
            _log.info("Waiting up to %d s for running requests to finish", self._drain_seconds)
        for task in self._accepting:
            task.cancel()
        await asyncio.gather(*self._accepting, return_exceptions=True)
        ending = asyncio.create_task(self._end_requests())
        await super().shutdown(sockets)
        ending.cancel()

    async def _dispatch(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    async def _end_requests(self) -> None:
        if self._engine:
            await asyncio.sleep(self._drain_seconds)
            self._engine.close()
            await asyncio.sleep(_ERROR_DELIVERY_SECONDS)
        for connection in list(self._connections):
            connection.abort()

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError:  # The client has left, or the whole system is out of descriptors.
                await asyncio.sleep(_GRACE_SECONDS)
                continue
            with suppress(OSError):
                await self._make_room()
                await loop.connect_accepted_socket(self._new_connection, client)

    def _new_connection(self) -> HttpConnection:
        return HttpConnection(self.config, self.server_state, self.lifespan.state)

    async def _make_room(self) -> None:
        """At the limit, closes the connection whose client has kept the server waiting longest."""
        while len(self._connections) >= self._max_connections():
            slowest = max(self._connections, key=lambda each: each.waited_seconds)
            grace = _GRACE_SECONDS - slowest.waited_seconds
            if grace <= 0:
                slowest.abort()
            await asyncio.sleep(grace)

    def _max_connections(self) -> int:
        # Long prompts, grammars and the engine each take up to max_queue requests. The server is
        # not waiting for those clients, so their connections must leave room for others.
        wanted = max(limits.CONNECTIONS, 4 * self._max_queue)
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if descriptors == resource.RLIM_INFINITY:
            return wanted
        return min(wanted, max(descriptors - _SPARE_DESCRIPTORS, descriptors // 2))
