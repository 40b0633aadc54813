"""Norms, rope and gated activations. Each reads its input once, and computes in float32."""

from collections.abc import Sequence
from typing import Any, NoReturn, get_args

import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft._backends.torch.arithmetic import Arithmetic
from foredraft._backends.torch.kernel_choice import seeded_normal
from foredraft._backends.torch.weights import TorchWeights
from foredraft._models.ops import Activation

_TILE_NUMBERS = 1024  # Each of 128 threads gets eight. At 16 bits, that is one 128-bit load.


@triton.jit
def apply_activation(x: tl.tensor, up: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """As `Activation` defines it, for float32 blocks."""
    if KIND == "silu":
        result = x * tl.sigmoid(x) * up
    elif KIND == "gelu":
        # (1 + tanh(y)) / 2 is sigmoid(2y), and the constant is 2 * sqrt(2 / pi).
        result = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x)) * up
    elif KIND == "sigmoid":
        result = tl.sigmoid(x) * up
    else:
        tl.static_assert(KIND == "clamped_swiglu")
        # Unlike tl.minimum, these comparisons keep a NaN.
        gate = tl.where(x > 7.0, 7.0, x)
        clamped = tl.where(up > 7.0, 7.0, tl.where(up < -7.0, -7.0, up))
        result = gate * tl.sigmoid(1.702 * gate) * (clamped + 1)
    return result


