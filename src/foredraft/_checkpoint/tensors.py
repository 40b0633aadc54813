"""Tensors in files, and views that undo a format's way of storing them.

They are read in chunks. A memory-mapped tensor would count as resident beside its packed copy.
"""

import math
from collections.abc import Iterator, Sequence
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
_SEEK_BYTES = 1 << 16  # Reading through a shorter gap is cheaper than starting another read.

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
        """The size of one row, which is the last axis. A vector counts as a single row."""
        return encodings.row_bytes(self.dtype, self.shape[-1])

    @property
    def size(self) -> int:
        return math.prod(self.shape[:-1]) * self.row_bytes

    @property
    def unit_bytes(self) -> int:
        """Reading less than this many bytes at a time would repeat work."""
        return self.row_bytes

    def chunks(self) -> Iterator[ByteRows]:
        """Yields all the rows in order, in arrays of the shape [rows, row_bytes]."""
        unit = math.lcm(self.unit_bytes, self.row_bytes)
        step = max(1, _CHUNK_BYTES // unit) * unit
        for start in range(0, self.size, step):
            yield self.read(start, min(start + step, self.size)).reshape(-1, self.row_bytes)

    def read(self, start: int, stop: int) -> NDArray[np.uint8]:
        """Returns some of the tensor's bytes, as they would be if it were stored by itself."""
        path = self.path
        try:
            data = np.fromfile(path, np.uint8, stop - start, offset=self.offset + start)
        except OSError as error:
            raise ForedraftError(f"cannot read {path}: {error}") from None
        if len(data) < stop - start:
            raise ForedraftError(f"{path} was truncated while it was being read")
        return data

    def read_floats(self) -> NDArray[np.float32]:
        """Returns all the values as one flat array."""
        return encodings.to_floats(self.dtype, np.concatenate(list(self.chunks()))).ravel()

    def rows(self, span: range) -> "StoredTensor":
        """Returns some consecutive rows as a matrix. Experts' rows are counted straight through."""
        first, run = span.start * self.row_bytes, len(span) * self.row_bytes
        shape = len(span), self.shape[-1]
        return Strided.over(self, shape=shape, first=first, run=run, period=self.size)

    def part(self, axis: int, span: range, turns: int = 1) -> "StoredTensor":
        """Cuts `axis` into `turns` equal pieces, and keeps the indices `span` of each piece."""
        axis %= len(self.shape)
        length = self.shape[axis]
        step = self.size // math.prod(self.shape[: axis + 1])  # The bytes of one index.
        return Strided.over(
            self,
            shape=(*self.shape[:axis], len(span) * turns, *self.shape[axis + 1 :]),
            first=span.start * step,
            run=len(span) * step,
            period=length // turns * step,
        )

    def view_as(self, view: type[_ViewT], **fields: Any) -> _ViewT:
        """Reads the same bytes of the file in another way."""
        return view(**vars(self) | fields)


StoredTensors = dict[str, StoredTensor]


class PlusOne(StoredTensor):
    """A vector whose values are stored minus 1, as the weights of Gemma 3's norms are."""

    def read_floats(self) -> NDArray[np.float32]:
        return super().read_floats() + 1


class NegativeExp(StoredTensor):
    """A vector of negative values x that are stored as ln(-x), as a delta net's rates are."""

    def read_floats(self) -> NDArray[np.float32]:
        with np.errstate(over="ignore"):
            return -np.exp(super().read_floats())


@dataclass(frozen=True)
class TensorView(StoredTensor):
    """A tensor that is made from `whole`, one unit of `unit_bytes` at a time."""

    whole: StoredTensor

    @classmethod
    def over(cls, whole: StoredTensor, **fields: Any) -> Self:
        same: dict[str, Any] = {"dtype": whole.dtype, "shape": whole.shape}
        return cls(whole.file, whole.offset, whole=whole, **same | fields)

    def read(self, start: int, stop: int) -> NDArray[np.uint8]:
        first, skipped = divmod(start, self.unit_bytes)
        units = self.read_units(first, -(-stop // self.unit_bytes))
        return units.ravel().view(np.uint8)[skipped : skipped + stop - start]

    def read_units(self, first: int, end: int) -> NDArray[Any]:
        raise NotImplementedError


@dataclass(frozen=True)
class Strided(TensorView):
    """Of every `period` bytes of `whole`, the `run` bytes that start at `first`."""

    first: int
    run: int
    period: int

    @property
    def unit_bytes(self) -> int:
        unit = self.whole.unit_bytes
        return unit // self.period * self.run or min(self.run, unit)

    def read(self, start: int, stop: int) -> NDArray[np.uint8]:
        low, high = start // self.run, -(-stop // self.run)
        if high - low > 1 and self.period < _SEEK_BYTES:
            periods = self.whole.read(low * self.period, high * self.period)
            runs = periods.reshape(-1, self.period)[:, self.first : self.first + self.run]
            return runs.ravel()[start - low * self.run : stop - low * self.run]
        pieces = []
        for index in range(low, high):
            begin, shift = index * self.run, self.first + index * (self.period - self.run)
            end = min(stop, begin + self.run)
            pieces.append(self.whole.read(max(start, begin) + shift, end + shift))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


@dataclass(frozen=True)
class Joined(TensorView):
    """Tensors of one type and size, end to end. `whole` is the first of them."""

    parts: tuple[StoredTensor, ...]

    @classmethod
    def of(cls, parts: Sequence[StoredTensor], shape: tuple[int, ...]) -> "Joined":
        return cls.over(parts[0], shape=shape, parts=tuple(parts))

    def read(self, start: int, stop: int) -> NDArray[np.uint8]:
        size = self.whole.size
        pieces = [
            self.parts[index].read(max(start - index * size, 0), min(stop - index * size, size))
            for index in range(start // size, -(-stop // size))
        ]
        return np.concatenate(pieces)


@dataclass(frozen=True)
class Interleaved(StoredTensor):
    """A query or key tensor whose file puts rows i and i + head_dim / 2 of each head together.

    Reading restores Hugging Face's order, in which rope pairs the two halves of a head.
    """

    head_dim: int

    @property
    def unit_bytes(self) -> int:
        return self.size // self.shape[0] * self.head_dim

    def read(self, start: int, stop: int) -> NDArray[np.uint8]:
        head = self.unit_bytes
        skipped = start % head
        heads = super().read(start - skipped, stop + -stop % head)
        pairs = heads.reshape(-1, self.head_dim // 2, 2, head // self.head_dim)
        return pairs.swapaxes(1, 2).ravel()[skipped : skipped + stop - start]


@dataclass(frozen=True)
class Transposed(TensorView):
    """A tensor whose rows are consecutive columns of `whole`, from the column `first` on.

    If `whole` has three axes, each of its matrices is transposed.
    """

    first: int

    @classmethod
    def part_of(cls, whole: StoredTensor, part: int, parts: int) -> "Transposed":
        *outer, columns = whole.shape
        first, end = columns * part // parts, columns * (part + 1) // parts
        return cls.over(whole, shape=(*outer[:-1], end - first, *outer[-1:]), first=first)

    @property
    def unit_bytes(self) -> int:
        return self.size // math.prod(self.shape[:-2])

    def rows(self, span: range) -> StoredTensor:
        if len(self.shape) > 2:
            return super().rows(span)
        return replace(self, first=self.first + span.start, shape=(len(span), self.shape[1]))

    def read_units(self, first: int, end: int) -> NDArray[Any]:
        size = self.whole.size // math.prod(self.shape[:-2])
        stored = self.whole.read(first * size, end * size)
        cells = stored.view(f"u{encodings.row_bytes(self.dtype, 1)}")
        matrices = cells.reshape(end - first, -1, self.whole.shape[-1])
        return matrices[..., self.first : self.first + self.shape[-2:][0]].swapaxes(1, 2)
