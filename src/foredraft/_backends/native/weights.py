"""Packs a checkpoint's tensors for the kernels."""

import logging
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from foredraft import _native
from foredraft._backends.native.packing import choose_formats, has_format, pack, sides
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.disk_table import DiskTable
from foredraft._types.options import Quantization

_log = logging.getLogger("foredraft")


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
        self._formats = choose_formats(checkpoint, quantize)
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
            if self._checkpoint.config.tensors[name].on_disk:
                weights.disk_tables[name] = DiskTable(tensor)
            elif name not in self._formats:
                weights.vectors[name] = tensor.read_floats().ravel()

        def pack_named(name: str) -> _native.Matrix:
            return pack(device, self._tensors[name], self._formats[name])

        with ThreadPoolExecutor(threads) as pool:
            matrices = pool.map(pack_named, self._formats)
            weights.matrices.update(zip(self._formats, matrices, strict=True))
        return weights

    def _log_conversions(self) -> None:
        pairs = {(self._tensors[name].dtype, packed.name) for name, packed in self._formats.items()}
        changes = sorted(f"{old.upper()} as {new}" for old, new in pairs if not has_format(old))
        if changes:
            name = self._checkpoint.name
            _log.info("Running the tensors of %s that are %s", name, ", and ".join(changes))


def packed_sizes(checkpoint: Checkpoint, quantize: Quantization | None) -> dict[str, int]:
    """Returns the bytes of each matrix that is loaded."""
    return {
        name: _native.Matrix.bytes(packed, *sides(checkpoint.tensors[name]))
        for name, packed in choose_formats(checkpoint, quantize).items()
    }
