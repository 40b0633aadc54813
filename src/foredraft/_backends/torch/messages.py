"""The messages between the engine's process and its tensor-parallel ranks.

Each rank has a private socket pair. A Command goes to every rank, and has no reply. A LogitsCall
goes to rank 0 alone, which calls that method on the last pass's logits and replies with the result.
"""

from array import array
from multiprocessing.connection import Connection
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from foredraft._backends.placement import Placement
from foredraft._core.history import History
from foredraft._core.records import SampleRequest, Sampling, Segment


class RankConfig(Struct):
    """What a rank needs to load its shard. It is passed as JSON on the rank's command line."""

    model: str
    rank: int
    placement: Placement
    threads: int
    cache_tokens: int
    rendezvous_file: str  # A file through which the ranks find each other.


class SerializedSampleRequest(Struct, array_like=True):
    """A SampleRequest with its arrays as bytes, because msgspec cannot encode them."""

    row: int
    sampling: Sampling
    position: int
    history: tuple[bytes, bytes, list[int]] | None
    allowed: bytes | None

    @classmethod
    def of(cls, request: SampleRequest) -> "SerializedSampleRequest":
        allowed = None if request.allowed is None else request.allowed.tobytes()
        history = None
        if request.history:
            tokens, counts, path = request.history
            history = tokens.tobytes(), counts.tobytes(), list(path)
        return cls(request.row, request.sampling, request.position, history, allowed)

    def decode(self) -> SampleRequest:
        allowed = None if self.allowed is None else np.frombuffer(self.allowed, np.uint8)
        history = None
        if self.history:
            tokens, counts, path = self.history
            history = History(array("i", tokens), array("i", counts), path)
        return SampleRequest(self.row, self.sampling, self.position, history, allowed)


class ForwardCommand(Struct, tag=True):
    batch: list[Segment]


class MoveCommand(Struct, tag=True):
    pages: list[int]
    moves: list[tuple[int, int]]
    window_pages: list[int]


class TopKCall(Struct, tag=True):
    requests: list[SerializedSampleRequest]
    count: int
    noisy: bool


class ProbabilitiesCall(Struct, tag=True):
    requests: list[SerializedSampleRequest]


class LogprobsCall(Struct, tag=True):
    picks: list[tuple[int, int]]
    count: int


Command = ForwardCommand | MoveCommand
LogitsCall = TopKCall | ProbabilitiesCall | LogprobsCall


def send(connection: Connection, message: object) -> None:
    # The hook encodes other sequences, such as a range of pages, as lists.
    connection.send_bytes(msgspec.msgpack.encode(message, enc_hook=list))


def receive(connection: Connection, kind: Any) -> Any:
    return msgspec.msgpack.decode(connection.recv_bytes(), type=kind)
