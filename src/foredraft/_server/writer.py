"""The interface by which each protocol writes its responses, and their server-sent events."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import msgspec

from foredraft._server.active_request import ActiveRequest
from foredraft._server.errors import ApiError, Json
from foredraft._server.protocol import GenerationRequest
from foredraft._types.results import Completion, Piece


class ResponseWriter(Protocol):
    """Writes one response, either whole or as the events of a stream."""

    def whole(self, active: ActiveRequest, completions: Sequence[Completion]) -> Json: ...

    def begin(self, active: ActiveRequest) -> bytes: ...

    def write(self, active: ActiveRequest, index: int, piece: Piece) -> bytes: ...

    def end(self, active: ActiveRequest) -> bytes: ...

    def fail(self, error: ApiError) -> bytes:
        """Takes the place of `end`."""


class ParsedRequest(NamedTuple):
    generation: GenerationRequest
    writer: ResponseWriter


def event(body: Json, *, is_named: bool = False) -> bytes:
    """A named event repeats the body's `type` in a line of its own."""
    # JSON allows these three characters unescaped, but clients that use str.splitlines would split
    # the event at them.
    data = msgspec.json.encode(body)
    for char in "\x85\u2028\u2029":
        data = data.replace(char.encode(), b"\\u%04x" % ord(char))
    name = f"event: {body['type']}\n".encode() if is_named else b""
    return name + b"data: " + data + b"\n\n"
