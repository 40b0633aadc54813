"""Sends the response to one completion request, streamed or whole."""

import asyncio
import secrets
import time
from functools import partial

import msgspec
from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from foredraft._server.active_request import ActiveRequest
from foredraft._server.async_engine import AsyncEngine
from foredraft._server.errors import ApiError, Json, json_response
from foredraft._server.memory import MemoryClaim
from foredraft._server.protocol import GenerationRequest, StreamOptions
from foredraft._server.request_body import receive_body
from foredraft._types.results import Completion, Piece

_WRITE_BYTES = 64 << 10
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without this, nginx would buffer the stream.
]


class CompletionResponse(Response):
    """Reads and runs a request, and cancels it as soon as the client disconnects.

    Starlette's own responses notice a disconnect only when they next write.
    """

    def __init__(
        self, engine: AsyncEngine, request: Request, kind: type[GenerationRequest]
    ) -> None:
        super().__init__()
        self._engine = engine
        self._request = request
        self._kind = kind
        self._common_fields = {
            "id": f"{kind.ID_PREFIX}-{secrets.token_hex(12)}",
            "object": kind.OBJECT,
            "created": int(time.time()),
            "model": engine.name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._engine.memory.claim() as claim:
            try:
                data = await receive_body(self._request, claim)
            except ApiError as error:
                await _send_whole(_api_error(error).response(), send)
                return
            async with asyncio.TaskGroup() as tasks:
                responding = tasks.create_task(self._respond(data, claim, send))
                watching = tasks.create_task(_wait_for_disconnect(receive))
                await asyncio.wait([responding, watching], return_when=asyncio.FIRST_COMPLETED)
                responding.cancel()
                watching.cancel()

    async def _respond(self, data: bytearray, claim: MemoryClaim, send: Send) -> None:
        try:
            body = await self._engine.parse(data, self._kind)
            async with self._engine.run(body, len(data), claim) as active:
                if body.stream:
                    await self._stream(active, body.stream_options or StreamOptions(), send)
                    return
                response = await self._full_response(active, body, claim)
        except Exception as error:
            response = _api_error(error).response()
        await _send_whole(response, send)

    async def _full_response(
        self, active: ActiveRequest, body: GenerationRequest, claim: MemoryClaim
    ) -> Response:
        completions: dict[int, Completion] = {}
        while active.unfinished:
            index, piece = await active.next_piece()
            if piece.completion:
                completions[index] = piece.completion
        usage = active.usage()

        def encode() -> Response:
            choices = [
                {"index": index, **choice.full(completions[index])}
                for index, choice in enumerate(active.choices)
            ]
            return json_response({**self._common_fields, "choices": choices, "usage": usage})

        is_long = body.has_logprobs and claim.is_large
        return await self._engine.logprobs_pool.run(encode) if is_long else encode()

    async def _stream(self, active: ActiveRequest, options: StreamOptions, send: Send) -> None:
        common = self._common_fields | {"object": self._kind.CHUNK_OBJECT}

        def encode(index: int, piece: Piece, usage: Json) -> bytes:
            deltas = active.choices[index].deltas(piece)
            return b"".join(
                _event({**common, "choices": [{"index": index, **delta}], **usage})
                for delta in deltas
            )

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        unsent = bytearray()
        try:
            while active.unfinished:
                # Pieces that are ready together share a write, which costs more than they do.
                if len(unsent) >= _WRITE_BYTES or (unsent and not active.has_output):
                    await _write(unsent, send, more=True)
                    unsent.clear()
                index, piece = await active.next_piece()
                usage: Json = {"usage": None} if options.include_usage else {}
                if options.continuous_usage_stats:
                    usage = {"usage": active.usage()}
                job = partial(encode, index, piece, usage)
                is_long = piece.prompt_logprobs is not None
                unsent += await self._engine.logprobs_pool.run(job) if is_long else job()
            if options.include_usage:
                unsent += _event({**common, "choices": [], "usage": active.usage()})
            unsent += b"data: [DONE]\n\n"
        except Exception as error:
            unsent += _event(_api_error(error).body)
        await _write(unsent, send, more=False)


async def _send_whole(response: Response, send: Send) -> None:
    status, headers = response.status_code, response.raw_headers
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await _write(response.body, send, more=False)


async def _write(data: bytes | bytearray | memoryview, send: Send, *, more: bool) -> None:
    """Writes in slices, so what a client has not read stays here, under the request's claim."""
    for start in range(0, len(data), _WRITE_BYTES):
        part = bytes(data[start : start + _WRITE_BYTES])
        more_body = more or start + _WRITE_BYTES < len(data)
        await send({"type": "http.response.body", "body": part, "more_body": more_body})
        if more_body:
            await asyncio.sleep(0)  # `send` lets other clients run only if it has to wait.


def _api_error(error: Exception) -> ApiError:
    api_error = ApiError.of(error)
    # The traceback's frames hold the body, in a cycle that only a garbage collection would free.
    error.__traceback__ = error.__context__ = None
    return api_error


def _event(body: Json) -> bytes:
    # JSON allows these three characters unescaped, but clients that use str.splitlines would split
    # the event at them.
    data = msgspec.json.encode(body)
    for char in "\x85\u2028\u2029":
        data = data.replace(char.encode(), b"\\u%04x" % ord(char))
    return b"data: " + data + b"\n\n"


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
