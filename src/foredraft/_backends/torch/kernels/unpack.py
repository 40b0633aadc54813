"""Unpacks a tile of a packed matrix in registers. `formats` describes the planes."""

import triton
import triton.language as tl

from foredraft._backends.torch import formats

_STEP = tl.constexpr(formats.STEP)
_STEPS_PER_FACTOR = tl.constexpr(formats.FACTOR_STEP // formats.STEP)


@triton.jit
def unpack_step(
    planes: tl.tuple, height: tl.tensor, rows: tl.tensor, step: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Returns one step of some rows, as float32 [rows, STEP].

    The planes have `height` rows, and are followed by the matrix's `bit_numbers`.
    """
    low_plane, high_plane, scale_plane, offset_plane, factor_plane, bit_numbers = planes
    GROUPS: tl.constexpr = _STEP // FORMAT.group
    places = height.to(tl.int64) * step + rows
    codes = _load_fields(low_plane, places, bit_numbers, FORMAT.low_bits, _STEP)
    if FORMAT.high_bits:
        high = _load_fields(high_plane, places, bit_numbers, FORMAT.high_bits, _STEP)
        codes |= high << FORMAT.low_bits
    scales = _load_fields(scale_plane, places, bit_numbers, FORMAT.scale_bits, GROUPS)
    if FORMAT.has_factors:
        factor_places = height.to(tl.int64) * (step // _STEPS_PER_FACTOR) + rows
        factors = tl.load(factor_plane + factor_places[:, None])
        scales = (scales - FORMAT.scale_zero).to(tl.float32) * _from_float16(factors)
    elif FORMAT.is_mxfp4:  # The exponent 0 stands for 2^-127, which is a subnormal number.
        scales = tl.maximum(scales << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        scales = _from_float16(scales)
    # Converting integers is slow, so a code's bits are read as a subnormal float, which is exact.
    if FORMAT.is_mxfp4:  # With its three fields in a float32's places, a code is its level / 2^126.
        bits = ((codes & 7) << 22) | ((codes & 8) << 28)
        levels = bits.to(tl.float32, bitcast=True) * 2.0**126
    else:  # An integer's bits are its value / 2^149, so these are the levels / 2^23.
        ZERO: tl.constexpr = 128 if len(FORMAT.levels) > 0 else FORMAT.zero
        if len(FORMAT.levels) > 0:
            codes = _look_up(codes, FORMAT)
        levels = codes.to(tl.float32, bitcast=True) * 2.0**126 - ZERO * 2.0**-23
        scales *= 2.0**23
    if FORMAT.has_offsets:
        offsets = _load_fields(offset_plane, places, bit_numbers, FORMAT.scale_bits, GROUPS)
        if FORMAT.has_factors:
            offsets = offsets.to(tl.float32) * _from_float16(factors >> 16)
        else:
            offsets = _from_float16(offsets)
        values = tl.fma(levels, _for_each_input(scales), _for_each_input(offsets))
    else:
        values = levels * _for_each_input(scales)
    return values


@triton.jit
def _load_fields(
    plane: tl.tensor,
    places: tl.tensor,
    bit_numbers: tl.tensor,
    BITS: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    WORDS: tl.constexpr = BITS * COUNT // 32
    words = tl.load(plane + places[:, None, None] * WORDS + tl.arange(0, WORDS)[None, None, :])
    # Triton unpacks in the tensor core's layout only if all the operands are loaded or constant.
    # With a range for the shifts, each unpacked tile would make a trip through shared memory.
    shifts = tl.load(bit_numbers + tl.arange(0, 32 // BITS)[None, :, None] * BITS)
    return tl.reshape((words >> shifts) & ((1 << BITS) - 1), [places.shape[0], COUNT])


@triton.jit
def _for_each_input(groups: tl.tensor) -> tl.tensor:
    ROWS: tl.constexpr = groups.shape[0]
    GROUPS: tl.constexpr = groups.shape[1]
    repeated = tl.broadcast_to(groups[:, :, None], [ROWS, GROUPS, _STEP // GROUPS])
    return tl.reshape(repeated, [ROWS, _STEP])


@triton.jit
def _look_up(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Returns each code's level in the format's table, plus 128."""
    is_odd_word = (codes & 4) != 0
    low = tl.where(is_odd_word, _table_word(FORMAT, 1), _table_word(FORMAT, 0))
    high = tl.where(is_odd_word, _table_word(FORMAT, 3), _table_word(FORMAT, 2))
    return (tl.where((codes & 8) != 0, high, low) >> ((codes & 3) * 8)) & 255


@triton.constexpr_function
def _table_word(packed: formats.PackedFormat, index: int) -> int:
    """Four levels, each plus 128, as an int32. Constants are faster than a table in memory."""
    levels = packed.levels[4 * index : 4 * index + 4]
    return int.from_bytes(bytes([int(each) + 128 for each in levels]), "little", signed=True)


@triton.jit
def _from_float16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
