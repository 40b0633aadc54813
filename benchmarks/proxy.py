"""A TCP proxy on loopback that stands in for a network: it can delay bytes and cut connections."""

import socket
import threading
import time
from contextlib import suppress
from queue import SimpleQueue
from typing import Any


class Proxy:
    def __init__(self, port: int, round_trip: float = 0.0) -> None:
        self._port = port
        self._delay = round_trip / 2
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets: list[socket.socket] = []
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        _start(self._accept)

    def cut(self) -> None:
        """Breaks every open connection. New ones are still accepted."""
        while self._sockets:
            _hang_up(self._sockets.pop())

    def close(self) -> None:
        _hang_up(self._listener)
        self.cut()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [near, far]
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    in_flight: SimpleQueue[tuple[float, bytes]] = SimpleQueue()
                    _start(self._take, source, in_flight)
                    _start(self._deliver, in_flight, sink)

    def _take(self, source: socket.socket, in_flight: SimpleQueue[tuple[float, bytes]]) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                in_flight.put((time.monotonic() + self._delay, data))
        in_flight.put((0, b""))

    def _deliver(self, in_flight: SimpleQueue[tuple[float, bytes]], sink: socket.socket) -> None:
        with suppress(OSError):
            for due, data in iter(in_flight.get, (0, b"")):
                time.sleep(max(0, due - time.monotonic()))
                sink.sendall(data)
        _hang_up(sink)


def _start(work: Any, *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
