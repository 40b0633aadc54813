"""Chooses each row's experts, and groups the rows by expert, without waiting for the device.

A *pair* is a row with one of its chosen experts, and has the index `row * top_k + choice`. Pairs
are sorted by expert, and each expert's are cut into *groups* of at most one tile's rows. A padding
row's pairs have the expert `count`, which is one past the last, and are in no group.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft._backends.torch.kernels.elementwise import row_stride

_PAIR_BLOCK = 1024
_GROUP_BLOCK = 128


class PairGroups(NamedTuple):
    order: Tensor  # The pairs, sorted by expert.
    table: Tensor  # For each group: its expert, its start in `order`, and its size, which may be 0.


@triton.jit(do_not_specialize_on_alignment=["live_rows"])
def _route_kernel(
    logits: tl.tensor,
    stride: int,
    live_rows: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    COUNT: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, ids = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    exists = ids < COUNT
    values = tl.load(logits + row * stride + ids, exists, -float("inf")).to(tl.float32)
    keys = tl.where(values == values, values, float("inf"))  # A NaN is chosen, and so it spreads.
    choices = tl.full([BLOCK], TOP_K, tl.int32)
    for choice in range(TOP_K):
        is_free = exists & (choices == TOP_K)
        best = tl.max(tl.where(is_free, keys, -float("inf")))
        winner = tl.min(tl.where(is_free & (keys == best), ids, BLOCK))
        choices = tl.where(ids == winner, choice, choices)
    is_chosen = choices < TOP_K
    weights = tl.exp(values - tl.max(keys))
    if RENORMALIZE:
        weights = tl.where(is_chosen, weights, 0.0)
    if live_rows is not None:
        ids = tl.where(row < tl.load(live_rows), ids, COUNT)
    tl.store(chosen + row * TOP_K + choices, ids, is_chosen)
    tl.store(shares + row * TOP_K + choices, weights / tl.sum(weights), is_chosen)


def route(
    logits: Tensor, top_k: int, live_rows: Tensor | None, *, renormalize: bool
) -> tuple[Tensor, Tensor]:
    """Returns each pair's expert and its share of the row's output, both as [rows, top_k]."""
    rows, count = logits.shape
    chosen = logits.new_empty(rows, top_k, dtype=torch.int32)
    shares = logits.new_empty(rows, top_k, dtype=torch.float32)
    block = triton.next_power_of_2(count)
    _route_kernel[(rows,)](
        logits,
        row_stride(logits),
        live_rows,
        chosen,
        shares,
        count,
        top_k,
        renormalize,
        block,
        num_warps=1,
        enable_fp_fusion=False,
    )
    return chosen, shares


@triton.jit(do_not_specialize=["pairs", "groups", "group_size"])
def _group_kernel(
    chosen: tl.tensor,
    pairs: int,
    order: tl.tensor,
    table: tl.tensor,
    groups: int,
    group_size: int,
    PAIR_BLOCK: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
) -> None:
    expert, padding = tl.program_id(0), tl.num_programs(0) - 1
    earlier = tl.zeros([PAIR_BLOCK], tl.int32)
    for first in range(0, pairs, PAIR_BLOCK):
        pair = first + tl.arange(0, PAIR_BLOCK)
        earlier += (tl.load(chosen + pair, pair < pairs, padding) < expert).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    if expert < padding:
        for first in range(0, pairs, PAIR_BLOCK):
            pair = first + tl.arange(0, PAIR_BLOCK)
            is_own = (tl.load(chosen + pair, pair < pairs, padding) == expert).to(tl.int32)
            tl.store(order + end + tl.cumsum(is_own, 0) - 1, pair, is_own != 0)
            end += tl.sum(is_own)
    # From this expert to the next, both terms of the minimum grow by at least its number of groups.
    # So the experts' parts of the table never overlap, and no program waits for another's count.
    first_group = tl.minimum(start, start // group_size + expert)
    end_group = tl.where(expert < padding, tl.minimum(end, end // group_size + expert + 1), groups)
    for first in range(first_group, end_group, GROUP_BLOCK):
        group = first + tl.arange(0, GROUP_BLOCK)
        place, inside = start + (group - first_group) * group_size, group < end_group
        tl.store(table + 3 * group, expert, inside)
        tl.store(table + 3 * group + 1, place, inside)
        tl.store(table + 3 * group + 2, tl.minimum(tl.maximum(end - place, 0), group_size), inside)


def group_pairs(chosen: Tensor, count: int, group_size: int) -> PairGroups:
    pairs = chosen.numel()
    groups = min(pairs, pairs // group_size + count)  # No routing needs more.
    order, table = chosen.new_empty(pairs), chosen.new_empty(groups, 3)
    _group_kernel[(count + 1,)](
        chosen,
        pairs,
        order,
        table,
        groups,
        group_size,
        _PAIR_BLOCK,
        _GROUP_BLOCK,
        enable_fp_fusion=False,
    )
    return PairGroups(order, table)
