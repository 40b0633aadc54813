"""Tells a client that has the wrong path or method what to use instead."""

from fastapi import FastAPI
from starlette.types import Scope

from foredraft._server.errors import ApiError


class RouteHints:
    def __init__(self, app: FastAPI) -> None:
        """Reads the routes from the app's schema, so the app must have all of them by now."""
        self._methods = {
            route: [method.upper() for method in operations]
            for route, operations in app.openapi()["paths"].items()
        }
        if app.openapi_url:
            self._methods[app.openapi_url] = ["GET"]

    @property
    def routes(self) -> list[str]:
        return list(self._methods)

    def not_found(self, scope: Scope) -> ApiError:
        # An error's message is cut at 600 characters, and a long path must not cost it the routes.
        problem = f"Not Found: there is no route {scope['path']!r:.80}"
        routes = ", ".join(
            f"{method} {route}" for route, methods in self._methods.items() for method in methods
        )
        parts = problem, self.for_path(scope), f"the routes are {routes}"
        return ApiError(404, "; ".join(filter(None, parts)), code="route_not_found")

    def for_path(self, scope: Scope) -> str | None:
        """Explains a path that is no route. The hint has no client's text, so it is safe to log."""
        path = _route_path(scope).rstrip("/")
        if path in ("", "/v1"):
            return (
                "this server has no web page; the base URL ends in /v1 for OpenAI's clients, and "
                "has no /v1 for Anthropic's"
            )
        if self._is_route(f"/v1{path}"):
            return "add /v1 to the end of the client's base URL"
        if self._is_route(path.removeprefix("/v1")):
            if path.startswith("/v1/v1/"):
                return "the path has /v1 twice, so remove /v1 from the client's base URL"
            return "this route has no /v1 before it"
        if path.startswith("/v1/responses/"):
            return "this server stores no responses; use POST /v1/responses alone"
        # Both /chat/completions and /completions may end the path, and the longer one was meant.
        for route in sorted(self._methods, key=len, reverse=True):
            if path.endswith(route.removeprefix("/v1")):
                return f"did you mean {route}? If so, check the client's base URL"
        if path.startswith(("/api/", "/v1/api/")):
            return (
                "this server does not have Ollama's API; set the client to use OpenAI's, with a "
                "base URL that ends in /v1"
            )
        return None

    def _is_route(self, path: str) -> bool:
        """A route with a parameter, such as a model's name, takes any path that begins like it."""
        starts = tuple(route.partition("{")[0] for route in self._methods if "{" in route)
        return path in self._methods or path.startswith(starts)


def method_not_allowed(scope: Scope, allow: str) -> ApiError:
    """`allow` is the router's Allow header. HEAD is in it wherever GET is, and is never meant."""
    methods = " or ".join(method for method in allow.split(", ") if method != "HEAD")
    message = f"Method Not Allowed: use {methods} for {scope['path']!r:.80}"
    return ApiError(405, message, code="method_not_allowed", headers={"Allow": allow})


def _route_path(scope: Scope) -> str:
    """Ray Serve can put the routes under a prefix."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", ""))
