"""Tensors in files, and views that undo a format's way of storing them.

They are read in chunks. A memory-mapped tensor would count as resident beside its packed copy.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from foredraft._checkpoint import encodings
from foredraft._checkpoint.encodings import ByteRows
from foredraft._checkpoint.weight_files import WeightFile
from foredraft._types.errors import ForedraftError

_CHUNK_BYTES = 1 << 20  # A chunk this small is still in the CPU's cache when it is packed.

_ViewT = TypeVar("_ViewT", bound="StoredTensor")


@dataclass(frozen=True)
class StoredTensor:
    file: WeightFile
    offset: int
    dtype: str  # In lower case, such as bf16 or q4_k.
    shape: tuple[int, ...]

    @property
    def path(self) -> Path:
        """The file's path. Asking for it, or for any values, downloads the model's weights."""
        return self.file.fetch()

    @property
    def row_bytes(self) -> int:
        """The size of one row. A vector counts as a single row."""
        return encodings.row_bytes(self.dtype, self.shape[-1])

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    def chunks(self) -> Iterator[ByteRows]:
        """Yields all the rows in order, in arrays of the shape [rows, row_bytes]."""
        return self._read(max(1, _CHUNK_BYTES // self.row_bytes))

    def read_floats(self) -> NDArray[np.float32]:
        return encodings.to_floats(self.dtype, np.concatenate(list(self.chunks()))).ravel()

    def rows(self, span: range) -> Self:
        """Returns a view of some consecutive rows of a matrix."""
        offset = self.offset + span.start * self.row_bytes
        return replace(self, offset=offset, shape=(len(span), self.shape[1]))

    def view_as(self, view: type[_ViewT], **fields: Any) -> _ViewT:
        return view(**vars(self) | fields)

    def _read(self, rows_at_a_time: int) -> Iterator[ByteRows]:
        path, step = self.path, rows_at_a_time * self.row_bytes
        for start in range(0, self.size, step):
            size = min(step, self.size - start)
            try:
                data = np.fromfile(path, np.uint8, size, offset=self.offset + start)
            except OSError as error:
                raise ForedraftError(f"cannot read {path}: {error}") from None
            if len(data) < size:
                raise ForedraftError(f"{path} was truncated while it was being read")
            yield data.reshape(-1, self.row_bytes)


StoredTensors = dict[str, StoredTensor]


class PlusOne(StoredTensor):
    """A vector whose values are stored minus 1, as the weights of Gemma's norms are."""

    def read_floats(self) -> NDArray[np.float32]:
        return super().read_floats() + 1


@dataclass(frozen=True)
class Interleaved(StoredTensor):
    """A query or key tensor whose file puts rows i and i + head_dim / 2 of each head together.

    Reading restores Hugging Face's order, in which rope pairs the two halves of a head.
    """

    head_dim: int

    def chunks(self) -> Iterator[ByteRows]:
        if len(self.shape) == 1:
            yield self._in_order(next(self._read(1)).reshape(self.shape[0], -1)).reshape(1, -1)
        else:
            yield from map(self._in_order, self._read(self.head_dim))

    def _in_order(self, rows: ByteRows) -> ByteRows:
        pairs = rows.reshape(-1, self.head_dim // 2, 2, rows.shape[1])
        return pairs.swapaxes(1, 2).reshape(rows.shape)


@dataclass(frozen=True)
class Transposed(StoredTensor):
    """A tensor whose rows are consecutive columns of `whole`, from the column `first` on."""

    whole: StoredTensor
    first: int

    @classmethod
    def part_of(cls, whole: StoredTensor, part: int, parts: int) -> "Transposed":
        *inputs, columns = whole.shape
        first, end = columns * part // parts, columns * (part + 1) // parts
        return whole.view_as(cls, shape=(end - first, *inputs), whole=whole, first=first)

    def rows(self, span: range) -> Self:
        return replace(self, first=self.first + span.start, shape=(len(span), self.shape[1]))

    def chunks(self) -> Iterator[ByteRows]:
        stored = np.concatenate(list(self.whole.chunks()))
        cells = stored.view(f"u{encodings.row_bytes(self.dtype, 1)}")
        rows = np.ascontiguousarray(cells[:, self.first : self.first + self.shape[0]].T)
        yield rows.view(np.uint8).reshape(-1, self.row_bytes)
