"""Measures a JSON text as it arrives, to know what parsing it would cost."""

from foredraft._server import limits
from foredraft._server.errors import ApiError

_SLICE_BYTES = 1 << 16


class JsonSize:
    """The counts are exact enough for valid JSON. The parser refuses the rest."""

    def __init__(self) -> None:
        self.bytes = 0
        self._commas = self._brackets = self._quotes = 0
        self._backslash = b""  # One that ended the text so far, and escapes the next byte.
        self._is_ascii = True

    @property
    def objects(self) -> int:
        """The number of objects, arrays and strings."""
        return self._brackets + self._quotes // 2

    @property
    def values(self) -> int:
        return self._commas + self._brackets

    @property
    def parsed_bytes(self) -> int:
        """About how much memory the values take, with the copies that make a prompt of them."""
        # One wide character makes Python store each of a string's characters in four bytes.
        width = 1 if self._is_ascii else 4
        return (1 + 2 * width) * self.bytes + 48 * self.values + 200 * self.objects

    def check(self) -> None:
        if self.objects > limits.JSON_OBJECTS:
            message = f"the body has over {limits.JSON_OBJECTS} objects, arrays and strings"
            raise ApiError(400, message)
        if self.values > limits.JSON_VALUES:
            raise ApiError(400, f"the body has over {limits.JSON_VALUES} values")

    def add_text(self, data: bytes) -> None:
        """Adds a text of its own, wherever the one before it was cut off."""
        self._quotes, self._backslash = self._quotes + self._quotes % 2, b""
        self.add(data)

    def add(self, data: bytes) -> None:
        self.bytes += len(data)
        for start in range(0, len(data), _SLICE_BYTES):
            text = self._backslash + data[start : start + _SLICE_BYTES]
            text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
            self._backslash = b"\\" if text.endswith(b"\\") else b""
            self._is_ascii &= text.isascii() and b"\\u" not in text
            parts = text.split(b'"')
            outside_strings = b"".join(parts[self._quotes % 2 :: 2])
            self._quotes += len(parts) - 1
            self._commas += outside_strings.count(b",")
            self._brackets += outside_strings.count(b"[") + outside_strings.count(b"{")
