"""Turns processed logits into the best tokens or into probabilities.

A token's key has the flag if truncation keeps it, so the kept tokens come first. Each program finds
the largest key in each of its groups of tokens. The best `count` tokens are all in the best `count`
groups, so the merge reads no other group.
"""

import triton
import triton.language as tl
from torch import Tensor

from foredraft._backends.torch.kernels.sampler_inputs import HAS_NOISE, NOISE_KEY, TEMPERATURE
from foredraft._backends.torch.kernels.sampler_keys import (
    ABOVE_KEYS,
    BLOCK,
    FLAG,
    WARPS,
    append,
    find_cutoff,
    finishes_last,
    is_kept,
    load_float32,
    make_keys,
    mass_of,
    own_record,
    own_row,
    own_tokens,
    split_at,
    token_of,
    value_of,
)
from foredraft._backends.torch.noise import LAST_SHIFT, MIX_STEPS, STRIDE

_GROUP = tl.constexpr(128)
_GROUPS_IN_BLOCK = tl.constexpr(BLOCK.value // _GROUP.value)
_RANKED = tl.constexpr(32)  # Keys are ranked by comparing this many with as many others.
_STRIDE, _LAST_SHIFT = tl.constexpr(STRIDE), tl.constexpr(LAST_SHIFT)
_FIRST_SHIFT, _FIRST_FACTOR = map(tl.constexpr, MIX_STEPS[0])
_SECOND_SHIFT, _SECOND_FACTOR = map(tl.constexpr, MIX_STEPS[1])


@triton.jit
def _gumbel(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """As `noise.gumbel`."""
    bits = key.to(tl.uint64, bitcast=True) + (tokens + 1).to(tl.uint64) * _STRIDE
    bits = (bits ^ (bits >> _FIRST_SHIFT)) * _FIRST_FACTOR
    bits = (bits ^ (bits >> _SECOND_SHIFT)) * _SECOND_FACTOR
    bits ^= bits >> _LAST_SHIFT
    uniform = tl.minimum(((bits >> 12).to(tl.float32) + 0.5) * 2.0**-52, 1 - 2.0**-24)
    # This is -log1p(-uniform). The quotient makes up for the rounding of 1 - uniform.
    rest = 1 - uniform
    exponential = tl.where(rest == 1, uniform, tl.log(rest) * (uniform / (rest - 1)))
    return -tl.log(exponential)


@triton.jit
def _copy_best(
    count: int, keys: tl.tensor, size: tl.tensor, destination: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Copies up to `count` of the largest keys. Returns their cutoff and their number."""
    cutoff, copied = find_cutoff(count, keys, size, None, None), tl.full([], 0, tl.int32)
    for start in range(0, size, BLOCK):
        places = start + tl.arange(0, BLOCK)
        block = tl.load(keys + places, places < size, -1)
        copied += append(destination + copied, block, block >= cutoff)
    tl.debug_barrier()
    return cutoff, copied


@triton.jit
def _merge(
    count: int, keys: tl.tensor, group_keys: tl.tensor, best: tl.tensor, candidates: tl.tensor
) -> None:
    """Leaves the row's largest `count` keys in `best`, in no order."""
    groups = tl.num_programs(0) * _GROUPS_IN_BLOCK
    if count == 1:
        _, _, largest = split_at(ABOVE_KEYS, group_keys, groups, None, None)
        tl.store(best, largest)
        tl.debug_barrier()
    else:
        floor, best_groups = _copy_best(count, group_keys, groups, best)
        size = tl.full([], 0, tl.int32)
        for start in range(0, best_groups * _GROUP, BLOCK):
            places = start + tl.arange(0, BLOCK)
            inside = places < best_groups * _GROUP
            group = token_of(tl.load(best + places // _GROUP, inside, 0)).to(tl.int32) // _GROUP
            block = tl.load(keys + group * _GROUP + places % _GROUP, inside, -1)
            size += append(candidates + size, block, block >= floor)
        tl.debug_barrier()
        _copy_best(count, candidates, size, best)


@triton.jit
def _ranks(block: tl.tensor, keys: tl.tensor, size: int) -> tl.tensor:
    ranks = tl.zeros([_RANKED], tl.int32)
    for start in range(0, size, _RANKED):
        places = start + tl.arange(0, _RANKED)
        others = tl.load(keys + places, places < size, 0)
        ranks += tl.sum((others[None, :] > block[:, None]).to(tl.int32), 1)
    return ranks


@triton.jit(do_not_specialize=["count", "noisy"])
def _top_k_kernel(
    processed: tl.tensor,
    maxima: tl.tensor,
    inputs: tl.tensor,
    count: int,
    noisy: int,
    scratch: tl.tensor,
    best_size: int,
    scratch_width: int,
    out_tokens: tl.tensor,
    out_scores: tl.tensor,
    out_eligible: tl.tensor,
) -> None:
    request, record, tokens = tl.program_id(1).to(tl.int64), own_record(inputs), own_tokens()
    group_keys = scratch + request * scratch_width
    best = group_keys + tl.num_programs(0) * _GROUPS_IN_BLOCK
    row_keys = best + best_size  # This and the candidates after it exist only if count is above 1.
    logits, maximum = tl.load(own_row(processed) + tokens), tl.load(maxima + request)
    kept, scores = is_kept(logits, tokens, maximum, record), logits
    has_noise = (noisy != 0) & (tl.load(record + HAS_NOISE) != 0)
    if has_noise:
        noise = _gumbel(tl.load(record + NOISE_KEY), tokens)
        scores = tl.where(
            kept, logits - maximum + load_float32(record + TEMPERATURE) * noise, logits
        )
    keys = make_keys(scores, tokens) | tl.where(kept, FLAG, 0)
    if count > 1:
        tl.store(row_keys + tokens, keys)
    own_groups = tl.program_id(0) * _GROUPS_IN_BLOCK + tl.arange(0, _GROUPS_IN_BLOCK)
    tl.store(group_keys + own_groups, tl.max(tl.reshape(keys, [_GROUPS_IN_BLOCK, _GROUP]), 1))

    if finishes_last(record):
        _merge(count, row_keys, group_keys, best, row_keys + tl.num_programs(0) * BLOCK)
        eligible, lowest_kept, _ = split_at(FLAG, best, count, None, None)
        tl.store(out_eligible + request, tl.maximum(eligible, 1))
        for start in range(0, count, _RANKED):
            places = start + tl.arange(0, _RANKED)
            block = tl.load(best + places, places < count, 0)
            values, columns = value_of(block), request * count + _ranks(block, best, count)
            # Scores must not rise along a row, so a truncated token's is capped at the lowest kept.
            capped = tl.minimum(values - maximum, value_of(lowest_kept))
            values = tl.where(has_noise & (block < FLAG), capped, values)
            tl.store(out_tokens + columns, token_of(block), places < count)
            tl.store(out_scores + columns, values, places < count)


def top_k(
    processed: Tensor, maxima: Tensor, inputs: Tensor, count: int, *, noisy: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """As `Sampler.top_k`."""
    rows, width = processed.shape
    best_size = count + -count % 16  # Sizes that 16 divides give aligned rows and one compilation.
    scratch_width = width // _GROUP.value + best_size
    if count > 1:
        scratch_width += width + min(width, count * _GROUP.value)
    scratch = inputs.new_empty(rows, scratch_width)
    results = (
        inputs.new_empty(rows, count),
        maxima.new_empty(rows, count),
        inputs.new_empty(rows, 1),
    )
    _top_k_kernel[width // BLOCK.value, rows](
        processed,
        maxima,
        inputs,
        count,
        int(noisy),
        scratch,
        best_size,
        scratch_width,
        *results,
        num_warps=WARPS,
        enable_fp_fusion=False,
    )
    return results


@triton.jit(do_not_specialize=["size"])
def _masses_kernel(
    processed: tl.tensor,
    maxima: tl.tensor,
    inputs: tl.tensor,
    size: int,
    out: tl.tensor,
    totals: tl.tensor,
) -> None:
    request, record, tokens = tl.program_id(1).to(tl.int64), own_record(inputs), own_tokens()
    logits, maximum = tl.load(own_row(processed) + tokens), tl.load(maxima + request)
    kept = is_kept(logits, tokens, maximum, record)
    masses = tl.where(kept, mass_of(logits, maximum, record), 0.0)
    tl.store(out + request * size + tokens, masses, tokens < size)
    tl.atomic_add(totals + request, tl.sum(masses.to(tl.int64), 0), sem="relaxed")


def probabilities(processed: Tensor, maxima: Tensor, inputs: Tensor, size: int) -> Tensor:
    """As `Sampler.probabilities`, for a vocabulary of `size` tokens."""
    rows, width = processed.shape
    # The totals start at 1, which is too little to matter, so that an unusable row avoids 0 / 0.
    masses, totals = maxima.new_empty(rows, size), inputs.new_ones(rows, 1)
    _masses_kernel[width // BLOCK.value, rows](
        processed, maxima, inputs, size, masses, totals, num_warps=WARPS, enable_fp_fusion=False
    )
    return masses.div_(totals)
