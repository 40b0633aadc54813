"""Packs a checkpoint's tensors for the kernels."""

from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

from foredraft import _native
from foredraft._model.checkpoint import Checkpoint
from foredraft._model.tensors import StoredTensor
from foredraft._options import Quantization

_PIECE_BYTES = 1 << 20  # Read and packed while still in the processor's cache.


class Weights:
    def __init__(self) -> None:
        self.matrices: dict[str, _native.Matrix] = {}
        self.vectors: dict[str, list[float]] = {}


# Weights never change, so the engines of one process share them.
_loaded: WeakValueDictionary[Hashable, Weights] = WeakValueDictionary()


class WeightLoader:
    def __init__(self, checkpoint: Checkpoint, quantize: Quantization | None, isa: str) -> None:
        self._tensors = checkpoint.tensors
        self._formats = _formats(checkpoint, quantize)
        self._key = (tuple(checkpoint.tensors.items()), quantize, isa)

    @property
    def is_loaded(self) -> bool:
        return self._key in _loaded

    def load(self, device: _native.Device, threads: int) -> Weights:
        return _loaded.get(self._key) or _loaded.setdefault(self._key, self._pack(device, threads))

    def _pack(self, device: _native.Device, threads: int) -> Weights:
        weights = Weights()
        for name, tensor in self._tensors.items():
            if name in self._formats:
                weights.matrices[name] = _native.Matrix(self._formats[name], *tensor.shape)
            else:
                weights.vectors[name] = tensor.read_floats().tolist()

        def fill(name: str) -> None:
            tensor, matrix = self._tensors[name], weights.matrices[name]
            step = max(1, _PIECE_BYTES // tensor.row_bytes)
            for first in range(0, matrix.outputs, step):
                rows = tensor.read_rows(first, min(step, matrix.outputs - first))
                matrix.fill(device, first, _native.Format[tensor.dtype], rows)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, weights.matrices))
        return weights


def packed_bytes(checkpoint: Checkpoint, quantize: Quantization | None) -> int:
    return sum(
        _native.Matrix.bytes(packed, *checkpoint.tensors[name].shape)
        for name, packed in _formats(checkpoint, quantize).items()
    )


def _formats(checkpoint: Checkpoint, quantize: Quantization | None) -> dict[str, _native.Format]:
    return {
        name: _format(name, tensor, quantize)
        for name, tensor in checkpoint.tensors.items()
        if len(tensor.shape) == 2
    }


def _format(name: str, tensor: StoredTensor, quantize: Quantization | None) -> _native.Format:
    if quantize and name in ("embedding", "output"):
        return _native.Format.int8  # At four bits, this layer loses the most accuracy.
    return _native.Format[quantize or tensor.dtype]
