"""A layer of experts. `routing` defines pairs and their groups.

A matmul's program takes one group, so it reads that expert once for all the group's rows. Results
are stored by pair, and a row's are summed in the order of its choices, so grouping changes no bit.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft._backends.torch.arithmetic import ExpertArithmetic
from foredraft._backends.torch.kernel_choice import seeded_normal
from foredraft._backends.torch.kernels import matmul
from foredraft._backends.torch.kernels.elementwise import apply_activation
from foredraft._backends.torch.kernels.matmul import MatmulTile, sum_steps
from foredraft._backends.torch.kernels.routing import PairGroups, group_pairs, route
from foredraft._backends.torch.matrix import DeviceMatrix, with_columns
from foredraft._backends.torch.weights import TorchWeights
from foredraft._models.experts import ExpertsConfig, MlpWithExpertsConfig
from foredraft._models.ops import Activation, ExpertWeights
from foredraft._models.tensor_spec import tensor_name

_BLOCK = 512
_CHECKED_ROWS = 3


@triton.jit(do_not_specialize=["height", "pairs_per_row"])
def _grouped_matmul_kernel(
    x: tl.tensor,
    x_stride: int,
    planes: tl.tuple,
    height: int,
    inputs: int,
    skipped: int,
    outputs: int,
    order: tl.tensor,
    table: tl.tensor,
    pairs_per_row: int,
    out: tl.tensor,
    out_stride: int,
    FORMAT: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(outputs, BLOCK_OUTPUTS)
    group = table + 3 * (tl.program_id(0) // tiles)
    expert, start, size = tl.load(group), tl.load(group + 1), tl.load(group + 2)
    if size > 0:
        is_pair = tl.arange(0, BLOCK_ROWS) < size
        pair = tl.load(order + start + tl.arange(0, BLOCK_ROWS), is_pair, 0)
        output = tl.program_id(0) % tiles * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
        matrix_rows = expert.to(tl.int64) * outputs + tl.minimum(output, outputs - 1)
        x_rows, steps = pair // pairs_per_row * x_stride, tl.cdiv(skipped + inputs, BLOCK_INPUTS)
        total = sum_steps(
            x, x_rows, is_pair, planes, height, matrix_rows, inputs, skipped, 0, steps,
            FORMAT, BLOCK_INPUTS,
        )  # fmt: skip
        pointers = out + pair[None, :].to(tl.int64) * out_stride + output[:, None]
        tl.store(pointers, total, is_pair[None, :] & (output < outputs)[:, None])


@triton.jit
def _activate_pairs_kernel(
    gate_up: tl.tensor,
    chosen: tl.tensor,
    count: int,
    gate_bias: tl.tensor,
    up_bias: tl.tensor,
    out: tl.tensor,
    width: int,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64)
    columns, expert = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.load(chosen + pair)
    inside = columns < tl.where(expert < count, width, 0)
    gate = tl.load(gate_up + 2 * pair * width + columns, inside).to(tl.float32)
    up = tl.load(gate_up + (2 * pair + 1) * width + columns, inside).to(tl.float32)
    if gate_bias is not None:
        gate += tl.load(gate_bias + expert * width + columns, inside).to(tl.float32)
        up += tl.load(up_bias + expert * width + columns, inside).to(tl.float32)
    tl.store(out + pair * width + columns, apply_activation(gate, up, KIND), inside)


@triton.jit
def _sum_pairs_kernel(
    results: tl.tensor,
    chosen: tl.tensor,
    count: int,
    shares: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    width: int,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = row * TOP_K + choice
        expert = tl.load(chosen + pair)
        is_live = expert < count
        inside, share = columns < tl.where(is_live, width, 0), tl.load(shares + pair, is_live, 0.0)
        values = tl.load(results + pair * width + columns, inside, 0.0).to(tl.float32)
        if scales is not None:
            share *= tl.load(scales + expert, is_live, 0.0).to(tl.float32)
        if bias is not None:
            values += tl.load(bias + expert * width + columns, inside, 0.0).to(tl.float32)
        total = tl.fma(values, share, total)
    tl.store(out + row * width + columns, total, columns < width)


def experts(
    x: Tensor,
    router_logits: Tensor,
    weights: TorchWeights,
    names: ExpertWeights,
    activation: Activation,
    top_k: int,
    *,
    renormalize: bool,
    live_rows: Tensor | None,
    sum_ranks: Callable[[Tensor], Tensor],
) -> Tensor:
    """As `Arithmetic.experts`. Rows from `live_rows` on read no expert, and give zeros."""
    chosen, shares = route(router_logits, top_k, live_rows, renormalize=renormalize)
    # Routing is uneven, so the tile is for an expert with twice the mean number of rows.
    rows = min(len(x), triton.cdiv(2 * len(x) * top_k, router_logits.shape[1]))
    return sum_ranks(_run(x, chosen, shares, weights, names, activation, rows)).to(x.dtype)


def _run(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    weights: TorchWeights,
    names: ExpertWeights,
    activation: Activation,
    expert_rows: int,
) -> Tensor:
    """Returns this rank's term of the result, with tiles that suit `expert_rows` rows."""
    count, width, hidden_size = map(len, weights.shard.spans(names.gate))
    (rows, top_k), pairs = chosen.shape, chosen.numel()
    groups: dict[int, PairGroups] = {}  # By their size. The tiles of two formats may differ.

    def multiply(source: Tensor, stacked: tuple[str, ...], outputs: int) -> Tensor:
        out = x.new_empty(pairs, outputs)
        for stack, columns in with_columns(weights.stacks(stacked), count):
            tile = matmul.tile_for(stack, expert_rows)
            if tile.rows not in groups:
                groups[tile.rows] = group_pairs(chosen, count, tile.rows)
            _multiply_groups(source, stack, groups[tile.rows], tile, out[:, columns])
        return out

    biases = map(weights.tensor, names.biases) if names.biases else (None, None, None)
    gate_bias, up_bias, down_bias = biases
    gate_up, active = multiply(x, (names.gate, names.up), 2 * width), x.new_empty(pairs, width)
    _activate_pairs_kernel[pairs, triton.cdiv(width, _BLOCK)](
        gate_up,
        chosen,
        count,
        gate_bias,
        up_bias,
        active,
        width,
        activation,
        _BLOCK,
        enable_fp_fusion=False,
    )
    del gate_up
    out = x.new_empty(x.shape, dtype=torch.float32 if weights.shard.ranks > 1 else x.dtype)
    _sum_pairs_kernel[rows, triton.cdiv(hidden_size, _BLOCK)](
        multiply(active, (names.down,), hidden_size),
        chosen,
        count,
        shares,
        weights.tensor(names.scales) if names.scales else None,
        down_bias if weights.shard.rank == 0 else None,  # Every rank has the whole of this bias.
        out,
        hidden_size,
        top_k,
        _BLOCK,
        enable_fp_fusion=False,
    )
    return out


