"""The server's routes and middleware."""

import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foredraft._server import choices, tokens
from foredraft._server.api_key import KeyCheck
from foredraft._server.async_engine import AsyncEngine
from foredraft._server.chat import ChatCompletionRequest
from foredraft._server.completions import CompletionRequest
from foredraft._server.error_responses import error_response
from foredraft._server.errors import ApiError, Json, json_response
from foredraft._server.messages import request as messages
from foredraft._server.metrics import Metrics
from foredraft._server.origins import OriginPolicy
from foredraft._server.response import GenerationResponse, TokenizerResponse
from foredraft._server.responses import request as responses
from foredraft._types.errors import ForedraftError

_log = logging.getLogger("foredraft")

_CLIENT_LEFT = 499  # The status that nginx logs when a client disconnects first.
_Respond = Callable[[AsyncEngine, Request], Response]


def _choices(kind: type[ChatCompletionRequest | CompletionRequest]) -> _Respond:
    return partial(GenerationResponse, parser=partial(choices.parse_request, kind))


# For each route that takes a body: the body's type, and what answers it.
_POST_ROUTES: dict[str, tuple[type[msgspec.Struct], _Respond]] = {
    "/v1/chat/completions": (ChatCompletionRequest, _choices(ChatCompletionRequest)),
    "/v1/completions": (CompletionRequest, _choices(CompletionRequest)),
    "/v1/responses": (
        responses.ResponsesRequest,
        partial(GenerationResponse, parser=responses.parse_request),
    ),
    "/v1/responses/input_tokens": (
        responses.ResponsesRequest,
        partial(TokenizerResponse, job=tokens.count_input_tokens),
    ),
    "/v1/messages": (
        messages.MessagesRequest,
        partial(GenerationResponse, parser=messages.parse_request),
    ),
    "/v1/messages/count_tokens": (
        messages.TokenCountRequest,
        partial(TokenizerResponse, job=tokens.count_tokens),
    ),
    "/tokenize": (tokens.TokenizeRequest, partial(TokenizerResponse, job=tokens.tokenize)),
    "/detokenize": (tokens.DetokenizeRequest, partial(TokenizerResponse, job=tokens.detokenize)),
}


def make_app(engine: AsyncEngine, api_key: bytes | None, origins: OriginPolicy) -> FastAPI:
    # FastAPI's documentation pages are off, because they load scripts from other hosts.
    app = FastAPI(title="foredraft", version=version("foredraft"), docs_url=None, redoc_url=None)
    authenticated = APIRouter(dependencies=[Depends(KeyCheck(api_key))] if api_key else [])
    schemas, components = msgspec.json.schema_components(
        [kind for kind, _ in _POST_ROUTES.values()], ref_template="#/components/schemas/{name}"
    )
    for (path, (kind, respond)), schema in zip(_POST_ROUTES.items(), schemas, strict=True):
        components[kind.__name__]["properties"]["model"] = {"enum": [engine.name, None]}
        name = path.removeprefix("/v1").strip("/").replace("/", "_")
        route = authenticated.post(path, name=name, openapi_extra=_request_body(schema))
        route(_endpoint(engine, respond))
    model_card = {
        "id": engine.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "foredraft",
        "max_model_len": engine.service.inputs.max_context,
        # Anthropic's clients read these.
        "type": "model",
        "display_name": engine.name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
    }

    @authenticated.api_route(
        "/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False
    )
    async def stored_response() -> Response:
        raise ApiError(404, "this server stores no responses; use POST /v1/responses alone")

    @authenticated.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [model_card], "has_more": False})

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
    app.add_middleware(origins.middleware)
    app.add_middleware(_RequestLogger, metrics=engine.metrics)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(components)
    return app


def _endpoint(engine: AsyncEngine, respond: _Respond) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        return respond(engine, request)

    return endpoint


def _request_body(schema: Json) -> dict[str, Any]:
    """Describes a route's body for OpenAPI. FastAPI cannot, because msgspec parses the body."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def _error_response(request: Request, error: Exception) -> Response:
    return error_response(ApiError.of(error), request.scope)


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
