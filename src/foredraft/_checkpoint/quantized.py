"""Reads the quantized safetensors files that publishers release: FP8 and MXFP4."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from foredraft._checkpoint import encodings
from foredraft._checkpoint.tensors import StoredTensor, StoredTensors, TensorView
from foredraft._types.options import Size


class QuantizationConfig(Struct):
    """The part of config.json's quantization_config that says what the weights are."""

    quant_method: Literal["fp8", "mxfp4"]
    # How many rows and columns share an FP8 scale. With None, a whole matrix does.
    weight_block_size: tuple[Size, Size] | None = (128, 128)


def attach_scales(stored: StoredTensors, config: QuantizationConfig) -> StoredTensors:
    """Replaces each quantized tensor and its scales with one view. Raises ValueError on a misfit.

    The scales of FP8 activations are dropped, because our activations are never FP8.
    """
    tensors = {name: each for name, each in stored.items() if not name.endswith("activation_scale")}
    for name, tensor in stored.items():
        view: Fp8 | Mxfp4
        if tensor.dtype == "f8_e4m3" and (scales := tensors.pop(f"{name}_scale_inv", None)):
            block = config.weight_block_size or tensor.shape
            view = tensors[name] = Fp8.over(tensor, dtype="bf16", scales=scales, block=block)
        elif name.endswith("_blocks") and (scales := tensors.pop(f"{name[:-7]}_scales", None)):
            shape = (*scales.shape[:-1], *(32 * blocks for blocks in scales.shape[-1:]))
            view = Mxfp4.over(tensors.pop(name), dtype="mxfp4", shape=shape, scales=scales)
            tensors[name[:-7]] = view
        else:
            continue
        if not view.fits_scales:
            raise ValueError(f"the scales of {name!r:.80} do not fit it")
    return tensors


def _e4m3_values() -> NDArray[np.float32]:
    """The value of each byte: a sign, four bits of exponent and three of mantissa."""
    exponent, mantissa = np.divmod(np.arange(128), 8)
    positive = np.where(exponent, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10)
    positive[-1] = np.nan
    return np.concatenate([positive, -positive]).astype(np.float32)


_E4M3_VALUES = _e4m3_values()


@dataclass(frozen=True)
class Fp8(TensorView):
    """An FP8 matrix times its scales, rounded to bfloat16 as transformers does on a CPU."""

    scales: StoredTensor
    block: tuple[int, ...]  # The rows and columns that share a scale.

    @property
    def fits_scales(self) -> bool:
        if len(self.shape) != 2 or 0 in self.shape:
            return False
        shape = self.scales.shape if np.prod(self.scales.shape) != 1 else (1, 1)
        return self.scales.dtype in encodings.PLAIN_BYTES and shape == self._grid

    def read_units(self, first: int, end: int) -> NDArray[Any]:
        columns = self.shape[1]
        codes = self.whole.read(first * columns, end * columns).reshape(-1, columns)
        grid = replace(self.scales, shape=self._grid).read_floats().reshape(self._grid)
        scales = grid[np.arange(first, end) // self.block[0]].repeat(self.block[1], axis=1)
        bits = (_E4M3_VALUES[codes] * scales[:, :columns]).view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2")  # Ties round to even.

    @property
    def _grid(self) -> tuple[int, ...]:
        return tuple(-(-size // side) for size, side in zip(self.shape, self.block, strict=True))


@dataclass(frozen=True)
class Mxfp4(TensorView):
    """MXFP4 in GGUF's blocks, each of which is a scale and then 32 four-bit numbers.

    Safetensors files keep the scales apart, and put numbers 2i and 2i + 1 of a block in byte i.
    GGUF puts numbers i and i + 16 there.
    """

    scales: StoredTensor

    @property
    def fits_scales(self) -> bool:
        is_bytes = self.whole.dtype == self.scales.dtype == "u8"
        return is_bytes and self.whole.shape == (*self.scales.shape, 16)

    def read_units(self, first: int, end: int) -> NDArray[Any]:
        low, high = (row * self.scales.shape[-1] for row in (first, end))
        pairs = self.whole.read(16 * low, 16 * high).reshape(-1, 2, 8)
        front, back = pairs[:, 0], pairs[:, 1]
        blocks = np.empty((high - low, 17), np.uint8)
        blocks[:, 0] = self.scales.read(low, high)
        blocks[:, 1::2] = front & 0x0F | back << 4
        blocks[:, 2::2] = front >> 4 | back & 0xF0
        return blocks
