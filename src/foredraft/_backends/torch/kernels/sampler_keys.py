"""What the sampler's kernels share: keys that order tokens, and a search among keys.

Each kernel's grid is [block of the vocabulary, request]. The last of a row's programs to finish
merges their results, which saves a launch. Programs combine only integers, by sums and maxima, so
the order in which they finish cannot change a result.

A key is a positive int64. From its top, it has a flag, the 32 bits of a float in an order-keeping
form, and 30 bits that fall as the token's id rises. So no two of a row's keys are equal, and of two
tokens with equal floats the one with the lower id has the larger key.
"""

import triton
import triton.language as tl

from foredraft._backends.torch.kernels.sampler_inputs import (
    CUTOFF,
    FIELDS,
    FINISHED,
    INVERSE_TEMPERATURE,
    MIN_P_DISTANCE,
)

BLOCK = tl.constexpr(2048)  # Tokens for each program. Rows are padded to whole blocks with -inf.
WARPS = 8
FLAG = tl.constexpr(1 << 62)
ABOVE_KEYS = tl.constexpr((1 << 63) - 1)
INFINITY = tl.constexpr(float("inf"))
# The mass of a row's best token. Masses are summed as integers, and 2^22 of them cannot overflow.
UNIT_MASS = tl.constexpr(float(1 << 40))
_LAST_TOKEN = tl.constexpr((1 << 30) - 1)


@triton.jit
def own_record(inputs: tl.tensor) -> tl.tensor:
    return inputs + tl.program_id(1) * FIELDS


@triton.jit
def own_row(buffer: tl.tensor) -> tl.tensor:
    """The start of this program's row, in a buffer with an element for each token."""
    return buffer + tl.program_id(1).to(tl.int64) * tl.num_programs(0) * BLOCK


@triton.jit
def own_tokens() -> tl.tensor:
    return tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def load_float64(field: tl.tensor) -> tl.tensor:
    return tl.load(field).to(tl.float64, bitcast=True)


@triton.jit
def load_float32(field: tl.tensor) -> tl.tensor:
    return load_float64(field).to(tl.float32)


@triton.jit
def finishes_last(record: tl.tensor) -> tl.tensor:
    """True in one program of the row, which then sees all that the others have written.

    One thread runs the atomic, so the barriers order the other threads' accesses around it.
    """
    tl.debug_barrier()
    finished = tl.atomic_add(record + FINISHED, 1, sem="acq_rel", scope="gpu").to(tl.int32) + 1
    tl.debug_barrier()
    return finished % tl.num_programs(0) == 0


@triton.jit
def make_keys(values: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = values.to(tl.int32, bitcast=True).to(tl.int64)
    magnitude = bits & 0x7FFFFFFF
    ordered = tl.where(bits < 0, -magnitude, magnitude) + (1 << 31)  # The two zeros are equal.
    return (ordered << 30) | (-tokens + _LAST_TOKEN)


@triton.jit
def value_of(keys: tl.tensor) -> tl.tensor:
    signed = ((keys >> 30) & 0xFFFFFFFF) - (1 << 31)
    bits = tl.where(signed < 0, (1 << 31) - signed, signed)
    return bits.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def token_of(keys: tl.tensor) -> tl.tensor:
    return -(keys & _LAST_TOKEN) + _LAST_TOKEN


@triton.jit
def mass_of(logits: tl.tensor, maximum: tl.tensor, record: tl.tensor) -> tl.tensor:
    return tl.exp((logits - maximum) * load_float32(record + INVERSE_TEMPERATURE)) * UNIT_MASS


@triton.jit
def is_kept(
    logits: tl.tensor, tokens: tl.tensor, maximum: tl.tensor, record: tl.tensor
) -> tl.tensor:
    """Whether the tokens pass top-k, top-p and min-p. Masked tokens and unusable rows do not."""
    distance = maximum - logits
    passes_min_p = distance <= load_float32(record + MIN_P_DISTANCE)
    passes_cutoff = make_keys(logits, tokens) >= tl.load(record + CUTOFF)
    return passes_min_p & passes_cutoff & (distance < INFINITY)


@triton.jit
def append(destination: tl.tensor, keys: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    """Stores the chosen keys with no gaps, and returns their number."""
    ones = chosen.to(tl.int32)
    tl.store(destination + tl.cumsum(ones, 0) - 1, keys, chosen)
    return tl.sum(ones, 0)


@triton.jit
def split_at(
    threshold: tl.tensor, keys: tl.tensor, size: tl.tensor, maximum: tl.tensor, record: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the amount of the keys that reach the threshold, their lowest, and the next key.

    The amount is their mass, or their number if `maximum` and `record` are None.
    """
    amount = tl.full([], 0, tl.int64)
    lowest = tl.full([], ABOVE_KEYS, tl.int64)
    next_key = tl.full([], 0, tl.int64)
    for start in range(0, size, BLOCK):
        places = start + tl.arange(0, BLOCK)
        block = tl.load(keys + places, places < size, 0)
        reaches = (places < size) & (block >= threshold)
        if record is None:
            amount += tl.sum(reaches.to(tl.int32), 0)
        else:
            masses = tl.where(reaches, mass_of(value_of(block), maximum, record), 0.0)
            amount += tl.sum(masses.to(tl.int64), 0)
        lowest = tl.minimum(lowest, tl.min(tl.where(reaches, block, ABOVE_KEYS), 0))
        next_key = tl.maximum(next_key, tl.max(tl.where(reaches, 0, block), 0))
    return amount, lowest, next_key


@triton.jit
def find_cutoff(
    needed: tl.tensor, keys: tl.tensor, size: tl.tensor, maximum: tl.tensor, record: tl.tensor
) -> tl.tensor:
    """The key at which the amount, summed from the largest key down, reaches `needed`, or else 0.

    This bisects, and moves each bound on to a key that is present. So it takes about log2(size)
    steps, and never more than 63.
    """
    low = tl.full([], 0, tl.int64)
    high = tl.full([], ABOVE_KEYS, tl.int64)
    while low < high:
        middle = high - ((high - low) >> 1)
        amount, lowest, next_key = split_at(middle, keys, size, maximum, record)
        low = tl.where(amount >= needed, lowest, low)
        high = tl.where(amount >= needed, high, next_key)
    return low
