"""Turns exceptions into error responses in OpenAI's format."""

import logging
import traceback
from collections.abc import Mapping
from typing import Any

import msgspec
from fastapi import Response
from starlette.exceptions import HTTPException

from foredraft._types.errors import ClosedError, ContextError, ForedraftError, OptionError

_log = logging.getLogger("foredraft")

Json = dict[str, Any]

_LONGEST_MESSAGE = 600


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        kind = "server_error" if status >= 500 else "invalid_request_error"
        param = param and param[:_LONGEST_MESSAGE]
        self.body: Json = {
            "error": {
                "message": message[:_LONGEST_MESSAGE],
                "type": kind,
                "param": param,
                "code": code,
            }
        }

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        match error:
            case ApiError():
                return error
            case HTTPException():
                return cls(error.status_code, error.detail, headers=error.headers)
            case ContextError():
                return cls(400, str(error), code="context_length_exceeded")
            case OptionError():
                return cls(400, str(error))
            case ClosedError():
                return cls(503, "the server is shutting down", code="shutting_down")
            case ForedraftError():
                return cls(500, str(error))
        # Only the type and the traceback are logged, because the message might quote a prompt.
        where = "".join(traceback.format_tb(error.__traceback__))
        _log.error("A request failed with %s at:\n%s", type(error).__name__, where)
        return cls(500, "the server failed on this request; its log says where")


def overloaded(reason: str) -> ApiError:
    message = f"{reason}; try again shortly"
    return ApiError(503, message, code="overloaded", headers={"Retry-After": "1"})


def json_response(
    body: Mapping[str, Any], status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")
