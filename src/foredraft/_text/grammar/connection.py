"""The engine's side of the fork server, and of its connection to each grammar process."""

import json
import os
import select
import signal
import socket
import tempfile
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress

from foredraft._system.process import Child
from foredraft._text.grammar import messages


class GrammarConnection:
    """No method blocks, so a process that is busy or stopped cannot hold up the engine."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self._socket.setblocking(False)
        self._unsent = bytearray()
        self._received = bytearray()

    def send(self, query: messages.Query) -> None:
        self._unsent += messages.framed(query)
        self._flush()

    def receive(self) -> messages.Reply | None:
        self._flush()
        while (reply := self._next_reply()) is None:
            try:
                data = self._socket.recv(1 << 16)
            except BlockingIOError:
                return None
            except OSError:
                data = b""
            if not data:
                return messages.ProcessEnded()
            self._received += data
        return reply

    def close(self) -> None:
        """Ends the process, in whatever it is doing."""
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    @staticmethod
    def wait_for_any(connections: Iterable["GrammarConnection"], seconds: float) -> None:
        poller = select.poll()
        for each in connections:
            poller.register(each._socket, select.POLLIN | (select.POLLOUT if each._unsent else 0))
        poller.poll(seconds * 1000)

    def _flush(self) -> None:
        if self._unsent:
            with suppress(OSError):  # If the process has ended, `receive` will say so.
                del self._unsent[: self._socket.send(self._unsent)]

    def _next_reply(self) -> messages.Reply | None:
        start = messages.HEADER_BYTES
        end = start + int.from_bytes(self._received[:start])
        if len(self._received) < end:
            return None
        reply = messages.REPLIES.decode(self._received[start:end])
        del self._received[:end]
        return reply


class ForkServer:
    def __init__(self, tokenizer_json: str, end_tokens: Sequence[int]) -> None:
        self._control, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as file:
            file.write(tokenizer_json.encode())
            file.seek(0)
            descriptors = theirs.fileno(), file.fileno()
            module = ["-m", "foredraft._text.grammar.fork_server"]
            child = Child([*module, *map(str, descriptors), json.dumps(end_tokens)], *descriptors)
        self._process = child.process
        self.close = weakref.finalize(self, _kill_group, os.getpid(), child, self._control)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def fork(self) -> GrammarConnection:
        ours, theirs = socket.socketpair()
        # If the fork server has died, the connection reports that its process has ended.
        with theirs, suppress(ConnectionError):
            socket.send_fds(self._control, [b"+"], [theirs.fileno()])
        return GrammarConnection(ours)


def _kill_group(owner: int, child: Child, control: socket.socket) -> None:
    if os.getpid() != owner:
        return  # After a fork, these processes still belong to the parent.
    if child.process.returncode is None:  # Otherwise its id may have been reused.
        with suppress(ProcessLookupError):
            os.killpg(child.process.pid, signal.SIGKILL)
    child.close()
    control.close()
