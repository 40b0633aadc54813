"""The server's routes and middleware."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from foredraft._server import choices, tokens
from foredraft._server.api_key import KeyCheck
from foredraft._server.async_engine import AsyncEngine
from foredraft._server.chat import ChatCompletionRequest
from foredraft._server.completions import CompletionRequest
from foredraft._server.error_responses import error_response
from foredraft._server.errors import ApiError, Json, json_response
from foredraft._server.messages import request as messages
from foredraft._server.origins import OriginPolicy
from foredraft._server.request_log import RequestLogger
from foredraft._server.response import GenerationResponse, TokenizerResponse
from foredraft._server.responses import request as responses
from foredraft._server.route_hints import RouteHints, method_not_allowed
from foredraft._types.errors import ForedraftError

_LOADING_RETRY_SECONDS = 5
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
        partial(TokenizerResponse, job=tokens.count_response_tokens),
    ),
    "/v1/messages": (
        messages.MessagesRequest,
        partial(GenerationResponse, parser=messages.parse_request),
    ),
    "/v1/messages/count_tokens": (
        messages.TokenCountRequest,
        partial(TokenizerResponse, job=tokens.count_message_tokens),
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
        components[kind.__name__]["properties"]["model"] = {"enum": [*engine.names.accepted, None]}
        name = path.removeprefix("/v1").strip("/").replace("/", "_")
        route = authenticated.post(path, name=name, openapi_extra=_request_body(schema))
        route(_endpoint(engine, respond))
    model_cards = {name: _model_card(name, engine) for name in engine.names.accepted}

    @authenticated.get("/v1/models")
    async def models() -> Response:
        cards = [model_cards[name] for name in engine.names.listed]
        return json_response({"object": "list", "data": cards, "has_more": False})

    @authenticated.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        engine.names.check(name)
        return json_response(model_cards[name])

    @authenticated.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        engine.service.check_health()
        return json_response({"status": "ok"})

    app.include_router(authenticated)
    hints = RouteHints(app)
    for error_type in (ApiError, ForedraftError, HTTPException):
        app.add_exception_handler(error_type, partial(_error_response, hints))
    app.add_middleware(origins.middleware)
    app.add_middleware(RequestLogger, metrics=engine.metrics, hints=hints)
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(components)
    return app


def make_loading_app(origins: OriginPolicy) -> ASGIApp:
    """Answers every request until there is an engine. It checks no key, so it names no model."""

    async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
        message = "the model is loading; try again shortly"
        headers = {"Retry-After": str(_LOADING_RETRY_SECONDS)}
        error = ApiError(503, message, code="model_loading", headers=headers)
        await error_response(error, scope)(scope, receive, send)

    return origins.middleware(refuse)


def _model_card(name: str, engine: AsyncEngine) -> Json:
    return {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "foredraft",
        "max_model_len": engine.service.inputs.max_context,
        # Anthropic's clients read these.
        "type": "model",
        "display_name": name,
        "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
    }


def _endpoint(engine: AsyncEngine, respond: _Respond) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        return respond(engine, request)

    return endpoint


def _request_body(schema: Json) -> dict[str, Any]:
    """Describes a route's body for OpenAPI. FastAPI cannot, because msgspec parses the body."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def _error_response(hints: RouteHints, request: Request, error: Exception) -> Response:
    match error:
        case HTTPException(status_code=404):
            error = hints.not_found(request.scope)
        case HTTPException(status_code=405, headers={"Allow": allow}):
            error = method_not_allowed(request.scope, allow)
    return error_response(ApiError.of(error), request.scope)