def _multiply_groups(
    x: Tensor, stack: DeviceMatrix, groups: PairGroups, tile: MatmulTile, out: Tensor
) -> None:
    """`out` has a row for each pair. x has one for each pair, or for each of the batch's rows."""
    pairs, outputs = out.shape
    _grouped_matmul_kernel[(len(groups.table) * triton.cdiv(outputs, tile.outputs),)](
        *matmul.operands(x, stack),
        outputs,
        *groups,
        pairs // len(x),
        out,
        out.stride(0),
        stack.format,
        tile.rows,
        tile.outputs,
        tile.step,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=True,
    )


def check(weights: TorchWeights) -> None:
    """Runs one layer of each kind, with each tile. It loads those layers' own experts."""
    kinds = {}
    for index, layer in enumerate(weights.shard.model.layer_configs):
        config = layer.feed_forward
        config = config.experts if isinstance(config, MlpWithExpertsConfig) else config
        if isinstance(config, ExpertsConfig):
            names = config.weight_names(partial(tensor_name, layer=index))
            formats = tuple(map(weights.format_of, (names.gate, names.up, names.down)))
            kinds[config, formats] = config, names
    for config, names in kinds.values():
        _check_layer(weights, config, names)


def _check_layer(weights: TorchWeights, config: ExpertsConfig, names: ExpertWeights) -> None:
    device, random = weights.device, seeded_normal(weights.device, weights.dtype)
    x = random(_CHECKED_ROWS, weights.shard.model.hidden_size)
    logits = random(_CHECKED_ROWS, config.count).float()
    settings, what = (names, config.activation, config.top_k), f"the layer of {names.gate}"
    renormalize = config.renormalize
    expected = ReferenceExperts(weights).experts(x, logits, *settings, renormalize=renormalize)
    live_rows = torch.full([1], _CHECKED_ROWS, dtype=torch.int32, device=device)
    actual = experts(
        x,
        logits,
        weights,
        *settings,
        renormalize=renormalize,
        live_rows=live_rows,
        sum_ranks=lambda term: term,
    )
    matmul.check_near(actual, expected, what)
    # Only a large batch would take the other tiles.
    stacks = [*weights.stacks((names.gate, names.up)), *weights.stacks((names.down,))]
    chosen, shares = route(logits, config.top_k, None, renormalize=renormalize)
    for rows in matmul.rows_for_each_tile(stacks)[1:]:
        actual = _run(x, chosen, shares, weights, names, config.activation, rows)
        matmul.check_near(actual, expected, what)


class ReferenceExperts(ExpertArithmetic):
    """The reference for one rank's partial sum. Only rank 0 adds the down projection's bias."""

    def __init__(self, weights: TorchWeights) -> None:
        self._weights = weights

    def vector(self, name: str) -> Tensor:
        shard, values = self._weights.shard, self._weights.tensor(name)
        spec = shard.model.tensors[name]
        is_last_bias = spec.is_bias and spec.split.axis is None
        return torch.zeros_like(values) if is_last_bias and shard.rank else values

    def expert_linear(self, x: Tensor, expert: int, *weights: str) -> Sequence[Tensor]:
        fused = self._weights.fused_experts(weights)[expert]
        return list(fused.apply(x).split(fused.widths, 1))
