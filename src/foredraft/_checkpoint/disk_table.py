"""A lookup table that stays in its file, because it is large and a pass needs few of its rows."""

import os
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from foredraft._checkpoint import encodings
from foredraft._checkpoint.tensors import StoredTensor
from foredraft._types.errors import ForedraftError


class DiskTable:
    """Keeps the file open for as long as it lives. Several threads may read at once."""

    def __init__(self, tensor: StoredTensor) -> None:
        self._tensor, self._path, self._row_bytes = tensor, tensor.path, tensor.row_bytes
        try:
            self._descriptor = os.open(self._path, os.O_RDONLY)
        except OSError as error:
            raise ForedraftError(f"cannot read {self._path}: {error.strerror}") from None
        weakref.finalize(self, os.close, self._descriptor)

    def read(self, tokens: Sequence[int] | NDArray[np.integer]) -> NDArray[np.float32]:
        """Returns the tokens' rows, as [len(tokens), width]."""
        if not len(tokens):
            return np.empty((0, self._tensor.shape[1]), np.float32)
        data = np.frombuffer(b"".join(self._row(int(token)) for token in tokens), np.uint8)
        return encodings.to_floats(self._tensor.dtype, data.reshape(len(tokens), -1))

    def _row(self, token: int) -> bytes:
        if not 0 <= token < self._tensor.shape[0]:
            raise IndexError(f"the table has no row {token}")
        size = self._row_bytes
        try:
            row = os.pread(self._descriptor, size, self._tensor.offset + token * size)
        except OSError as error:
            raise ForedraftError(f"cannot read {self._path}: {error.strerror}") from None
        if len(row) < size:
            raise ForedraftError(f"{self._path} was truncated while the model was using it")
        return row
