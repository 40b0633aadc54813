"""Reads the server's API key, and checks the key that clients send."""

import hashlib
import hmac
import os

from fastapi import Request

from foredraft._server.errors import ApiError
from foredraft._types.errors import OptionError

_KEY_VARIABLE = "FOREDRAFT_API_KEY"


def read_key(given: str | None) -> bytes | None:
    """Returns the given key, or else the key in the environment.

    An empty key is refused. It most likely comes from a shell variable that was never set, and must
    not leave the server open.
    """
    key = os.environ.get(_KEY_VARIABLE) if given is None else given
    if key is not None and not key.strip():
        raise OptionError(f"the API key is empty; give one, or unset --api-key and {_KEY_VARIABLE}")
    return None if key is None else os.fsencode(key.strip())


class KeyCheck:
    def __init__(self, key: bytes) -> None:
        # Comparing digests keeps the time of the check from revealing the key's length.
        self._digest = hashlib.sha256(key).digest()

    async def __call__(self, request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        bearer = key if scheme.lower() == "bearer" else ""
        if not (self._matches(bearer) or self._matches(request.headers.get("x-api-key", ""))):
            raise ApiError(
                401,
                "the API key is missing or wrong; send it as Authorization: Bearer KEY, or as "
                "x-api-key",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )

    def _matches(self, key: str) -> bool:
        # Starlette decodes headers as Latin-1, in which some bytes of UTF-8 are white space.
        given = hashlib.sha256(key.encode("latin-1").strip()).digest()
        return hmac.compare_digest(given, self._digest)
