"""Packs a checkpoint's tensors for the kernels."""

import logging
import math
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from foredraft import _native
from foredraft._checkpoint import encodings
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.disk_table import DiskTable
from foredraft._checkpoint.encodings import ByteRows
from foredraft._checkpoint.tensors import StoredTensor
from foredraft._models.tensor_spec import Precision
from foredraft._native import Format
from foredraft._types.options import Quantization

_log = logging.getLogger("foredraft")

# The stored types that the kernels have a format for. Any other type is converted to int8.
_KEPT = {each.stored_type: each for each in Format} | {"q4_k": Format.int4_offset}


class NativeWeights:
    def __init__(self) -> None:
        self.matrices: dict[str, _native.Matrix] = {}
        self.vectors: dict[str, NDArray[np.float32]] = {}
        self.disk_tables: dict[str, DiskTable] = {}


# Weights never change, so the engines of one process share them.
_loaded: WeakValueDictionary[Hashable, NativeWeights] = WeakValueDictionary()


class WeightLoader:
    def __init__(self, checkpoint: Checkpoint, quantize: Quantization | None, isa: str) -> None:
        self._checkpoint = checkpoint
        self._tensors = checkpoint.tensors
        self._formats = _formats(checkpoint, quantize)
        self._key = (tuple(self._tensors.items()), tuple(self._formats.values()), isa)

    @property
    def is_loaded(self) -> bool:
        return self._key in _loaded

    def load(self, device: _native.Device, threads: int) -> NativeWeights:
        return _loaded.get(self._key) or _loaded.setdefault(self._key, self._pack(device, threads))

    def _pack(self, device: _native.Device, threads: int) -> NativeWeights:
        self._checkpoint.download()  # Ctrl-C could not stop a download on the pool's threads.
        self._log_conversions()
        weights = NativeWeights()
        for name, tensor in self._tensors.items():
            if name in self._formats:
                weights.matrices[name] = _native.Matrix(self._formats[name], *_sides(tensor))
            elif self._checkpoint.config.tensors[name].on_disk:
                weights.disk_tables[name] = DiskTable(tensor)
            else:
                weights.vectors[name] = tensor.read_floats().ravel()

        def fill(name: str) -> None:
            tensor, matrix, first = self._tensors[name], weights.matrices[name], 0
            for chunk in tensor.chunks():
                matrix.fill(device, first, *_for_packing(tensor.dtype, chunk, matrix.format))
                first += len(chunk)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, weights.matrices))
        return weights

    def _log_conversions(self) -> None:
        pairs = {(self._tensors[name].dtype, packed.name) for name, packed in self._formats.items()}
        if changes := sorted(f"{old.upper()} as {new}" for old, new in pairs if old not in _KEPT):
            name = self._checkpoint.name
            _log.info("Running the tensors of %s that are %s", name, ", and ".join(changes))


def packed_sizes(checkpoint: Checkpoint, quantize: Quantization | None) -> dict[str, int]:
    """Returns the bytes of each matrix that is loaded."""
    return {
        name: _native.Matrix.bytes(packed, *_sides(checkpoint.tensors[name]))
        for name, packed in _formats(checkpoint, quantize).items()
    }


def _sides(tensor: StoredTensor) -> tuple[int, int, int]:
    """Returns the outputs, the inputs, and the number of experts or else 1."""
    *experts, outputs, inputs = tensor.shape
    return outputs, inputs, math.prod(experts)


def _formats(checkpoint: Checkpoint, quantize: Quantization | None) -> dict[str, Format]:
    return {
        name: _format(tensor, checkpoint.config.tensors[name].narrowest, quantize)
        for name, tensor in checkpoint.tensors.items()
        if checkpoint.config.tensors[name].is_matrix
    }


def _format(tensor: StoredTensor, narrowest: Precision, quantize: Quantization | None) -> Format:
    """Quantizing leaves a tensor as it is if it already has no more bits than were asked for.

    That includes the narrow types that run as int8, such as IQ4_XS and Q2_K. Rounding their levels
    to int4's would add a second error as large as the first.
    """
    kept = _KEPT.get(tensor.dtype, Format.int8)
    if quantize is None or narrowest == "float":
        return kept
    wanted = Format.int8 if narrowest == "int8" else Format[quantize]
    return kept if min(kept.bits, encodings.bits(tensor.dtype)) <= wanted.bits else wanted


def _for_packing(dtype: str, rows: ByteRows, packed: Format) -> tuple[Format, ByteRows]:
    """Returns the rows in a format that `Matrix.fill` can read, and that format."""
    if dtype == "q4_k":
        return packed, encodings.q4_k_as_q4_1(rows).ravel()
    if dtype in _KEPT and _KEPT[dtype].can_fill(packed):
        return _KEPT[dtype], rows.ravel()
    return Format.f32, encodings.to_floats(dtype, rows).ravel().view(np.uint8)
