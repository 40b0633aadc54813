"""Finds the key at which top-k and top-p cut each row off, with no sort.

The first kernel makes a histogram of the tokens' distances from the maximum, and finds the bin that
holds the cutoff. It counts tokens for a row with top-k, and sums their masses for a row with only
top-p. The second kernel lists the candidates that this leaves, and searches among them.
"""

import triton
import triton.language as tl
from torch import Tensor

from foredraft._backends.torch.kernels.sampler_inputs import (
    CANDIDATES,
    CUTOFF,
    CUTOFF_BIN,
    MISSING_MASS,
    TOP_K,
    TOP_P,
    TOTAL_MASS,
    VOCABULARY,
)
from foredraft._backends.torch.kernels.sampler_keys import (
    BLOCK,
    INFINITY,
    UNIT_MASS,
    WARPS,
    append,
    find_cutoff,
    finishes_last,
    load_float64,
    make_keys,
    mass_of,
    own_record,
    own_row,
    own_tokens,
    split_at,
)

# A bin is a distance's exponent and 7 more bits, from 2^-8 to 2^8. The end bins take the rest.
_BINS = tl.constexpr(16 << 7)
_FIRST_BIN = tl.constexpr((127 - 8) << 7)
_SMALL_TOP_K = tl.constexpr(64)


@triton.jit
def _bins_of(logits: tl.tensor, maximum: tl.tensor) -> tl.tensor:
    bins = ((maximum - logits).to(tl.int32, bitcast=True) >> 16) - _FIRST_BIN
    return tl.minimum(tl.maximum(bins, 0), _BINS - 1)


@triton.jit
def _needs_cutoff(record: tl.tensor, maximum: tl.tensor) -> tl.tensor:
    truncates = (tl.load(record + TOP_K) > 0) | (load_float64(record + TOP_P) < 1)
    return truncates & (tl.abs(maximum) < INFINITY)


@triton.jit
def _top_p_of(mass: tl.tensor, record: tl.tensor) -> tl.tensor:
    """The mass that top-p must keep. The clamps hold it in range after rounding."""
    needed = tl.ceil(load_float64(record + TOP_P) * mass.to(tl.float64)).to(tl.int64)
    return tl.minimum(tl.maximum(needed, 1), mass)


@triton.jit
def _histogram_kernel(
    processed: tl.tensor, maxima: tl.tensor, inputs: tl.tensor, histograms: tl.tensor
) -> None:
    record, maximum = own_record(inputs), tl.load(maxima + tl.program_id(1))
    if not _needs_cutoff(record, maximum):
        return
    logits, top_k = tl.load(own_row(processed) + own_tokens()), tl.load(record + TOP_K)
    # Most tokens are plainly past the cutoff. Leaving them out spares most of the atomics.
    if top_k > 0:
        amounts = tl.full([BLOCK], 1, tl.int64)
        # The block is cut into _SMALL_TOP_K parts, and the floor is the least of their maxima. That
        # many logits reach it, so a top-k of at most that size keeps no lower one.
        floor = tl.min(tl.max(tl.reshape(logits, [_SMALL_TOP_K, BLOCK // _SMALL_TOP_K]), 1), 0)
        matters = (logits > -INFINITY) & (
            logits >= tl.where(top_k > _SMALL_TOP_K, -INFINITY, floor)
        )
    else:
        amounts = mass_of(logits, maximum, record).to(tl.int64)
        tl.atomic_add(record + TOTAL_MASS, tl.sum(amounts, 0), sem="relaxed")
        # All the tokens up to this mass have together at most half of what top-p leaves out.
        share = (1 - load_float64(record + TOP_P)) / (2 * tl.load(record + VOCABULARY))
        matters = amounts > (share * UNIT_MASS).to(tl.int64)
    histogram = histograms + tl.program_id(1) * _BINS
    tl.atomic_add(histogram + _bins_of(logits, maximum), amounts, matters, sem="relaxed")

    if finishes_last(record):
        needed = tl.where(top_k > 0, top_k, _top_p_of(tl.load(record + TOTAL_MASS), record))
        sums = tl.cumsum(tl.load(histogram + tl.arange(0, _BINS)), 0)
        tl.store(record + CUTOFF_BIN, tl.sum((sums < needed).to(tl.int32), 0))
        tl.store(record + MISSING_MASS, needed - tl.max(tl.where(sums < needed, sums, 0), 0))


@triton.jit
def _cutoff_kernel(
    processed: tl.tensor, maxima: tl.tensor, inputs: tl.tensor, lists: tl.tensor
) -> None:
    record, maximum = own_record(inputs), tl.load(maxima + tl.program_id(1))
    if not _needs_cutoff(record, maximum):
        return
    tokens, candidates, top_k = own_tokens(), own_row(lists), tl.load(record + TOP_K)
    logits = tl.load(own_row(processed) + tokens)
    bins, cutoff_bin = _bins_of(logits, maximum), tl.load(record + CUTOFF_BIN).to(tl.int32)
    # Top-p divides the mass that top-k keeps, so a row with top-k lists the earlier bins too.
    chosen = tl.where(top_k > 0, bins <= cutoff_bin, bins == cutoff_bin) & (logits > -INFINITY)
    start = tl.atomic_add(record + CANDIDATES, tl.sum(chosen.to(tl.int64), 0), sem="relaxed")
    append(candidates + start, make_keys(logits, tokens), chosen)

    if finishes_last(record):
        size, needed = tl.load(record + CANDIDATES).to(tl.int32), tl.load(record + MISSING_MASS)
        cutoff = tl.full([], 0, tl.int64)
        if top_k > 0:
            cutoff = find_cutoff(top_k, candidates, size, None, None)
            mass, _, _ = split_at(cutoff, candidates, size, maximum, record)
            needed = _top_p_of(mass, record)
        if load_float64(record + TOP_P) < 1:
            cutoff = find_cutoff(needed, candidates, size, maximum, record)
        tl.store(record + CUTOFF, cutoff)


def find_cutoffs(processed: Tensor, maxima: Tensor, inputs: Tensor) -> None:
    """Writes each row's cutoff into its record."""
    rows, width = processed.shape
    grid = width // BLOCK.value, rows
    histograms, lists = inputs.new_zeros(rows, _BINS.value), inputs.new_empty(rows, width)
    _histogram_kernel[grid](
        processed, maxima, inputs, histograms, num_warps=WARPS, enable_fp_fusion=False
    )
    # Left to itself, the assembler chooses 64 registers and spills.
    _cutoff_kernel[grid](
        processed, maxima, inputs, lists, num_warps=WARPS, maxnreg=80, enable_fp_fusion=False
    )
