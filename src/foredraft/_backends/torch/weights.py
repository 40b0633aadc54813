"""A shard's tensors on its device. Each is read when a pass first asks for it."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from foredraft._backends.placement import Placement
from foredraft._backends.torch.formats import CHUNK_WEIGHTS, PackedFormat, packed_format
from foredraft._backends.torch.matrix import DTYPES, DeviceMatrix
from foredraft._backends.torch.shard import Shard, compute_dtype, stays_float32
from foredraft._checkpoint import encodings
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.disk_table import DiskTable
from foredraft._checkpoint.encodings import ByteRows
from foredraft._checkpoint.tensors import StoredTensor

_TYPICAL_ROWS = 8  # oneDNN chooses a matrix's packed layout for this many rows.


class FusedLinear(NamedTuple):
    """Matrices that share an input, stacked so that one kernel applies them all."""

    apply: Callable[[Tensor], Tensor]  # The reference.
    widths: list[int]
    # What the kernels read, if the placement has them. Only neighbours of one format are stacked.
    matrices: tuple[DeviceMatrix, ...] = ()

    @classmethod
    def of(cls, matrices: Sequence[Tensor]) -> "FusedLinear":
        stacked = torch.cat(list(matrices)) if len(matrices) > 1 else matrices[0]
        return cls(_matmul_with(stacked), [len(matrix) for matrix in matrices])

    @classmethod
    def for_kernels(cls, matrices: Sequence[DeviceMatrix], widths: list[int]) -> "FusedLinear":
        def apply(x: Tensor) -> Tensor:
            parts = [matrix.multiply(x) for matrix in matrices]
            return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

        return cls(apply, widths, tuple(matrices))


class TorchWeights:
    def __init__(self, checkpoint: Checkpoint, shard: Shard, placement: Placement) -> None:
        self.shard = shard
        self.placement = placement
        self.device = torch.device(placement.devices[shard.rank])
        self.dtype = DTYPES[compute_dtype(checkpoint, placement)]
        self._checkpoint = checkpoint
        self._tensors: dict[str, Tensor] = {}
        self._fused_linears: dict[tuple[str, ...], FusedLinear] = {}
        self._fused_experts: dict[tuple[str, ...], list[FusedLinear]] = {}
        self._stacks: dict[tuple[str, ...], list[DeviceMatrix]] = {}
        self._disk_tables: dict[str, DiskTable] = {}
        self._constants: dict[tuple[float, ...], Tensor] = {}

    def tensor(self, name: str) -> Tensor:
        """Returns plain values, so it is not for a matrix that has a packed format."""
        if name not in self._tensors:
            self._tensors[name] = self._read(name)
        return self._tensors[name]

    def table(self, name: str) -> DeviceMatrix:
        """A tied table's lookups and its matmuls share this one copy."""
        if self.placement.triton:
            return self.stacks((name,))[0]
        return DeviceMatrix.plain(self.tensor(name))

    def rows(self, table: str, ids: Tensor) -> Tensor:
        return self.table(table).take(ids).unpack().contiguous()

    def fused_linear(self, names: tuple[str, ...]) -> FusedLinear:
        if names not in self._fused_linears:
            if self.placement.triton:
                fused = FusedLinear.for_kernels(self.stacks(names), self._widths(names))
            else:
                fused = FusedLinear.of(
                    [self._tensors[n] if n in self._tensors else self._read(n) for n in names]
                )
            self._fused_linears[names] = fused
        return self._fused_linears[names]

    def fused_experts(self, names: tuple[str, ...]) -> list[FusedLinear]:
        """Returns each expert's part of the named tensors."""
        if names not in self._fused_experts:
            if self.placement.triton:
                count, widths = len(self.shard.spans(names[0])[0]), self._widths(names)
                parts = (stack.split(count) for stack in self.stacks(names))
                fused = [FusedLinear.for_kernels(each, widths) for each in zip(*parts, strict=True)]
            else:
                fused = [FusedLinear.of(each) for each in zip(*map(self._read, names), strict=True)]
            self._fused_experts[names] = fused
        return self._fused_experts[names]

    def stacks(self, names: tuple[str, ...]) -> list[DeviceMatrix]:
        """Returns the matrices for the kernels, with neighbours of one format stacked.

        A stack of experts has all the first expert's rows, then all the second's, and so on.
        """
        if names not in self._stacks:
            runs = groupby(names, self.format_of)
            self._stacks[names] = [self._read_stack(tuple(run)) for _, run in runs]
        return self._stacks[names]

    def format_of(self, name: str) -> PackedFormat | None:
        return packed_format(self._checkpoint, name, self.placement)

    def dtype_of(self, name: str) -> torch.dtype:
        return torch.float32 if stays_float32(self.shard.model, name) else self.dtype

    def first_rows(self, name: str, count: int) -> DeviceMatrix:
        """Reads a copy of the start of this shard's matrix, in its format."""
        matrix = self._empty(name, count)
        self._fill(matrix, name, self.shard.spans(name)[-2].start)
        return matrix

    def disk_table(self, name: str) -> DiskTable:
        if name not in self._disk_tables:
            self._disk_tables[name] = DiskTable(self._checkpoint.tensors[name])
        return self._disk_tables[name]

    def constant(self, values: tuple[float, ...]) -> Tensor:
        if values not in self._constants:
            self._constants[values] = torch.tensor(values, dtype=torch.float32, device=self.device)
        return self._constants[values]

    def _read(self, name: str) -> Tensor:
        spans = self.shard.spans(name)
        return read(self._checkpoint, name, spans, self.dtype_of(name)).to(self.device)

    def _widths(self, names: tuple[str, ...]) -> list[int]:
        return [len(self.shard.spans(name)[-2]) for name in names]

    def _read_stack(self, names: tuple[str, ...]) -> DeviceMatrix:
        specs, spans = self.shard.model.tensors, [self.shard.spans(name)[-2] for name in names]
        experts = math.prod(specs[names[0]].shape[:-2])
        stack, first = self._empty(names[0], experts * sum(map(len, spans))), 0
        for expert in range(experts):
            for name, span in zip(names, spans, strict=True):
                first_stored = expert * specs[name].shape[-2] + span.start
                self._fill(stack.part(first, len(span)), name, first_stored)
                first += len(span)
        return stack

    def _empty(self, name: str, outputs: int) -> DeviceMatrix:
        packed, inputs = self.format_of(name), self.shard.spans(name)[-1]
        return DeviceMatrix.empty(packed, outputs, inputs, self.dtype_of(name), self.device)

    def _fill(self, matrix: DeviceMatrix, name: str, first_stored: int) -> None:
        stored, first = self._checkpoint.tensors[name], 0
        for chunk in _large_chunks(stored.rows(range(first_stored, first_stored + matrix.outputs))):
            matrix.part(first, len(chunk)).fill(stored.dtype, chunk)
            first += len(chunk)


