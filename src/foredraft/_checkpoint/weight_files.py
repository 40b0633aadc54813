"""A file of weights, whose header can be read before the file is downloaded.

The header tells whether a model is supported and whether it fits. So a download starts only when
a tensor's values are first needed, after every check has passed.
"""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from foredraft._types.errors import ForedraftError

_FIRST_READ_BYTES = 1 << 16  # Most safetensors headers are smaller than this.
_LENGTH = struct.Struct("<Q")


class WeightFile(Protocol):
    """Two files are equal only if they hold the same bytes, so equal files can share weights."""

    @property
    def name(self) -> str:
        """What errors call the file."""

    @property
    def size(self) -> int: ...

    def peek(self, offset: int, count: int) -> bytes:
        """Reads a small part of the file, without downloading the rest."""

    def fetch(self) -> Path:
        """Returns the file's path, once all of the model's weights are on disk."""


@dataclass(frozen=True)
class LocalFile:
    path: Path
    size: int
    mtime_ns: int  # Keeps a rewritten file from matching weights that are already loaded.

    @classmethod
    def at(cls, path: Path) -> "LocalFile":
        try:
            status = path.stat()
        except OSError as error:
            raise ForedraftError(f"cannot read {path}: {error.strerror}") from None
        return cls(path, status.st_size, status.st_mtime_ns)

    @property
    def name(self) -> str:
        return str(self.path)

    def peek(self, offset: int, count: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                return file.read(count)
        except OSError as error:
            raise ForedraftError(f"cannot read {self.path}: {error.strerror}") from None

    def fetch(self) -> Path:
        return self.path


class HeaderReader:
    """Reads a file from its start. It reads ahead by doubling, so a header takes few requests."""

    def __init__(self, file: WeightFile) -> None:
        self._file = file
        self._data = b""
        self.offset = 0

    def read(self, count: int) -> bytes:
        start, end = self.offset, self.offset + count
        if end > (held := len(self._data)):
            if end <= (size := self._file.size):
                ahead = min(max(end, 2 * held, _FIRST_READ_BYTES), size)
                self._data += self._file.peek(held, ahead - held)
            if end > len(self._data):
                raise ValueError("the header runs past the end")
        self.offset = end
        return self._data[start:end]

    def read_held_strings(self, most: int) -> list[str]:
        """Reads strings that each follow a 64-bit length, as far as the bytes read ahead go.

        A vocabulary has so many that two calls of `read` for each would slow the start.
        """
        data, offset, strings = self._data, self.offset, []
        unpack, held = _LENGTH.unpack_from, len(data)
        for _ in range(most):
            start = offset + 8
            if start > held or (end := start + unpack(data, offset)[0]) > held:
                break
            strings.append(data[start:end].decode("utf-8", "replace"))
            offset = end
        self.offset = offset
        return strings


def damaged(file: WeightFile, problem: Exception) -> ForedraftError:
    return ForedraftError(
        f"{file.name} is truncated or damaged ({problem!s:.200}); replace it with an intact copy"
    )