@triton.jit(do_not_specialize=["rows"])
def _activate_kernel(
    x: tl.tensor,
    x_stride: int,
    up: tl.tensor,
    up_stride: int,
    out: tl.tensor,
    rows: int,
    width: int,
    KIND: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    inside = (row < rows) & (columns < width)
    gate = tl.load(x + row * x_stride + columns, inside, 0.0).to(tl.float32)
    if up is None:
        factor = tl.full(gate.shape, 1.0, tl.float32)
    else:
        factor = tl.load(up + row * up_stride + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * width + columns, apply_activation(gate, factor, KIND), inside)


def activate(kind: Activation, x: Tensor, up: Tensor | None) -> Tensor:
    dtype = x.dtype if up is None else torch.promote_types(x.dtype, up.dtype)
    out, up_stride = x.new_empty(x.shape, dtype=dtype), 0 if up is None else row_stride(up)
    grid, tile = grid_and_tile(*x.shape)
    _activate_kernel[grid](
        x, row_stride(x), up, up_stride, out, *x.shape, kind, *tile, enable_fp_fusion=False
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _norm_kernel(
    x: tl.tensor,
    x_stride: int,
    weight: tl.tensor,
    out: tl.tensor,
    count: int,
    epsilon: float,
    gain: float,
    SLICES: tl.constexpr,
    SIZE: tl.constexpr,
    IS_LAYER_NORM: tl.constexpr,
    BLOCK_SLICES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each row has SLICES slices, and all the rows together have `count`."""
    part = tl.program_id(0).to(tl.int64) * BLOCK_SLICES + tl.arange(0, BLOCK_SLICES)[:, None]
    columns = tl.arange(0, BLOCK_SIZE)[None, :]
    inside = (part < count) & (columns < SIZE)
    source = x + part // SLICES * x_stride + part % SLICES * SIZE
    values = tl.load(source + columns, inside, 0.0).to(tl.float32)
    if IS_LAYER_NORM:
        values = tl.where(inside, values - tl.sum(values, 1)[:, None] / SIZE, 0.0)
    values *= (gain / tl.sqrt(tl.sum(values * values, 1) / SIZE + epsilon))[:, None]
    if weight is not None:
        values *= tl.load(weight + columns, columns < SIZE, 0.0).to(tl.float32)
    tl.store(out + part * SIZE + columns, values, inside)


def norm(
    x: Tensor,
    size: int,
    epsilon: float,
    weight: Tensor | None = None,
    gain: float = 1.0,
    *,
    layer_norm: bool = False,
) -> Tensor:
    """Normalises each slice of `size` numbers, and multiplies it by the weight and the gain."""
    out, count = x.new_empty(x.shape), x.numel() // size
    grid, tile = grid_and_tile(count, size, whole_rows=True)
    _norm_kernel[grid](
        x,
        row_stride(x),
        weight,
        out,
        count,
        float(epsilon),
        float(gain),
        x.shape[1] // size,
        size,
        layer_norm,
        *tile,
        num_warps=8 if size > 2048 else 4,
        enable_fp_fusion=False,
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _rotary_kernel(
    x: tl.tensor,
    x_stride: int,
    angles: tl.tensor,
    out: tl.tensor,
    count: int,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_DIMS: tl.constexpr,
) -> None:
    """Each row has HEADS heads, and all the rows together have `count`."""
    head = tl.program_id(0).to(tl.int64) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    row, dims = head // HEADS, tl.arange(0, BLOCK_DIMS)[None, :]
    inside = (head < count) & (dims < HEAD_DIM)
    turns, partners = (
        inside & (dims < 2 * PAIRS),
        tl.where(dims < PAIRS, dims + PAIRS, dims - PAIRS),
    )
    source, factors = x + row * x_stride + head % HEADS * HEAD_DIM, angles + row * 4 * PAIRS + dims
    own = tl.load(source + dims, inside, 0.0).to(tl.float32)
    other = tl.load(source + partners, turns, 0.0).to(tl.float32)
    cos = tl.load(factors, turns, 1.0).to(tl.float32)
    signed_sin = tl.load(factors + 2 * PAIRS, turns, 0.0).to(tl.float32)
    tl.store(out + head * HEAD_DIM + dims, tl.fma(own, cos, other * signed_sin), inside)


def rotary(x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
    """`angles` is a result of `Arithmetic.rope_cos_sin`."""
    out, count = x.new_empty(x.shape), x.numel() // head_dim
    grid, tile = grid_and_tile(count, head_dim, whole_rows=True)
    sizes = x.shape[1] // head_dim, head_dim, angles.shape[-1]
    _rotary_kernel[grid](
        x, row_stride(x), angles.contiguous(), out, count, *sizes, *tile, enable_fp_fusion=False
    )
    return out


def grid_and_tile(
    rows: int, width: int, *, whole_rows: bool = False
) -> tuple[tuple[int, int], tuple[int, int]]:
    """Returns a grid and the shape of each program's tile, which depends on the width alone."""
    columns = triton.next_power_of_2(width if whole_rows else min(width, _TILE_NUMBERS))
    tile_rows = max(1, _TILE_NUMBERS // columns)
    return (triton.cdiv(rows, tile_rows), triton.cdiv(width, columns)), (tile_rows, columns)


def row_stride(x: Tensor) -> int:
    """An operand may be some of a wider tensor's columns, but each of its rows is contiguous."""
    assert x.shape[1] == 1 or x.stride(1) == 1
    return x.stride(0)


class ReferenceArithmetic(Arithmetic):
    """The reference's operations that need no weights and no cache."""

    def __init__(self, positions: Tensor) -> None:
        super().__init__(positions, torch.float32, {})

    def constant(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, device=self._positions.device)

    def _unavailable(self, *arguments: Any, **named: Any) -> NoReturn:
        raise NotImplementedError

    vector = recur = expert_linear = _unavailable


def check(weights: TorchWeights) -> None:
    size, random = weights.shard.model.hidden_size, seeded_normal(weights.device, weights.dtype)
    reference = ReferenceArithmetic(torch.arange(3, device=weights.device))
    x, up, gain = random(3, size), random(3, size), random(size)
    pairs = [(norm(x, size, 1e-5, gain), reference.fixed_norm(x.float(), size, 1e-5, 1) * gain)]
    for kind in get_args(Activation):
        pairs.append((activate(kind, x, up), reference.activate(kind, x.float(), up.float())))
    for kv_heads, head_dim, _ in set(weights.shard.kv_shapes.values()):
        keys = random(3, kv_heads * head_dim)
        angles = reference.rope_cos_sin([1 / pair for pair in range(1, head_dim // 2 + 1)])
        turned = rotary(keys, angles.to(weights.dtype), head_dim)
        pairs.append((turned, reference.rotary(keys.float(), angles, head_dim)))
    for actual, expected in pairs:
        torch.testing.assert_close(actual.float(), expected, rtol=0.03, atol=0.03)
