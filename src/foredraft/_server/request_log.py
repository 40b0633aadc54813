"""Counts and logs each request, without any text that a client wrote.

A path can hold a key, a prompt or a terminal's control characters. So a request is known by its
route's pattern. If it reached no route, the log shows only the words of its path that are listed
here or are in a route, and the metrics count it as "other".
"""

import logging
import time
from http import HTTPMethod

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from foredraft._server.metrics import Metrics
from foredraft._server.route_hints import RouteHints

_log = logging.getLogger("foredraft")

_CLIENT_LEFT = 499  # The status that nginx logs when a client disconnects first.
_LOGGED_SEGMENTS = 8
# These are in the paths that clients of OpenAI, Ollama, llama.cpp and vLLM, and browsers, ask for.
_FOREIGN_SEGMENTS = {
    *("assistants", "audio", "batches", "conversations", "embeddings", "files", "images"),
    *("moderations", "openai", "realtime", "speech", "transcriptions", "cancel", "compact"),
    *("api", "embed", "generate", "ps", "pull", "show", "tags", "version"),
    *("completion", "embedding", "infill", "props", "rerank", "score", "slots"),
    *("docs", "favicon.ico", "healthz", "ping", "robots.txt"),
}


class RequestLogger:
    def __init__(self, app: ASGIApp, metrics: Metrics, hints: RouteHints) -> None:
        self._app = app
        self._metrics = metrics
        self._hints = hints
        own_segments = {segment for route in hints.routes for segment in route.split("/")}
        self._known_segments = own_segments | _FOREIGN_SEGMENTS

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
        route = getattr(scope.get("route"), "path", None)
        self._metrics.count_request(route or "other", status)
        outcome = f"{status} in {time.perf_counter() - started:.2f} s"
        if route is None:
            hint = self._hints.for_path(scope) if status == 404 else None
            path = self._redacted(scope["path"])
            _log.info("%s %s %s%s", _method(scope), path, outcome, f": {hint}" if hint else "")
        elif status == 405:
            _log.info("%s %s %s", _method(scope), route, outcome)
        elif route not in ("/health", "/metrics"):
            _log.info("%s %s", route, outcome)

    def _redacted(self, path: str) -> str:
        segments = path.split("/", _LOGGED_SEGMENTS)
        return "/".join(each if each in self._known_segments else "*" for each in segments)


def _method(scope: Scope) -> str:
    return scope["method"] if scope["method"] in HTTPMethod.__members__ else "*"
