"""The ways in which files encode numbers: plainly, or in one of GGUF's block types."""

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


def q4_k_as_q4_1(rows: ByteRows) -> ByteRows:
    """Converts Q4_K rows to Q4_1, which the kernels can pack.

    The four-bit values are kept. Only each block's scale and offset are rounded, to float16.
    """
    from gguf.quants import Q4_K

    groups = rows.reshape(-1, block_size("q4_k")[1])  # A group has eight blocks of 32 numbers.
    units = groups[:, :4].view("<f2").astype(np.float32)
    scales, minimums = Q4_K.get_scale_min(groups[:, 4:16])
    blocks = np.empty((len(groups), 8), [("scale", "<f2"), ("offset", "<f2"), ("levels", "<u8", 2)])
    with np.errstate(all="ignore"):
        blocks["scale"], blocks["offset"] = units[:, :1] * scales, -units[:, 1:] * minimums
    # Q4_K shares each byte between two blocks, and Q4_1 between the two halves of one.
    words, low = groups[:, 16:].view("<u8").reshape(-1, 4, 2, 2), np.uint64(0x0F0F0F0F0F0F0F0F)
    first, second, four = words[:, :, 0], words[:, :, 1], np.uint64(4)
    blocks["levels"][:, 0::2] = first & low | (second & low) << four
    blocks["levels"][:, 1::2] = first >> four & low | second & ~low
    return blocks.view(np.uint8).reshape(len(rows), -1)


def _gguf_type(dtype: str) -> Any:
    import gguf

    return gguf.GGMLQuantizationType[dtype.upper()]
