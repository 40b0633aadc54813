"""An engine's link to a worker: a socket, and for a local worker also its process."""

import contextlib
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import monotonic
from typing import Protocol

import zmq
from zmq.utils.monitor import recv_monitor_message

from foredraft._drafters.ssd import wire
from foredraft._drafters.ssd.keys import Keys
from foredraft._drafters.ssd.sockets import Socket, open_socket
from foredraft._system.process import Child, relayed_log

_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_LONGEST_SOCKET_FOLDER = 70  # A Unix socket's whole path must fit in about 100 bytes.
_PROCESS_CHECK_SECONDS = 0.05
_RECONNECT_MILLISECONDS = 1000


class LinkError(Exception):
    """The link is lost. The message completes a sentence that begins with the worker's name."""


class Link(Protocol):
    def send(self, message: wire.ToWorker) -> None:
        """Never blocks."""

    def receive(self, timeout: float) -> wire.ToEngine | None: ...

    def close(self) -> None: ...


@contextlib.contextmanager
def _as_link_error(problem: str) -> Iterator[None]:
    try:
        yield
    except (OSError, zmq.ZMQError) as error:
        raise LinkError(f"{problem}: {error}") from None


class SocketLink:
    def __init__(self, address: str, keys: Keys | None = None) -> None:
        with _as_link_error("cannot be called"), contextlib.ExitStack() as undo:
            self._context: zmq.Context[Socket] = zmq.Context()
            undo.callback(self._context.destroy, linger=0)
            self._socket = open_socket(self._context, zmq.DEALER, address)
            self._socket.monitor("inproc://events", zmq.EVENT_DISCONNECTED | _HANDSHAKE_FAILED)
            undo.callback(self._socket.disable_monitor)
            self._monitor = self._context.socket(zmq.PAIR)
            # Nobody reads events while the engine is idle, and a full queue would block ZeroMQ.
            self._monitor.rcvhwm = 0
            self._monitor.connect("inproc://events")
            self._poller = zmq.Poller()
            self._poller.register(self._socket, zmq.POLLIN)
            self._poller.register(self._monitor, zmq.POLLIN)
            if keys:
                self._socket.curve_secretkey = keys.secret.encode()
                self._socket.curve_publickey = zmq.curve_public(keys.secret.encode())
                self._socket.curve_serverkey = keys.peer.encode()
            if address.startswith("tcp"):
                self._socket.reconnect_ivl = _RECONNECT_MILLISECONDS
            self._socket.connect(address)
            self._undo = undo.pop_all()

    def send(self, message: wire.ToWorker) -> None:
        with _as_link_error("takes no more messages"):
            self._socket.send(wire.encode(message), zmq.DONTWAIT)

    def receive(self, timeout: float) -> wire.ToEngine | None:
        with _as_link_error("cannot be heard"):
            ready = dict(self._poller.poll(math.ceil(timeout * 1000)))
            if self._socket in ready:
                return wire.decode(self._socket.recv_multipart(), wire.TO_ENGINE)
            if self._monitor not in ready:
                return None
            event = recv_monitor_message(self._monitor)["event"]
        if event & _HANDSHAKE_FAILED:
            raise LinkError("broke off the handshake; both sides need matching keys, or none")
        raise LinkError("has disconnected")

    def close(self) -> None:
        self._undo.close()


class ProcessLink:
    """Starts `python ARGUMENTS ADDRESS PARENT`, on a socket in a folder private to this user."""

    def __init__(self, arguments: Sequence[str]) -> None:
        with _as_link_error("cannot be started"), contextlib.ExitStack() as undo:
            self._start(arguments, undo)
            self._undo = undo.pop_all()

    def _start(self, arguments: Sequence[str], undo: contextlib.ExitStack) -> None:
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER
        folder = Path(tempfile.mkdtemp(prefix="foredraft-", dir=None if is_short else "/tmp"))
        undo.callback(shutil.rmtree, folder, ignore_errors=True)
        address = f"ipc://{folder}/socket"
        self._child = Child([*arguments, address])
        undo.callback(self._child.close)
        self.process = self._child.process
        self._link = SocketLink(address)
        undo.callback(self._link.close)

    def send(self, message: wire.ToWorker) -> None:
        self._link.send(message)

    def receive(self, timeout: float) -> wire.ToEngine | None:
        deadline = monotonic() + timeout
        while True:
            # A process that dies before it listens causes no event on the socket.
            if self.process.poll() is not None:
                raise LinkError(f"has exited: {self._child.exit_reason()}")
            left = max(0, deadline - monotonic())
            message = self._link.receive(min(left, _PROCESS_CHECK_SECONDS))
            for warning in self._child.warnings() if isinstance(message, wire.Welcome) else ():
                relayed_log.warning("%s", warning)
            if message or left <= _PROCESS_CHECK_SECONDS:
                return message

    def close(self) -> None:
        self._undo.close()
