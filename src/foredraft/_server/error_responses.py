"""Gives an error the form that the clients of the request's route expect."""

from fastapi import Response
from starlette.types import Scope

from foredraft._server.errors import ApiError, json_response
from foredraft._server.messages.writer import anthropic_error


def error_response(error: ApiError, scope: Scope) -> Response:
    body = anthropic_error(error) if "/v1/messages" in scope["path"] else error.body
    return json_response(body, error.status, error.headers)
