"""Applies penalties, bias and masks to the logits, and finds each row's maximum."""

import triton
import triton.language as tl
from torch import Tensor

from foredraft._backends.torch.kernels.elementwise import row_stride
from foredraft._backends.torch.kernels.sampler_inputs import (
    ALLOWED,
    BIAS,
    FREQUENCY_PENALTY,
    HISTORY,
    MAXIMUM,
    MAXIMUM_NOT_WITHHELD,
    PATH,
    PRESENCE_PENALTY,
    REPETITION_PENALTY,
    ROW,
    VOCABULARY,
    WITHHELD,
)
from foredraft._backends.torch.kernels.sampler_keys import (
    BLOCK,
    INFINITY,
    WARPS,
    finishes_last,
    load_float32,
    make_keys,
    own_record,
    own_row,
    own_tokens,
    value_of,
)
from foredraft._backends.torch.sampler import MAX_LOGIT

_MAX_LOGIT = tl.constexpr(MAX_LOGIT)


@triton.jit
def _list_at(inputs: tl.tensor, field: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first word and the size of one of this row's lists."""
    start = own_record(inputs) + field
    return inputs.to(tl.pointer_type(tl.int32)) + tl.load(start), tl.load(start + 1).to(tl.int32)


@triton.jit
def _places_in(listed: tl.tensor, size: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Where each of this program's tokens is in a list, or -1.

    It scatters the places into its own block of the output `row`, which holds nothing yet.
    """
    scratch = row.to(tl.pointer_type(tl.int32))
    tl.store(scratch + own_tokens(), -1)
    tl.debug_barrier()
    for start in range(0, size, BLOCK):
        places = start + tl.arange(0, BLOCK)
        tokens = tl.load(listed + places, places < size, -BLOCK)
        tl.store(scratch + tokens, places, tokens // BLOCK == tl.program_id(0))
    tl.debug_barrier()
    found = tl.load(scratch + own_tokens())
    tl.debug_barrier()
    return found


@triton.jit
def _penalise(
    logits: tl.tensor,
    inputs: tl.tensor,
    row: tl.tensor,
    drafted: tl.tensor,
    depth_step: int,
    depth: int,
) -> tl.tensor:
    record, tokens = own_record(inputs), own_tokens()
    history, size = _list_at(inputs, HISTORY)
    places = _places_in(history, size, row)
    counts = tl.load(history + size + places, places >= 0, 0)
    path, length = _list_at(inputs, PATH)
    for step in range(length):
        counts += (tokens == tl.load(path + step)).to(tl.int32)
    for step in range(depth):
        counts += (tokens == tl.load(drafted + step * depth_step)).to(tl.int32)
    repetition = load_float32(record + REPETITION_PENALTY)
    scaled = tl.where(logits > 0, tl.div_rn(logits, repetition), logits * repetition)
    scaled = tl.minimum(tl.maximum(scaled, -_MAX_LOGIT), _MAX_LOGIT)
    frequency = load_float32(record + FREQUENCY_PENALTY)
    penalty = load_float32(record + PRESENCE_PENALTY) + frequency * counts.to(tl.float32)
    return tl.where(counts > 0, scaled - penalty, tl.where(places >= 0, scaled, logits))


@triton.jit
def _raise_maximum(field: tl.tensor, logits: tl.tensor) -> None:
    tl.atomic_max(field, make_keys(tl.max(logits, 0), 0), sem="relaxed")


@triton.jit(do_not_specialize=["source", "stride", "drafted", "row_step", "depth_step", "depth"])
def _process_kernel(
    source: tl.tensor,
    stride: int,
    inputs: tl.tensor,
    drafted: tl.tensor,
    row_step: int,
    depth_step: int,
    depth: int,
    out: tl.tensor,
    maxima: tl.tensor,
) -> None:
    record, row, tokens = own_record(inputs), own_row(out), own_tokens()
    is_allowed = tokens < tl.load(record + VOCABULARY).to(tl.int32)
    logits = tl.load(source + tl.load(record + ROW) * stride + tokens, is_allowed, 0.0)
    logits = logits.to(tl.float32)
    given = logits
    if tl.load(record + HISTORY) != 0:
        own_drafted = drafted + tl.program_id(1) * row_step
        logits = _penalise(logits, inputs, row, own_drafted, depth_step, depth)
    biased, bias_size = _list_at(inputs, BIAS)
    if bias_size > 0:
        places = _places_in(biased, bias_size, row)
        bias = tl.load(biased + bias_size + places, places >= 0, 0).to(tl.float32, bitcast=True)
        logits = tl.where(places >= 0, tl.minimum(logits + bias, _MAX_LOGIT), logits)
    logits = tl.where(tl.abs(given) < INFINITY, logits, given)  # Clamping would hide an overflow.
    if tl.load(record + ALLOWED) != 0:
        bits, words = _list_at(inputs, ALLOWED)
        word = tl.load(bits + (tokens >> 5), (tokens >> 5) < words, 0)
        is_allowed &= ((word >> (tokens & 31)) & 1) != 0
    # A NaN fails this comparison and becomes +inf, which also makes its row unusable.
    logits = tl.where(is_allowed, tl.where(logits < INFINITY, logits, INFINITY), -INFINITY)

    withheld, withheld_size = _list_at(inputs, WITHHELD)
    if withheld_size > 0:
        is_withheld = _places_in(withheld, withheld_size, row) >= 0
        _raise_maximum(record + MAXIMUM_NOT_WITHHELD, tl.where(is_withheld, -INFINITY, logits))
    _raise_maximum(record + MAXIMUM, logits)
    tl.store(row + tokens, logits)

    if finishes_last(record):
        maximum = value_of(tl.load(record + MAXIMUM))
        if withheld_size > 0:
            # Stop tokens are withheld only if the whole row has some other token left.
            other_maximum = value_of(tl.load(record + MAXIMUM_NOT_WITHHELD))
            if other_maximum > -INFINITY:
                maximum = other_maximum
                for start in range(0, withheld_size, BLOCK):
                    listed = start + tl.arange(0, BLOCK)
                    stops = tl.load(withheld + listed, listed < withheld_size, -1)
                    in_row = (stops >= 0) & (stops < tl.num_programs(0) * BLOCK)
                    tl.store(row + stops, -INFINITY, in_row)
        tl.store(maxima + tl.program_id(1), maximum)


def process(
    logits: Tensor, inputs: Tensor, drafted: Tensor | None, out: Tensor, maxima: Tensor
) -> None:
    """Fills `out`, which is [request, whole blocks of tokens], and `maxima`."""
    if drafted is None:
        drafted, steps, depth = inputs, (0, 0), 0  # Any int64 tensor avoids another compilation.
    else:
        drafted = drafted.long()
        steps, depth = (drafted.stride(0), drafted.stride(1)), drafted.shape[1]
    _process_kernel[out.shape[1] // BLOCK.value, out.shape[0]](
        logits,
        row_stride(logits),
        inputs,
        drafted,
        *steps,
        depth,
        out,
        maxima,
        num_warps=WARPS,
        enable_fp_fusion=False,
    )
