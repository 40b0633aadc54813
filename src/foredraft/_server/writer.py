"""The interface by which each protocol writes its responses, and their server-sent events."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import msgspec

from foredraft._server.active_request import ActiveRequest
from foredraft._server.errors import ApiError, Json
from foredraft._server.protocol import GenerationRequest
from foredraft._types.json_text import escape_line_separators
from foredraft._types.results import Completion, Piece


class ResponseWriter(Protocol):
    """Writes one response, either whole or as the events of a stream."""

    def whole(self, active: ActiveRequest, completions: Sequence[Completion]) -> Json: ...

    def begin(self, active: ActiveRequest) -> bytes: ...

    def write(self, active: ActiveRequest, index: int, piece: Piece) -> bytes: ...

    def end(self, active: ActiveRequest) -> bytes: ...

    def fail(self, error: ApiError) -> bytes:
        """Ends a stream with an error. It is called in place of `end`."""


class ParsedRequest(NamedTuple):
    generation: GenerationRequest
    writer: ResponseWriter


def event(body: Json, *, is_named: bool = False) -> bytes:
    """A named event repeats the body's `type` in a line of its own."""
    data = escape_line_separators(msgspec.json.encode(body))
    name = f"event: {body['type']}\n".encode() if is_named else b""
    return name + b"data: " + data + b"\n\n"
