"""Loads a checkpoint's tensors for the kernels, through the weight cache if there is one."""

import errno
import logging
import sys
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from foredraft import _native
from foredraft._backends.native.packing import choose_formats, has_format, pack, sides
from foredraft._backends.native.weight_cache import LIMIT_VARIABLE, CachedMatrices
from foredraft._backends.placement import Placement
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.disk_table import DiskTable
from foredraft._system import machine, progress
from foredraft._types.errors import ForedraftError
from foredraft._types.options import Quantization

_log = logging.getLogger("foredraft")


class NativeWeights:
    def __init__(self) -> None:
        self.matrices: dict[str, _native.Matrix] = {}
        self.vectors: dict[str, NDArray[np.float32]] = {}
        self.disk_tables: dict[str, DiskTable] = {}
        self.is_mapped = False  # Whether the matrices are in the weight cache.


# Weights never change, so the engines of one process share them.
_loaded: WeakValueDictionary[Hashable, NativeWeights] = WeakValueDictionary()
_warned: set[tuple[str | None, int | None]] = set()


class WeightLoader:
    def __init__(self, checkpoint: Checkpoint, placement: Placement, isa: str) -> None:
        self._checkpoint, self._folder = checkpoint, placement.weight_cache
        self._tensors = checkpoint.tensors
        self._formats = formats = choose_formats(checkpoint, placement.quantize)
        self._key = (tuple(self._tensors.items()), tuple(formats.values()), isa, self._folder)
        self.sizes = sizes = _sizes(checkpoint, formats)
        self._cached = (
            CachedMatrices(self._folder, checkpoint, formats, sizes, isa) if self._folder else None
        )

    @property
    def needed_bytes(self) -> int:
        """What loading takes from the available memory. On Linux that includes mapped files."""
        loaded = _loaded.get(self._key)
        is_counted = loaded and not (loaded.is_mapped and sys.platform == "linux")
        return 0 if is_counted else sum(self.sizes.values())

    @property
    def pageable_bytes(self) -> int:
        """The bytes of experts that one token does not read, if they can stay on disk."""
        specs = self._checkpoint.config.tensors
        idle = sum(
            self.sizes[name] - self.sizes[name] * spec.top_k // spec.shape[0]
            for name, spec in specs.items()
            if spec.top_k and spec.is_matrix
        )
        is_pageable = idle and self.needed_bytes and self._cached and self._cached.can_be_mapped()
        return idle if is_pageable else 0

    def load(self, device: _native.Device, threads: int) -> NativeWeights:
        return _loaded.get(self._key) or _loaded.setdefault(self._key, self._load(device, threads))

    def _load(self, device: _native.Device, threads: int) -> NativeWeights:
        self._checkpoint.download()  # Ctrl-C could not stop a download on the pool's threads.
        self._log_conversions()
        weights = NativeWeights()
        for name, tensor in self._tensors.items():
            if self._checkpoint.config.tensors[name].on_disk:
                weights.disk_tables[name] = DiskTable(tensor)
            elif name not in self._formats:
                weights.vectors[name] = tensor.read_floats().ravel()
        if self._cached:
            try:
                weights.matrices, weights.is_mapped = self._cached.load(device, threads), True
            except OSError as error:
                self._skip_cache(error)
        if not weights.is_mapped:
            weights.matrices = self._pack(device, threads)
        return weights

    def _skip_cache(self, error: OSError) -> None:
        reason = error.strerror or str(error)
        if error.errno == errno.EDQUOT:
            reason += f" (the limit is ${LIMIT_VARIABLE})"
        has_experts = any(spec.top_k for spec in self._checkpoint.config.tensors.values())
        # The budget may have counted on leaving experts on disk.
        if has_experts and sum(self.sizes.values()) > machine.available_memory():
            raise ForedraftError(
                f"{self._checkpoint.name} is larger than the available memory, so it needs the "
                f"weight cache, but {self._folder} cannot be used: {reason}; make room there, or "
                "name another folder with weight_cache"
            ) from None
        _warn_of_skipping(self._folder, error.errno, reason)

    def _pack(self, device: _native.Device, threads: int) -> dict[str, _native.Matrix]:
        def pack_named(name: str) -> _native.Matrix:
            return pack(device, self._tensors[name], self._formats[name])

        with ThreadPoolExecutor(threads) as pool:
            packed = progress.track(
                pool.map(pack_named, self._formats), self.sizes.values(), "packing"
            )
            return dict(zip(self._formats, packed, strict=True))

    def _log_conversions(self) -> None:
        pairs = {(self._tensors[name].dtype, packed.name) for name, packed in self._formats.items()}
        changes = sorted(f"{old.upper()} as {new}" for old, new in pairs if not has_format(old))
        if changes:
            name = self._checkpoint.name
            _log.info("Running the tensors of %s that are %s", name, ", and ".join(changes))


def packed_sizes(checkpoint: Checkpoint, quantize: Quantization | None) -> dict[str, int]:
    """Returns the bytes of each matrix that is loaded."""
    return _sizes(checkpoint, choose_formats(checkpoint, quantize))


def _sizes(checkpoint: Checkpoint, formats: dict[str, _native.Format]) -> dict[str, int]:
    return {
        name: _native.Matrix.bytes(packed, *sides(checkpoint.tensors[name]))
        for name, packed in formats.items()
    }


def _warn_of_skipping(folder: str | None, code: int | None, reason: str) -> None:
    """Warns once, although a target and its draft usually meet the same problem."""
    if (folder, code) not in _warned:
        _warned.add((folder, code))
        _log.warning("Not using the weight cache in %s: %s", folder, reason)
