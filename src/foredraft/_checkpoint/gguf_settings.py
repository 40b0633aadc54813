"""Validated access to the keys that describe a GGUF file's model."""

from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from foredraft._checkpoint import encodings
from foredraft._checkpoint.gguf_file import GgufFile
from foredraft._types.errors import ForedraftError

ROPE_DIVISORS = "rope_freqs.weight"

# Google's own files of Gemma 3 describe the image encoder that their mmproj file holds.
_OTHER_TOWERS = ("vision.", "mm.")
_BlockCount = Annotated[int, Meta(ge=1, le=1024)]


class GgufSettings:
    """Keys are asked for without the architecture's prefix. An error names the key and its file.

    It remembers which keys were read, so that one which would change the arithmetic is not ignored.
    """

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self._file = file
        self._prefix = f"{architecture}."
        self._read: set[str] = set()
        self.tensors = dict(file.tensors)  # Those that hold settings are removed as they are read.

    def get(self, key: str, annotation: Any = Any, default: Any = None) -> Any:
        self._read.add(self._prefix + key)
        return self._file.setting(self._prefix + key, annotation, default)

    @property
    def blocks(self) -> int:
        return int(self.get("block_count", _BlockCount))

    def per_block(self, key: str, annotation: Any) -> list[Any]:
        """Reads a key that holds one value for all the blocks, or a list with one for each."""
        blocks = self.blocks
        one_each = Annotated[list[annotation], Meta(min_length=blocks, max_length=blocks)]
        value = self.get(key, annotation | one_each)
        return value if isinstance(value, list) else [value] * blocks

    def expect(self, key: str, value: Any) -> None:
        """Refuses the file unless the key is absent or has this value."""
        if self.get(key, default=value) != value:
            raise self.unsupported(key)

    def refuse_unread(self) -> None:
        """A key that has not been read must be 0, which turns off what it describes."""
        towers = tuple(self._prefix + each for each in _OTHER_TOWERS)
        for key in self._file.metadata:
            if key.startswith(self._prefix) and not (key in self._read or key.startswith(towers)):
                self.expect(key.removeprefix(self._prefix), 0)

    def unsupported(self, key: str) -> ForedraftError:
        return ForedraftError(
            f"{self._file.name} sets {key:.80} to {self.get(key)!r:.80}, which is not supported"
        )

    def rope_divisors(self, pairs: int) -> tuple[float, ...]:
        """Reads what each of rope's frequencies is divided by. This downloads no weights."""
        tensor = self.tensors.pop(ROPE_DIVISORS, None)
        if tensor and tensor.shape == (pairs,) and tensor.dtype in encodings.PLAIN_BYTES:
            data = np.frombuffer(tensor.file.peek(tensor.offset, tensor.size), np.uint8)
            if np.all((values := encodings.to_floats(tensor.dtype, data)) > 0):
                return tuple(values.tolist())
        raise self.misfit_divisors()

    def misfit_divisors(self) -> ForedraftError:
        if ROPE_DIVISORS not in self._file.tensors:
            return ForedraftError(f"{self._file.name} lacks the tensor {ROPE_DIVISORS}")
        return ForedraftError(
            f"{ROPE_DIVISORS} of {self._file.name} does not fit its other settings"
        )
