"""The parent of the grammar processes. Forking takes milliseconds, and they all share its table.

The engine sends it one end of a socket for each process that it wants, and keeps the other end.
This process holds a copy of the first end. When the engine closes its end, the child is killed.
When the child is slow, its priority is lowered, and when it dies, the engine is told why.
"""

import gc
import json
import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from foredraft._system.machine import release_freed_memory
from foredraft._text.grammar import mask_server, messages
from foredraft._text.grammar.table import token_table
from foredraft._types.errors import OptionError

# At this niceness, a slow grammar gets a tenth of any core that the engine also wants. A quick one
# keeps the usual priority, or every mask would be late on a busy machine.
_NICENESS = 10


class _Forked(NamedTuple):
    pid: int
    connection: socket.socket
    signals: socket.socket  # It is readable once the child has become slow, or has died.


class _Supervisor:
    def __init__(self, control: socket.socket, serve: Callable[[socket.socket], None]) -> None:
        self._control = control
        self._serve = serve
        self._children: list[_Forked] = []

    def run(self) -> None:
        """Returns once the engine has gone."""
        while True:
            ready = self._poll()
            for child in list(self._children):
                if child.connection.fileno() in ready:
                    os.kill(child.pid, signal.SIGKILL)
                    child.connection.close()
                if child.signals.fileno() not in ready:
                    continue
                if child.signals.recv(4096):
                    niceness = os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS
                    os.setpriority(os.PRIO_PROCESS, child.pid, niceness)
                else:
                    self._report_death(child)
            if self._control.fileno() in ready:
                data, descriptors, *_ = socket.recv_fds(self._control, 1, 1)
                if not data:
                    return
                # If there can be no more processes, the connection closes, which tells the engine.
                with suppress(OSError):
                    self._fork(socket.socket(fileno=descriptors[0]))

    def _poll(self) -> dict[int, int]:
        poller = select.poll()
        poller.register(self._control, select.POLLIN)
        for child in self._children:
            poller.register(child.signals, select.POLLIN)
            if child.connection.fileno() >= 0:
                poller.register(child.connection, select.POLLHUP)
        return dict(poller.poll())

    def _fork(self, connection: socket.socket) -> None:
        signals, signal_writer = socket.socketpair()
        if pid := os.fork():
            signal_writer.close()
            self._children.append(_Forked(pid, connection, signals))
            return
        try:
            connection.setblocking(True)  # It is not, if the engine's program has set a timeout.
            self._control.close()
            for sibling in self._children:
                sibling.connection.close()
                sibling.signals.close()
            os.dup2(sys.stdout.fileno(), sys.stderr.fileno())  # Standard output goes nowhere.
            # No Python handler runs while llguidance does, but the signal's number is still
            # written to this descriptor.
            signal_writer.setblocking(False)
            signal.set_wakeup_fd(signal_writer.fileno())
            signal.signal(mask_server.SLOW_SIGNAL, lambda *_: None)
            self._serve(connection)
        except MemoryError:
            os.abort()  # This is also how llguidance reacts.
        finally:
            os._exit(0)

    def _report_death(self, child: _Forked) -> None:
        self._children.remove(child)
        status = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
        notice = messages.framed(messages.ProcessEnded(signal=max(0, -status)))
        with child.signals, child.connection, suppress(OSError):
            child.connection.send(notice, socket.MSG_DONTWAIT)


def _refuse(message: str, connection: socket.socket) -> None:
    connection.sendall(messages.framed(messages.GrammarRefusal(message)))


def _main(control: str, tokenizer_file: str, end_tokens: str, parent: str) -> None:
    serve: Callable[[socket.socket], None]
    try:
        with os.fdopen(int(tokenizer_file), encoding="utf-8") as file:
            table = token_table(file.read(), json.loads(end_tokens))
        serve = partial(mask_server.serve, table=table)
    except OptionError as error:
        serve = partial(_refuse, str(error))
    release_freed_memory()
    gc.freeze()  # Otherwise a child's garbage collection would copy the pages that it shares.
    for number in (signal.SIGCHLD, signal.SIGPROF):  # The engine's program may be ignoring them.
        signal.signal(number, signal.SIG_DFL)
    try:
        _Supervisor(socket.socket(fileno=int(control)), serve).run()
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)  # This process leads a group with its children.


if __name__ == "__main__":
    _main(*sys.argv[1:])
