"""The tensors that say which token each row of a head's output table scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft._checkpoint.tensors import StoredTensor, TensorView
from foredraft._types.errors import ForedraftError

_ID_TYPES: dict[str, np.dtype[Any]] = {"i64": np.dtype("<i8"), "i32": np.dtype("<i4")}


@dataclass(frozen=True)
class TokenIds(TensorView):
    """A vector of integers, as float32 token ids. With `are_offsets`, entry i has i added to it."""

    are_offsets: bool

    @classmethod
    def checked(
        cls, whole: StoredTensor, vocabulary: int, where: str, *, are_offsets: bool = False
    ) -> "TokenIds":
        """The ids must be distinct tokens. They are few, so reading them downloads no weights."""
        if whole.dtype not in _ID_TYPES:
            raise ForedraftError(f"{where} is stored as {whole.dtype}, and not as integers")
        if len(whole.shape) != 1 or not 0 < whole.shape[0] <= vocabulary:
            raise ForedraftError(
                f"{where} has the shape {whole.shape}, but the target has {vocabulary} tokens"
            )
        view = cls.over(whole, dtype="f32", are_offsets=are_offsets)
        data = whole.file.peek(whole.offset, whole.shape[0] * _ID_TYPES[whole.dtype].itemsize)
        ids = view._decode(np.frombuffer(data, np.uint8), 0)
        if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
            raise ForedraftError(
                f"{where} names the token {outside[0]}, but the target has {vocabulary} tokens"
            )
        if (counts := np.bincount(ids)).max() > 1:
            raise ForedraftError(f"{where} names the token {counts.argmax()} more than once")
        return view

    @property
    def unit_bytes(self) -> int:
        return 4

    def ids(self, first: int, end: int) -> NDArray[np.int64]:
        size = _ID_TYPES[self.whole.dtype].itemsize
        return self._decode(self.whole.read(first * size, end * size), first)

    def read_units(self, first: int, end: int) -> NDArray[Any]:
        return self.ids(first, end).astype("<f4")

    def _decode(self, data: NDArray[np.uint8], first: int) -> NDArray[np.int64]:
        ids = data.view(_ID_TYPES[self.whole.dtype]).astype(np.int64)
        return ids + np.arange(first, first + len(ids)) if self.are_offsets else ids


@dataclass(frozen=True)
class ReorderedRows(TensorView):
    """Row i is row order[i] of `whole`, which is a matrix that is stored as it is."""

    order: TokenIds

    def read_units(self, first: int, end: int) -> NDArray[Any]:
        shape = self.whole.shape[0], self.row_bytes
        try:
            # The mapping lasts for one chunk, so the table never counts as resident.
            rows = np.memmap(self.path, np.uint8, "r", self.offset, shape)
        except (OSError, ValueError) as error:
            raise ForedraftError(f"cannot read {self.path}: {error}") from None
        return np.asarray(rows[self.order.ids(first, end)])