# Weights never change, so the engines of one process share them.
_loaded: WeakValueDictionary[Hashable, TorchWeights] = WeakValueDictionary()


def shared_weights(checkpoint: Checkpoint, shard: Shard, placement: Placement) -> TorchWeights:
    return _loaded.setdefault(
        _key(checkpoint, shard, placement), TorchWeights(checkpoint, shard, placement)
    )


def is_loaded(checkpoint: Checkpoint, shard: Shard, placement: Placement) -> bool:
    return _key(checkpoint, shard, placement) in _loaded


def read(checkpoint: Checkpoint, name: str, spans: tuple[range, ...], dtype: torch.dtype) -> Tensor:
    """Reads the given indices of a tensor into CPU memory, without holding a whole matrix."""
    stored, slices = checkpoint.tensors[name], [slice(span.start, span.stop) for span in spans]
    if checkpoint.config.tensors[name].is_elementwise:
        return torch.tensor(stored.read_floats().reshape(stored.shape)[tuple(slices)], dtype=dtype)
    result, row = torch.empty(*map(len, spans), dtype=dtype), 0
    for values in _row_chunks(stored, spans[-2]):
        result.flatten(0, -2)[row : row + len(values)] = values[:, slices[-1]]
        row += len(values)
    return result


def _row_chunks(stored: StoredTensor, rows: range) -> Iterator[Tensor]:
    """Yields some rows of a matrix, or those rows of each expert's matrix in turn."""
    for first in range(0, math.prod(stored.shape[:-1]), stored.shape[-2]):
        for chunk in stored.rows(range(first + rows.start, first + rows.stop)).chunks():
            if stored.dtype in DTYPES:
                yield torch.from_numpy(chunk).view(DTYPES[stored.dtype])
            else:
                yield torch.from_numpy(encodings.to_floats(stored.dtype, chunk))


def _large_chunks(stored: StoredTensor) -> Iterator[ByteRows]:
    """Packing a chunk takes dozens of launches, so a device gets larger ones than a file gives."""
    step, held = max(1, CHUNK_WEIGHTS // stored.shape[-1]), []
    for chunk in stored.chunks():
        for first in range(0, len(chunk), step):
            held.append(chunk[first : first + step])
            if sum(map(len, held)) > step:
                yield np.concatenate(held[:-1])
                del held[:-1]
    yield np.concatenate(held)


def _key(checkpoint: Checkpoint, shard: Shard, placement: Placement) -> Hashable:
    formats = compute_dtype(checkpoint, placement), placement.quantize, placement.triton
    return tuple(checkpoint.tensors.items()), shard, placement.devices[shard.rank], formats


def _matmul_with(matrix: Tensor) -> Callable[[Tensor], Tensor]:
    if matrix.dtype == torch.float32:  # A router is float32 even where its input is not.
        return lambda x: functional.linear(x.float(), matrix)
    if not (matrix.is_cpu and matrix.dtype == torch.bfloat16 and _has_onednn_bf16()):
        return partial(functional.linear, weight=matrix)
    # oneDNN repacks a plain matrix on every call, which takes as long as the matmul itself.
    packed = torch.ops.mkldnn._reorder_linear_weight(matrix, _TYPICAL_ROWS)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


@cache
def _has_onednn_bf16() -> bool:
    return bool(
        torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
