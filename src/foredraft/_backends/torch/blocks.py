"""Turns GGUF's blocks, or floats, into the fields of a PackedFormat, on any device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from foredraft._backends.torch.formats import INT8, PackedFormat
from foredraft._checkpoint import encodings


class BlockFields(NamedTuple):
    """Each is unsigned integers in the shape [blocks, fields]. A float16 is given as its bits."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None = None
    factors: Tensor | None = None  # For the scales, and for the offsets.


def split_blocks(dtype: str, rows: Tensor) -> BlockFields:
    """`rows` has the bytes of whole blocks of one of the KEPT_FORMATS."""
    return _SPLITTERS[dtype](rows.reshape(-1, encodings.block_size(dtype)[1]).int())


def quantize_blocks(values: Tensor, packed: PackedFormat) -> BlockFields:
    """Rounds whole groups of floats to int8 or int4, with the scales of Q8_0 and Q4_0."""
    groups = values.reshape(-1, packed.group).float()
    largest = groups.gather(1, groups.abs().argmax(1, keepdim=True))
    # int4 has one more level below zero than above, and gives that level to the largest weight.
    scales = (largest.abs() / 127 if packed == INT8 else largest / -8).half()
    levels = (groups / scales).nan_to_num(0, 0, 0).round()
    codes = (levels + packed.zero).clamp(0, 2 * packed.zero - 1).int()
    return BlockFields(codes, scales.view(torch.int16).int() & 0xFFFF)


def _bit_fields(data: Tensor, bits: int, run: int) -> Tensor:
    """In each run of bytes, the lowest fields of all the bytes come first, then the next lowest."""
    shifts = torch.arange(0, 8, bits, dtype=torch.int32, device=data.device)[:, None]
    return (torch.unflatten(data, 1, (-1, 1, run)) >> shifts & (1 << bits) - 1).flatten(1)


def _float16(data: Tensor) -> Tensor:
    return data[:, :1] | data[:, 1:] << 8


def _factors(scale: Tensor, minimum: Tensor | None = None) -> Tensor:
    """GGUF subtracts a minimum, so the sign of its factor is flipped to make an offset."""
    offset = torch.zeros_like(scale[:, :1]) if minimum is None else _float16(minimum) ^ 0x8000
    return torch.cat((_float16(scale), offset), 1)


def _q8_0(blocks: Tensor) -> BlockFields:
    return BlockFields(blocks[:, 2:] ^ 128, _float16(blocks[:, :2]))


def _q4_0(blocks: Tensor) -> BlockFields:
    return BlockFields(_bit_fields(blocks[:, -16:], 4, 16), _float16(blocks[:, :2]))


def _q4_1(blocks: Tensor) -> BlockFields:
    return _q4_0(blocks)._replace(offsets=_float16(blocks[:, 2:4]))


def _q5_0(blocks: Tensor) -> BlockFields:
    low = _q4_0(blocks)
    return low._replace(codes=low.codes | _bit_fields(blocks[:, -20:-16], 1, 1) << 4)


def _q5_1(blocks: Tensor) -> BlockFields:
    return _q5_0(blocks)._replace(offsets=_float16(blocks[:, 2:4]))


def _q2_k(blocks: Tensor) -> BlockFields:
    groups, codes, scale, minimum = blocks.split([16, 64, 2, 2], 1)
    factors = _factors(scale, minimum)
    return BlockFields(_bit_fields(codes, 2, 32), groups & 15, groups >> 4, factors)


def _q3_k(blocks: Tensor) -> BlockFields:
    high, low, scales_low, scales_high, scale = blocks.split([32, 64, 8, 4, 2], 1)
    codes = _bit_fields(low, 2, 32) | _bit_fields(high, 1, 32) << 2
    scales = _bit_fields(scales_low, 4, 8) | _bit_fields(scales_high, 2, 4) << 4
    return BlockFields(codes, scales, None, _factors(scale))


def _q4_k(blocks: Tensor) -> BlockFields:
    # The first four groups have a byte for each number of six bits. The last four have their high
    # bits at the top of those bytes, and their low bits in the bytes that follow.
    scale, minimum, scales, offsets, rest = blocks[:, :16].split([2, 2, 4, 4, 4], 1)
    return BlockFields(
        _bit_fields(blocks[:, -128:], 4, 32),
        torch.cat((scales & 63, rest & 15 | scales >> 6 << 4), 1),
        torch.cat((offsets & 63, rest >> 4 | offsets >> 6 << 4), 1),
        _factors(scale, minimum),
    )


def _q5_k(blocks: Tensor) -> BlockFields:
    low = _q4_k(blocks)
    return low._replace(codes=low.codes | _bit_fields(blocks[:, 16:48], 1, 32) << 4)


def _q6_k(blocks: Tensor) -> BlockFields:
    low, high, scales, scale = blocks.split([128, 64, 16, 2], 1)
    codes = _bit_fields(low, 4, 64) | _bit_fields(high, 2, 32) << 4
    return BlockFields(codes, scales ^ 128, None, _factors(scale))


def _iq4_xs(blocks: Tensor) -> BlockFields:
    scale, scales_high, scales_low, codes = blocks.split([2, 2, 4, 128], 1)
    scales = _bit_fields(scales_low, 4, 1) | _bit_fields(scales_high, 2, 1) << 4
    return BlockFields(_bit_fields(codes, 4, 16), scales, None, _factors(scale))


def _mxfp4(blocks: Tensor) -> BlockFields:
    return BlockFields(_bit_fields(blocks[:, 1:], 4, 16), blocks[:, :1])


_SPLITTERS: dict[str, Callable[[Tensor], BlockFields]] = {
    "q8_0": _q8_0,
    "q4_0": _q4_0,
    "q4_1": _q4_1,
    "q5_0": _q5_0,
    "q5_1": _q5_1,
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": _q4_k,
    "q5_k": _q5_k,
    "q6_k": _q6_k,
    "iq4_nl": _q4_0,
    "iq4_xs": _iq4_xs,
    "mxfp4": _mxfp4,
}
