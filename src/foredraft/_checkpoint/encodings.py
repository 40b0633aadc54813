"""The ways in which files encode numbers: plainly, or in one of GGUF's block types."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

ByteRows = NDArray[np.uint8]

PLAIN_BYTES = {"f32": 4, "f16": 2, "bf16": 2}


def row_bytes(dtype: str, count: int) -> int:
    if dtype in PLAIN_BYTES:
        return count * PLAIN_BYTES[dtype]
    numbers, size = block_size(dtype)
    return count // numbers * size


def block_size(dtype: str) -> tuple[int, int]:
    """Returns how many numbers a block of this GGUF type holds, and how many bytes it takes."""
    import gguf  # It is slow to import, and safetensors checkpoints do not need it.

    return gguf.GGML_QUANT_SIZES[_gguf_type(dtype)]


def bits(dtype: str) -> int:
    """Returns the bits that one number takes, with its share of any scales, rounded down."""
    numbers, size = (1, PLAIN_BYTES[dtype]) if dtype in PLAIN_BYTES else block_size(dtype)
    return 8 * size // numbers


@cache
def can_dequantize(dtype: str) -> bool:
    try:
        to_floats(dtype, np.zeros((1, block_size(dtype)[1]), np.uint8))
    except (KeyError, NotImplementedError):
        return False
    return True


def to_floats(dtype: str, rows: ByteRows) -> NDArray[np.float32]:
    if dtype == "bf16":
        return (rows.view("<u2").astype(np.uint32) << 16).view(np.float32)
    if dtype in PLAIN_BYTES:
        return rows.view("<f2" if dtype == "f16" else "<f4").astype(np.float32)
    import gguf

    with np.errstate(all="ignore"):  # A damaged scale is reported later, as non-finite logits.
        return np.asarray(gguf.dequantize(rows, _gguf_type(dtype)), np.float32)


@cache
def codebook(dtype: str) -> NDArray[np.uint8] | None:
    """Returns the vectors that a type from IQ1_S to IQ3_S chooses among, end to end.

    Each number is replaced by its rank among those that occur. Other types have no codebook.
    """
    if not dtype.startswith(("iq1", "iq2", "iq3")):
        return None
    from gguf import quants

    kind = getattr(quants, dtype.upper())
    kind.init_grid()
    return np.asarray(np.searchsorted(kind.grid_map, kind.grid.ravel()), np.uint8)


def _gguf_type(dtype: str) -> Any:
    import gguf

    return gguf.GGMLQuantizationType[dtype.upper()]
