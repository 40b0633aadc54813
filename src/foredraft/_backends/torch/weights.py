"""A shard's tensors on its device. Each is read when a pass first asks for it."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import functional

from foredraft._backends.placement import Placement
from foredraft._backends.torch.shard import Shard, compute_dtype, stays_float32
from foredraft._checkpoint import encodings
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.disk_table import DiskTable
from foredraft._checkpoint.tensors import StoredTensor

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}

_TYPICAL_ROWS = 8  # oneDNN chooses a matrix's packed layout for this many rows.


class FusedLinear(NamedTuple):
    """Matrices that share an input, stacked so that one kernel applies them all."""

    apply: Callable[[Tensor], Tensor]
    widths: list[int]

    @classmethod
    def of(cls, matrices: Sequence[Tensor]) -> "FusedLinear":
        stacked = torch.cat(list(matrices)) if len(matrices) > 1 else matrices[0]
        return cls(_matmul_with(stacked), [len(matrix) for matrix in matrices])


class TorchWeights:
    def __init__(self, checkpoint: Checkpoint, shard: Shard, placement: Placement) -> None:
        self.shard = shard
        self.placement = placement
        self.device = torch.device(placement.devices[shard.rank])
        self.dtype = _DTYPES[compute_dtype(checkpoint, placement)]
        self._checkpoint = checkpoint
        self._tensors: dict[str, Tensor] = {}
        self._fused_linears: dict[tuple[str, ...], FusedLinear] = {}
        self._fused_experts: dict[tuple[str, ...], list[FusedLinear]] = {}
        self._disk_tables: dict[str, DiskTable] = {}
        self._constants: dict[tuple[float, ...], Tensor] = {}

    def tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = self._read(name)
        return self._tensors[name]

    def rows(self, table: str, ids: Tensor) -> Tensor:
        return self.tensor(table).index_select(0, ids)

    def fused_linear(self, names: tuple[str, ...]) -> FusedLinear:
        if names not in self._fused_linears:
            parts = [self._tensors[n] if n in self._tensors else self._read(n) for n in names]
            self._fused_linears[names] = FusedLinear.of(parts)
        return self._fused_linears[names]

    def fused_experts(self, names: tuple[str, ...]) -> list[FusedLinear]:
        """Returns each expert's part of the named tensors."""
        if names not in self._fused_experts:
            experts = zip(*map(self._read, names), strict=True)
            self._fused_experts[names] = [FusedLinear.of(matrices) for matrices in experts]
        return self._fused_experts[names]

    def disk_table(self, name: str) -> DiskTable:
        if name not in self._disk_tables:
            self._disk_tables[name] = DiskTable(self._checkpoint.tensors[name])
        return self._disk_tables[name]

    def constant(self, values: tuple[float, ...]) -> Tensor:
        if values not in self._constants:
            self._constants[values] = torch.tensor(values, dtype=torch.float32, device=self.device)
        return self._constants[values]

    def _read(self, name: str) -> Tensor:
        dtype = torch.float32 if stays_float32(self.shard.model, name) else self.dtype
        return read(self._checkpoint, name, self.shard.spans(name), dtype).to(self.device)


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
            if stored.dtype in _DTYPES:
                yield torch.from_numpy(chunk).view(_DTYPES[stored.dtype])
            else:
                yield torch.from_numpy(encodings.to_floats(stored.dtype, chunk))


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
