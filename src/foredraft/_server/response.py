"""Reads a request and sends its response, streamed or whole."""

import asyncio
from collections.abc import Callable
from functools import partial

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from foredraft._server.active_request import ActiveRequest
from foredraft._server.async_engine import AsyncEngine
from foredraft._server.error_responses import error_response
from foredraft._server.errors import ApiError, Json, json_response
from foredraft._server.memory import MemoryClaim
from foredraft._server.protocol import Preparation
from foredraft._server.request_body import parse_json, receive_body
from foredraft._server.writer import ParsedRequest, ResponseWriter

Parser = Callable[[Json, str], ParsedRequest]  # It takes the body's fields and the model's name.

_WRITE_BYTES = 64 << 10
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without this, nginx would buffer the stream.
]


class _CancellableResponse(Response):
    """Reads and runs a request, and cancels it as soon as the client disconnects.

    Starlette's own responses notice a disconnect only when they next write.
    """

    def __init__(self, engine: AsyncEngine, request: Request) -> None:
        super().__init__()
        self._engine = engine
        self._request = request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._engine.memory.claim() as claim:
            try:
                data = await receive_body(self._request, claim)
            except ApiError as error:
                await _send_whole(error_response(_api_error(error), scope), send)
                return
            async with asyncio.TaskGroup() as tasks:
                responding = tasks.create_task(self._respond(data, claim, send))
                watching = tasks.create_task(_wait_for_disconnect(receive))
                await asyncio.wait([responding, watching], return_when=asyncio.FIRST_COMPLETED)
                responding.cancel()
                watching.cancel()

    async def _respond(self, data: bytearray, claim: MemoryClaim, send: Send) -> None:
        try:
            response = await self._run(data, claim, send)
        except Exception as error:
            response = error_response(_api_error(error), self._request.scope)
        if response:
            await _send_whole(response, send)

    async def _run(self, data: bytearray, claim: MemoryClaim, send: Send) -> Response | None:
        """Returns the response, unless it has streamed one."""
        raise NotImplementedError


class TokenizerResponse(_CancellableResponse):
    def __init__(
        self, engine: AsyncEngine, request: Request, job: Callable[[Json, Preparation], Json]
    ) -> None:
        super().__init__(engine, request)
        self._job = job

    async def _run(self, data: bytearray, claim: MemoryClaim, send: Send) -> Response:
        def run(preparation: Preparation) -> Response:
            return json_response(self._job(parse_json(data), preparation))

        return await self._engine.run_tokenizer(run, claim)


class GenerationResponse(_CancellableResponse):
    def __init__(self, engine: AsyncEngine, request: Request, parser: Parser) -> None:
        super().__init__(engine, request)
        self._parser = parser

    async def _run(self, data: bytearray, claim: MemoryClaim, send: Send) -> Response | None:
        engine = self._engine
        body, writer = await engine.parse(data, partial(self._parse, data))
        async with engine.run(body, len(data), claim) as active:
            if body.stream:
                await self._stream(active, writer, send)
                return None
            completions = await active.completions()

            def encode() -> Response:
                return json_response(writer.whole(active, completions))

            is_long = body.has_logprobs and claim.is_large
            return await engine.logprobs_pool.run(encode) if is_long else encode()

    def _parse(self, data: bytearray) -> ParsedRequest:
        fields = parse_json(data)
        return self._parser(fields, self._engine.names.for_response(fields.get("model")))

    async def _stream(self, active: ActiveRequest, writer: ResponseWriter, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        unsent = bytearray(writer.begin(active))
        try:
            while active.unfinished:
                # Pieces that are ready together share a write, which costs more than they do.
                if len(unsent) >= _WRITE_BYTES or (unsent and not active.has_output):
                    await _write(unsent, send, more=True)
                    unsent.clear()
                index, piece = await active.next_piece()
                job = partial(writer.write, active, index, piece)
                is_long = piece.prompt_logprobs is not None
                unsent += await self._engine.logprobs_pool.run(job) if is_long else job()
            unsent += writer.end(active)
        except Exception as error:
            unsent += writer.fail(_api_error(error))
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


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
