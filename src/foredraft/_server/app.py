"""The server's routes and middleware."""

import logging
import time
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foredraft._server.api_key import KeyCheck
from foredraft._server.async_engine import AsyncEngine
from foredraft._server.chat import ChatCompletionRequest
from foredraft._server.completions import CompletionRequest
from foredraft._server.errors import ApiError, Json, json_response
from foredraft._server.metrics import Metrics
from foredraft._server.response import CompletionResponse
from foredraft._types.errors import ForedraftError

_log = logging.getLogger("foredraft")

_CLIENT_LEFT = 499  # The status that nginx logs when a client disconnects first.


def make_app(engine: AsyncEngine, api_key: bytes | None) -> FastAPI:
    # FastAPI's documentation pages are off, because they load scripts from other hosts.
    app = FastAPI(title="foredraft", version=version("foredraft"), docs_url=None, redoc_url=None)
    authenticated = APIRouter(dependencies=[Depends(KeyCheck(api_key))] if api_key else [])
    (chat_schema, text_schema), components = msgspec.json.schema_components(
        [ChatCompletionRequest, CompletionRequest], ref_template="#/components/schemas/{name}"
    )
    for kind in (ChatCompletionRequest, CompletionRequest):
        components[kind.__name__]["properties"]["model"] = {"enum": [engine.name, None]}
    model_card = {
        "id": engine.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "foredraft",
        "max_model_len": engine.service.inputs.max_context,
    }

    @authenticated.post("/v1/chat/completions", openapi_extra=_request_body(chat_schema))
    async def chat_completions(request: Request) -> Response:
        return CompletionResponse(engine, request, ChatCompletionRequest)

    @authenticated.post("/v1/completions", openapi_extra=_request_body(text_schema))
    async def completions(request: Request) -> Response:
        return CompletionResponse(engine, request, CompletionRequest)

    @authenticated.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model_card]})

    @authenticated.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        engine.check_model(name)
        return json_response(model_card)

    @authenticated.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        engine.service.check_health()
        return json_response({"status": "ok"})

    app.include_router(authenticated)
    for error_type in (ApiError, ForedraftError, HTTPException):
        app.add_exception_handler(error_type, _error_response)
    app.add_middleware(_RequestLogger, metrics=engine.metrics)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(components)
    return app


def _request_body(schema: Json) -> dict[str, Any]:
    """Describes a route's body for OpenAPI. FastAPI cannot, because msgspec parses the body."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def _error_response(request: Request, error: Exception) -> Response:
    return ApiError.of(error).response()


class _RequestLogger:
    """Counts and logs each request by its route's pattern, never by text that a client wrote."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        started, status = time.perf_counter(), _CLIENT_LEFT

        async def send_and_record(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        await self._app(scope, receive, send_and_record)
        route = getattr(scope.get("route"), "path", "other")
        self._metrics.count_request(route, status)
        if route not in ("/health", "/metrics"):
            _log.info("%s %d in %.2f s", route, status, time.perf_counter() - started)
