"""Chooses each matrix's format, and packs a stored tensor into it."""

import math

import numpy as np

from foredraft import _native
from foredraft._checkpoint import encodings
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.encodings import ByteRows
from foredraft._checkpoint.tensors import StoredTensor
from foredraft._models.tensor_spec import Precision
from foredraft._native import Format
from foredraft._types.options import Quantization

# The stored types that the kernels have a format for. Any other type is converted to int8.
_KEPT = {each.stored_type: each for each in Format}


def pack(device: _native.Device, tensor: StoredTensor, packed: Format) -> _native.Matrix:
    """Several threads may pack at once."""
    matrix, first = _native.Matrix(packed, *sides(tensor)), 0
    for chunk in tensor.chunks():
        fill(device, matrix, first, tensor.dtype, chunk)
        first += len(chunk)
    return matrix


def fill(
    device: _native.Device, matrix: _native.Matrix, first: int, dtype: str, rows: ByteRows
) -> None:
    """Packs rows of any stored type into the matrix's outputs from `first` on."""
    stored = _KEPT.get(dtype)
    if stored is not None and stored.can_fill(matrix.format):
        matrix.fill(device, first, stored, rows.ravel(), encodings.codebook(dtype))
    else:
        floats = encodings.to_floats(dtype, rows)
        matrix.fill(device, first, Format.f32, floats.ravel().view(np.uint8))


def has_format(dtype: str) -> bool:
    """Whether the kernels have a format for this stored type."""
    return dtype in _KEPT


def sides(tensor: StoredTensor) -> tuple[int, int, int]:
    """Returns the outputs, the inputs, and the number of experts or else 1."""
    *experts, outputs, inputs = tensor.shape
    return outputs, inputs, math.prod(experts)


def choose_formats(checkpoint: Checkpoint, quantize: Quantization | None) -> dict[str, Format]:
    return {
        name: _format(tensor, checkpoint.config.tensors[name].narrowest, quantize)
        for name, tensor in checkpoint.tensors.items()
        if checkpoint.config.tensors[name].is_matrix
    }


def _format(tensor: StoredTensor, narrowest: Precision, quantize: Quantization | None) -> Format:
    """Quantizing leaves a tensor as it is if it already has no more bits than were asked for.

    That includes a narrow type that runs as int8, such as NVFP4. Rounding its levels to int4's
    would add a second error as large as the first.
    """
    kept = _KEPT.get(tensor.dtype, Format.int8)
    if quantize is None or narrowest == "float":
        return kept
    wanted = Format.int8 if narrowest == "int8" else Format[quantize]
    return kept if min(kept.bits, encodings.bits(tensor.dtype)) <= wanted.bits else wanted
