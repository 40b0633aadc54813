"""Decides which web pages may use the server.

A browser lets a page read another origin's response only if CORS headers allow it. But by DNS
rebinding, a page can make a server on loopback seem to be its own origin. A key stops that. Without
one, the server must refuse such requests itself.
"""

import ipaddress
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from foredraft._server.error_responses import error_response
from foredraft._server.errors import ApiError
from foredraft._types.errors import OptionError

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([^\s/?#@*,]+)/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_BROWSER = re.compile("AppleWebKit/|Gecko/")


@dataclass(frozen=True)
class OriginPolicy:
    allowed: Sequence[str] = ()
    # Whether a request that arrives on loopback is refused if it comes from any other page.
    guards_loopback: bool = True

    def middleware(self, app: ASGIApp) -> ASGIApp:
        if self.allowed:
            app = CORSMiddleware(
                app,
                allow_origins=self.allowed,
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                allow_private_network=True,
                expose_headers=["Retry-After"],
            )
        return _OriginGuard(app, self._refusal) if self.guards_loopback else app

    def _refusal(self, scope: Scope) -> str | None:
        headers, (address, *_) = Headers(scope=scope), scope.get("server") or ("",)
        if "*" in self.allowed or not _is_loopback(address):
            return None
        if (origin := headers.get("origin")) is not None:
            return None if origin in self.allowed else f"the origin {origin!r:.200} is not allowed"
        # A page's GET to its own origin has no Origin header, and differs only in its Host. But so
        # do requests through a proxy, and these are let through unless they come from a browser.
        host = headers.get("host", "")
        if (
            scope["method"] == "POST"
            or scope["path"] == "/health"
            or not _BROWSER.search(headers.get("user-agent", ""))
            or _is_loopback(re.sub(r":\d+$", "", host).strip("[]"))
            or any(each.partition("://")[2] == host for each in self.allowed)
        ):
            return None
        return f"a browser may not reach this server as {host!r:.200}"


def read_origins(given: Sequence[str] | str) -> list[str]:
    """Returns the origins as browsers write them. A string may hold several, with commas."""
    origins = []
    for text in given.split(",") if isinstance(given, str) else given:
        if match := _ORIGIN.fullmatch(text.strip().lower()):
            origins.append(
                f"{match[1]}://{match[2].removesuffix(_DEFAULT_PORTS.get(match[1], ''))}"
            )
        elif text.strip() in ("*", "null"):
            origins.append(text.strip())
        else:
            raise OptionError(
                f"allow_origin cannot be {text!r:.200}: expected *, or a scheme and a host with no "
                "path, such as http://localhost:5173"
            )
    return origins


class _OriginGuard:
    def __init__(self, app: ASGIApp, refusal: Callable[[Scope], str | None]) -> None:
        self._app = app
        self._refusal = refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and (refusal := self._refusal(scope)):
            message = f"{refusal}; start the server with --allow-origin for that page"
            app = error_response(ApiError(403, message, code="origin_not_allowed"), scope)
        await app(scope, receive, send)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    return f".{host.lower()}".endswith(".localhost")
