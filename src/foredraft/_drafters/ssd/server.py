"""The worker's loop: one socket, one draft model, and any number of engines taking turns."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from time import monotonic

import zmq

from foredraft._drafters.draft_model import DraftModel
from foredraft._drafters.ssd import wire
from foredraft._drafters.ssd.handshake import TargetTokenizers
from foredraft._drafters.ssd.sockets import Socket
from foredraft._drafters.ssd.speculator import Speculator
from foredraft._text.grammar.pool import GrammarPool

_log = logging.getLogger("foredraft")

MAX_ENGINES = 64
_HEARTBEAT_SECONDS = 0.5
_READS_PER_STEP = 256  # So that an engine that floods the socket cannot starve the others.


class WorkerServer:
    def __init__(
        self,
        socket: Socket,
        model: DraftModel,
        name: str,
        tokenizers: TargetTokenizers,
        grammars: GrammarPool,
    ) -> None:
        self.engines: dict[bytes, Speculator] = {}
        self._socket = socket
        self.model = model
        self._name = name
        self._tokenizers = tokenizers
        self._grammars = grammars
        self._vanished: set[bytes] = set()
        self._next_heartbeat = 0.0

    def serve_forever(self) -> None:
        gc.freeze()  # Drafts cause many collections, which need not scan what is loaded.
        while True:
            self.step()

    def step(self) -> None:
        """Reads messages, then runs one pass for each busy engine, or only for those that wait."""
        is_idle = not any(engine.is_busy for engine in self.engines.values())
        timeout = _HEARTBEAT_SECONDS * 1000 if is_idle else 0
        for _ in range(_READS_PER_STEP):
            if not self._socket.poll(int(timeout)):
                break
            identity, *frames = self._socket.recv_multipart()
            self._handle(identity, frames)
            timeout = 0
        awaited = {identity: each for identity, each in self.engines.items() if each.is_awaited}
        for identity, engine in (awaited or dict(self.engines)).items():
            with self._refusing_on_error(identity):
                engine.step()
        if monotonic() >= self._next_heartbeat:
            self._next_heartbeat = monotonic() + _HEARTBEAT_SECONDS
            # An idle engine reads no heartbeats, and has no pages here that would need freeing.
            self._probe([identity for identity, engine in self.engines.items() if engine.sequences])
        self._forget_vanished()

    def _handle(self, identity: bytes, frames: list[bytes]) -> None:
        with self._refusing_on_error(identity):
            message = wire.decode(frames, wire.TO_WORKER)
            if isinstance(message, wire.Hello):
                self._greet(identity, message)
            elif identity not in self.engines:
                raise wire.WireError("the engine has not said hello")
            elif isinstance(message, wire.Round):
                self.engines[identity].begin(message)
            else:
                self.engines[identity].release(message.sequence)

    @contextmanager
    def _refusing_on_error(self, identity: bytes) -> Iterator[None]:
        """Whatever goes wrong in one engine's work, the others carry on."""
        try:
            yield
        except Exception as error:
            reason, is_fault = wire.printable(str(error)), not isinstance(error, wire.WireError)
            _log.info("Refused an engine: %s", reason, exc_info=is_fault)
            self._send(identity, wire.Refusal(reason))
            self._forget(identity)

    def _greet(self, identity: bytes, hello: wire.Hello) -> None:
        self._forget(identity)
        if len(self.engines) >= MAX_ENGINES or isinstance(hello, wire.DescribedHello):
            self._probe(list(self.engines))
            self._forget_vanished()
        if len(self.engines) >= MAX_ENGINES:
            raise wire.WireError(f"it serves {MAX_ENGINES} engines already")
        pair = self._tokenizers.pair_for(hello, (each.pair for each in self.engines.values()))
        send = partial(self._send, identity)
        self.engines[identity] = Speculator(self.model, self._grammars, hello.settings, send, pair)
        send(wire.Welcome(wire.offer(self._name)))
        _log.info("An engine has connected")

    def _send(self, identity: bytes, message: wire.ToEngine) -> None:
        try:
            self._socket.send_multipart([identity, wire.encode(message)], zmq.DONTWAIT)
        except zmq.Again:
            pass  # An engine that is not reading has no use for it.
        except zmq.ZMQError:
            self._vanished.add(identity)

    def _probe(self, identities: list[bytes]) -> None:
        for identity in identities:
            self._send(identity, wire.Alive())

    def _forget_vanished(self) -> None:
        while self._vanished:
            self._forget(self._vanished.pop())

    def _forget(self, identity: bytes) -> None:
        if engine := self.engines.pop(identity, None):
            engine.close()
