"""Reads and validates a request's body. An error names the field that is wrong."""

import asyncio
import re
from typing import Any, TypeVar

import msgspec
from fastapi import Request
from starlette.requests import ClientDisconnect

from foredraft._server import limits
from foredraft._server.errors import ApiError, Json
from foredraft._server.fields import own_fields
from foredraft._server.json_size import JsonSize
from foredraft._server.memory import MemoryClaim

_Body = TypeVar("_Body", bound=msgspec.Struct)
_Value = TypeVar("_Value")

_GRAMMAR_FIELDS = ("response_format", "tools", "regex")
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_ESCAPE = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.I)


async def receive_body(request: Request, claim: MemoryClaim) -> bytearray:
    """Also claims the memory that the body will take once it is parsed."""
    # A web page can post other content types to a local port with no CORS preflight.
    content_type = request.headers.get("content-type", "").partition(";")[0]
    if content_type.strip().lower() != "application/json":
        raise ApiError(415, "the body must be JSON, with the header Content-Type: application/json")
    _check_bytes(int(request.headers.get("content-length", 0)))
    data, size = bytearray(), JsonSize()
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for chunk in request.stream():
                size.add(chunk)
                _check_bytes(size.bytes)
                size.check()
                claim.grow(len(chunk), "upload")
                data += chunk
    except (TimeoutError, ClientDisconnect):
        message = f"the body did not arrive in {limits.BODY_SECONDS} seconds"
        raise ApiError(408, message, headers={"Connection": "close"}) from None
    claim.grow(size.parsed_bytes)
    return data


def parse_fields(given: Json, kind: type[_Body]) -> _Body:
    fields = own_fields(given, kind.__struct_fields__)
    sizes = {
        name: len(msgspec.json.encode(fields[name])) for name in _GRAMMAR_FIELDS if name in fields
    }
    if sum(sizes.values()) > limits.SCHEMA_BYTES:
        message = f"{' with '.join(sizes)} is over the limit of {limits.SCHEMA_BYTES} bytes"
        raise ApiError(400, message, param=max(sizes, key=sizes.__getitem__))
    return convert(fields, kind)


def convert(value: object, kind: type[_Value], path: str = "") -> _Value:
    """`path` says where in the body the value is."""
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise _validation_error(str(error), path) from None


def _check_bytes(count: int) -> None:
    if count > limits.BODY_BYTES:
        raise ApiError(413, f"the body is over the limit of {limits.BODY_BYTES} bytes")


def parse_json(data: bytearray) -> Json:
    too_deep = f"the body is nested more than {limits.NESTING} levels deep"
    try:
        text = _without_lone_surrogates(data.removeprefix(b"\xef\xbb\xbf"))
        body = msgspec.json.decode(text, type=Json)
    except RecursionError:
        raise ApiError(400, too_deep) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(400, f"the body is not a JSON object: {error}") from None
    level: list[Any] = [body]  # The objects and arrays at one depth.
    for _ in range(limits.NESTING):
        members = (each.values() if type(each) is dict else each for each in level)
        level = [item for each in members for item in each if type(item) in (dict, list)]
    if level:
        raise ApiError(400, too_deep)
    return body


def _without_lone_surrogates(data: bytearray) -> bytes | bytearray:
    """A client that cuts an emoji in half sends one in every later turn. It becomes U+FFFD."""
    if not _SURROGATE.search(data):
        return data
    return _ESCAPE.sub(lambda match: rb"\ufffd" if match[1] else match[0], data)


def _validation_error(error: str, prefix: str) -> ApiError:
    """Rewrites a message of msgspec, which has the form: problem - at `$.path`."""
    location = re.search(r" - at (?:`key` in )?`\$\.?([^`]*)`$", error)
    problem, path = (error[: location.start()], location[1]) if location else (error, "")
    path = ".".join(filter(None, [prefix, path])).replace(".[", "[")
    field = re.fullmatch(r"Object (contains unknown|missing required) field `(.*)`", problem, re.S)
    if not field:
        problem = problem.replace("`", "").replace("Invalid enum value", "unsupported value")
        message = f"{path or 'the body'}: {problem[0].lower()}{problem[1:]}"
        return ApiError(400, message, param=path or None, code="invalid_value")
    path = f"{path}.{field[2]}".removeprefix(".")
    if field[1] == "missing required":
        return ApiError(400, f"{path} is required", param=path, code="missing_required_parameter")
    return ApiError(400, f"{path} is not supported", param=path, code="unsupported_parameter")
