"""Attention's two kernels: one computes partials, and the other merges each row's in order.

A partial is the state of an online softmax (Milakov and Gimelshein, 2018) over some keys: the
highest score m, the sum of 2^(score - m), and the sum of the values under those same weights.
Launch both without fused multiply-adds, so that `_merge` rounds alike in each.
"""

import math

import triton
import triton.language as tl

from foredraft._backends.torch import padded_batch, ragged_batch
from foredraft._core import cache_groups

LOG2_E = tl.constexpr(math.log2(math.e))
_SPLIT_SIZE = tl.constexpr(ragged_batch.SPLIT_SIZE)
_ITEM_WORDS = tl.constexpr(len(ragged_batch.WorkItem._fields))
_PAGE_SIZE = tl.constexpr(cache_groups.PAGE_SIZE)
_FIRST_PAGE_SLOT = tl.constexpr(padded_batch.FIRST_PAGE_SLOT)
# The m of a partial with no keys. With -inf, the difference of two of them would be NaN.
_NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def _merge(
    best: tl.tensor,
    weight: tl.tensor,
    total: tl.tensor,
    other_best: tl.tensor,
    other_weight: tl.tensor,
    other_total: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Merges two partials. If one has no keys, the result has just the other's bits."""
    top = tl.maximum(best, other_best)
    factor, other_factor = tl.exp2(best - top), tl.exp2(other_best - top)
    weight = weight * factor + other_weight * other_factor
    return top, weight, total * factor[:, None] + other_total * other_factor[:, None]


@triton.jit
def _no_keys(ROWS: tl.constexpr, DIMS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    best = tl.full([ROWS], _NO_SCORE, tl.float32)
    return best, tl.full([ROWS], 0.0, tl.float32), tl.full([ROWS, DIMS], 0.0, tl.float32)


@triton.jit(do_not_specialize=["window", "lookahead"])
def partials_kernel(
    q: tl.tensor,
    q_stride: int,
    entries: tl.tensor,
    sums: tl.tensor,
    scores: tl.tensor,
    query_of: tl.tensor,
    positions: tl.tensor,
    first_partials: tl.tensor,
    item_count: tl.tensor,
    window_offset: tl.tensor,
    items: tl.tensor,
    scale: float,
    window: int,
    lookahead: int,  # How far past its own position a row sees, which is 0 if it is causal.
    KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
) -> None:
    count = tl.load(item_count)
    tables = items + count * _ITEM_WORDS + tl.where(window > 0, tl.load(window_offset), 0)
    lanes, dims = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_DIMS)[None, :]
    for unit in range(tl.program_id(0), count * KV_HEADS, tl.num_programs(0)):
        item, kv_head = items + unit // KV_HEADS * _ITEM_WORDS, unit % KV_HEADS
        first_row, row_count, partial = tl.load(item), tl.load(item + 1), tl.load(item + 2)
        begin, end, lowest_position = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
        pages, path_start, path = tl.load(item + 6), tl.load(item + 7), tl.load(item + 8)
        if window > 0:  # The pages before the window may have been freed.
            begin = tl.maximum(begin, lowest_position - window + 1)

        rows, heads = first_row + lanes // GROUP_SIZE, kv_head * GROUP_SIZE + lanes % GROUP_SIZE
        query_rows = tl.load(query_of + rows, lanes < row_count * GROUP_SIZE, -1)
        is_live = query_rows >= 0
        if (begin < end) & (tl.max(query_rows, 0) >= 0):
            inside = is_live[:, None] & (dims < HEAD_DIM)
            offsets = query_rows.to(tl.int64) * q_stride + heads * HEAD_DIM
            queries = tl.load(q + offsets[:, None] + dims, inside, 0.0)
            position = tl.load(positions + rows, is_live, 0)[:, None]
            first_seen = tl.where(window > 0, position - window + 1, 0)
            last_seen = tl.minimum(position + lookahead, end - 1)

            best, weight, total = _no_keys(BLOCK_QUERIES, BLOCK_DIMS)
            for split in range(begin // _SPLIT_SIZE * _SPLIT_SIZE, end, _SPLIT_SIZE):
                split_best, split_weight, split_total = _no_keys(BLOCK_QUERIES, BLOCK_DIMS)
                first = tl.maximum(split, begin // BLOCK_KEYS * BLOCK_KEYS)
                for start in range(first, tl.minimum(split + _SPLIT_SIZE, end), BLOCK_KEYS):
                    at = start + tl.arange(0, BLOCK_KEYS)  # The keys' positions.
                    is_read, is_listed = (at >= begin) & (at < end), at >= path_start
                    page = tl.load(tables + pages + at // _PAGE_SIZE, is_read & ~is_listed, 0)
                    listed = tl.load(tables + path + at - path_start, is_read & is_listed, 0)
                    paged = _FIRST_PAGE_SLOT + page * _PAGE_SIZE + at % _PAGE_SIZE
                    slots = tl.where(is_listed, listed, paged).to(tl.int64)
                    source = entries + ((slots * 2 * KV_HEADS + kv_head) * HEAD_DIM)[:, None] + dims
                    # Unread keys are zeros, because zero times an unwritten value could be NaN.
                    is_loaded = is_read[:, None] & (dims < HEAD_DIM)
                    keys = tl.load(source, is_loaded, 0.0)
                    values = tl.load(source + KV_HEADS * HEAD_DIM, is_loaded, 0.0)

                    score = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
                    is_seen = (at[None, :] >= first_seen) & (at[None, :] <= last_seen)
                    score = tl.where(is_seen, score, -math.inf)
                    top = tl.maximum(split_best, tl.max(score, 1))
                    weights, factor = tl.exp2(score - top[:, None]), tl.exp2(split_best - top)
                    split_best, split_weight = top, split_weight * factor + tl.sum(weights, 1)
                    split_total = tl.dot(
                        weights.to(values.dtype),
                        values,
                        split_total * factor[:, None],
                        input_precision="ieee",
                    )
                best, weight, total = _merge(
                    best, weight, total, split_best, split_weight, split_total
                )

            partials = tl.load(first_partials + rows, is_live, 0).to(tl.int64) + partial
            outputs = partials * KV_HEADS * GROUP_SIZE + heads
            tl.store(scores + 2 * outputs, best, is_live)
            tl.store(scores + 2 * outputs + 1, weight, is_live)
            tl.store(sums + outputs[:, None] * HEAD_DIM + dims, total, inside)


@triton.jit(do_not_specialize=["window"])
def merge_kernel(
    sums: tl.tensor,
    scores: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    row_of: tl.tensor,
    query_of: tl.tensor,
    positions: tl.tensor,
    first_partials: tl.tensor,
    partial_counts: tl.tensor,
    leading_splits: tl.tensor,
    window: int,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    dims = tl.arange(0, BLOCK_DIMS)[None, :]
    is_head = heads < HEADS
    inside = is_head[:, None] & (dims < HEAD_DIM)
    row = tl.load(row_of + query)
    first_partial = tl.load(first_partials + row).to(tl.int64)
    # A padded query has no partials. Those before a row's window may not have been computed.
    count = tl.where(tl.load(query_of + row) == query, tl.load(partial_counts + row), 0)
    first_seen = tl.where(window > 0, tl.maximum(tl.load(positions + row) - window + 1, 0), 0)
    skipped = tl.maximum(first_seen // _SPLIT_SIZE - tl.load(leading_splits + row) + 1, 0)

    best, weight, total = _no_keys(BLOCK_HEADS, BLOCK_DIMS)
    for partial in tl.range(skipped, count, num_stages=4):
        inputs = (first_partial + partial) * HEADS + heads
        best, weight, total = _merge(
            best,
            weight,
            total,
            tl.load(scores + 2 * inputs, is_head, 0.0),
            tl.load(scores + 2 * inputs + 1, is_head, 0.0),
            tl.load(sums + inputs[:, None] * HEAD_DIM + dims, inside, 0.0),
        )
    if sinks is not None:  # A sink is one more key, whose value is zero.
        sink = tl.load(sinks + heads, is_head, 0.0).to(tl.float32) * LOG2_E
        _, zeros, no_total = _no_keys(BLOCK_HEADS, BLOCK_DIMS)
        best, weight, total = _merge(best, weight, total, sink, zeros + 1, no_total)
    result = tl.where(count > 0, total / weight[:, None], 0.0)
    tl.store(out + (query * HEADS + heads[:, None]) * HEAD_DIM + dims, result, inside)
