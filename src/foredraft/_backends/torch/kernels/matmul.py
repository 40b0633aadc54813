"""Multiplies rows by a plain or a packed matrix.

A program computes a tile of the transposed result, W x^T. The weights are then the tensor core's
first operand, which it can take from registers once they are unpacked, and the same family of
instructions serves 16 rows and 128.

A matrix with few outputs has too few tiles to fill a GPU, so its inputs are divided into splits, by
a rule that depends only on its shape. A result is always ((0 + s0) + s1) + ..., where each split's
sum starts from zero. With few rows each split has its own program, and a second kernel adds them.
With many rows one program adds the same splits in registers, which gives the same bits.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft._backends.torch.formats import STEP
from foredraft._backends.torch.kernel_choice import seeded_normal
from foredraft._backends.torch.kernels.elementwise import row_stride
from foredraft._backends.torch.kernels.unpack import unpack_step
from foredraft._backends.torch.matrix import DeviceMatrix, with_columns
from foredraft._backends.torch.weights import FusedLinear, TorchWeights

_WANTED_PROGRAMS = 256  # About two for each of an H100's multiprocessors.
_MAX_SPLITS = 8
_MIN_SPLIT_INPUTS = 256
_SUM_BLOCK = 512
_CHECKED_OUTPUTS = 128


class MatmulTile(NamedTuple):
    """One program's work. A matrix's tiles all have the same step, so that they sum alike."""

    max_rows: int | None  # The largest batch that it serves. The tile without a limit never splits.
    rows: int
    outputs: int
    step: int
    warps: int
    stages: int  # Enough to hide the memory's latency, within 99 KB of shared memory.


_PLAIN_TILES = (
    MatmulTile(16, 16, 64, 64, 4, 6),
    MatmulTile(128, 64, 64, 64, 4, 4),
    MatmulTile(None, 128, 128, 64, 8, 3),
)
_PACKED_TILES = (
    MatmulTile(16, 16, 64, STEP, 4, 5),
    MatmulTile(128, 64, 64, STEP, 4, 3),
    MatmulTile(None, 64, 128, STEP, 8, 3),  # With 128 rows it would run out of registers.
)
# Float32 does not use tensor cores, and needs more registers.
_PLAIN_FLOAT32_TILES = (MatmulTile(128, 16, 32, 32, 4, 3), MatmulTile(None, 64, 64, 32, 8, 3))
_PACKED_FLOAT32_TILES = (MatmulTile(128, 16, 32, STEP, 8, 2), MatmulTile(None, 32, 32, STEP, 8, 2))


def tiles_of(matrix: DeviceMatrix) -> tuple[MatmulTile, ...]:
    if matrix.dtype == torch.float32:
        return _PACKED_FLOAT32_TILES if matrix.format else _PLAIN_FLOAT32_TILES
    return _PACKED_TILES if matrix.format else _PLAIN_TILES


def tile_for(matrix: DeviceMatrix, rows: int) -> MatmulTile:
    return next(tile for tile in tiles_of(matrix) if rows <= (tile.max_rows or rows))


def rows_for_each_tile(matrices: Sequence[DeviceMatrix]) -> list[int]:
    """Returns the smallest batches that between them take all these matrices' tiles."""
    return sorted({(tile.max_rows or 0) + 1 for each in matrices for tile in tiles_of(each)})


def operands(x: Tensor, matrix: DeviceMatrix) -> tuple[Tensor | tuple[Tensor, ...] | int, ...]:
    """Returns a kernel's `x`, `x_stride`, `planes`, `height`, `inputs` and `skipped`."""
    assert x.shape[1] == len(matrix.inputs)
    assert len(x) * row_stride(x) < 2**31  # Offsets into x are 32-bit, which saves registers.
    codes = matrix.planes[0]
    height = codes.stride(0) // codes.shape[2]  # A view has fewer rows than its planes.
    planes = matrix.planes if matrix.bit_numbers is None else (*matrix.planes, matrix.bit_numbers)
    return x, row_stride(x), planes, height, len(matrix.inputs), matrix.skipped


@triton.jit
def sum_steps(
    x: tl.tensor,
    x_rows: tl.tensor,
    is_row: tl.tensor,
    planes: tl.tuple,
    height: tl.tensor,
    matrix_rows: tl.tensor,
    inputs: tl.tensor,
    skipped: tl.tensor,
    first_step: tl.tensor,
    end_step: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> tl.tensor:
    """Returns float32 [matrix_rows, x_rows]. `x_rows` are offsets, and `matrix_rows` int64."""
    total = tl.zeros([matrix_rows.shape[0], x_rows.shape[0]], tl.float32)
    for step in range(first_step, end_step):
        columns = step * BLOCK_INPUTS - skipped + tl.arange(0, BLOCK_INPUTS)
        inside = (columns >= 0) & (columns < inputs)
        offsets = x_rows[None, :] + columns[:, None]
        values = tl.load(x + offsets, is_row[None, :] & inside[:, None], 0.0)
        if FORMAT is None:
            pointers = planes[0] + matrix_rows[:, None] * inputs + columns[None, :]
            weights = tl.load(pointers, inside[None, :], 0.0)
        else:
            weights = unpack_step(planes, height, matrix_rows, step, FORMAT).to(values.dtype)
        total = tl.dot(weights, values.to(weights.dtype), total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["height", "rows", "has_residual", "split_steps"])
def _matmul_kernel(
    x: tl.tensor,
    x_stride: int,
    planes: tl.tuple,
    height: int,
    inputs: int,
    skipped: int,
    outputs: int,
    split_steps: int,
    partials: tl.tensor,
    rows: int,
    out: tl.tensor,
    out_stride: int,
    residual: tl.tensor,
    residual_stride: int,
    has_residual: int,
    FORMAT: tl.constexpr,
    ADDS_SPLITS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
) -> None:
    # Programs that run together share a tile of weights, so memory is read for only one of them.
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    output = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    x_rows, is_row = row * x_stride, row < rows
    matrix_rows = tl.minimum(output, outputs - 1).to(tl.int64)
    steps = tl.cdiv(skipped + inputs, BLOCK_INPUTS)
    start = tl.program_id(2) * split_steps
    total = tl.zeros([BLOCK_OUTPUTS, BLOCK_ROWS], tl.float32)
    for split in range(tl.cdiv(steps, split_steps) if ADDS_SPLITS else 1):
        first = start + split * split_steps
        end = tl.minimum(first + split_steps, steps)
        total += sum_steps(
            x, x_rows, is_row, planes, height, matrix_rows, inputs, skipped, first, end,
            FORMAT, BLOCK_INPUTS,
        )  # fmt: skip
    row, output = row[None, :].to(tl.int64), output[:, None]
    inside = (row < rows) & (output < outputs)
    if not ADDS_SPLITS and tl.num_programs(2) > 1:
        tl.store(partials + (tl.program_id(2) * rows + row) * outputs + output, total, inside)
    else:
        if has_residual:
            total += tl.load(residual + row * residual_stride + output, inside).to(tl.float32)
        tl.store(out + row * out_stride + output, total, inside)


@triton.jit(do_not_specialize=["splits", "rows", "has_residual"])
def _add_splits_kernel(
    partials: tl.tensor,
    splits: int,
    outputs: int,
    rows: int,
    out: tl.tensor,
    out_stride: int,
    residual: tl.tensor,
    residual_stride: int,
    has_residual: int,
    MAX_SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    output = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = output < outputs
    total = tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(MAX_SPLITS):  # Unrolled, its loads wait for memory only once.
        pointers = partials + (split * rows + row) * outputs + output
        total += tl.load(pointers, output < tl.where(split < splits, outputs, 0), 0.0)
    if has_residual:
        total += tl.load(residual + row * residual_stride + output, inside).to(tl.float32)
    tl.store(out + row * out_stride + output, total, inside)


def linear(x: Tensor, fused: FusedLinear, residual: Tensor | None = None) -> Tensor:
    """Returns `fused.apply(x)`, plus the residual."""
    out = x.new_empty(len(x), sum(fused.widths), dtype=fused.matrices[0].dtype)
    for matrix, columns in with_columns(fused.matrices):
        added = None if residual is None else residual[:, columns]
        _multiply(x, matrix, out[:, columns], added)
    return out


def _multiply(x: Tensor, matrix: DeviceMatrix, out: Tensor, residual: Tensor | None) -> None:
    rows, outputs, tile = len(x), matrix.outputs, tile_for(matrix, len(x))
    steps = triton.cdiv(matrix.skipped + len(matrix.inputs), tile.step)
    adds_splits = tile.max_rows is None
    split_steps = triton.cdiv(steps, _wanted_splits(matrix))
    splits = 1 if adds_splits else triton.cdiv(steps, split_steps)
    partials = x.new_empty(splits if splits > 1 else 0, rows, outputs, dtype=torch.float32)
    # The residual and the splits are tested as the kernel runs, so that fewer kernels are compiled.
    added = out if residual is None else residual
    result = rows, out, out.stride(0), added, row_stride(added), int(residual is not None)
    _matmul_kernel[triton.cdiv(rows, tile.rows), triton.cdiv(outputs, tile.outputs), splits](
        *operands(x, matrix),
        outputs,
        split_steps,
        partials,
        *result,
        matrix.format,
        adds_splits,
        tile.rows,
        tile.outputs,
        tile.step,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=True,
    )
    if splits > 1:
        _add_splits_kernel[rows, triton.cdiv(outputs, _SUM_BLOCK)](
            partials, splits, outputs, *result, _MAX_SPLITS, _SUM_BLOCK, enable_fp_fusion=False
        )


def _wanted_splits(matrix: DeviceMatrix) -> int:
    programs = triton.cdiv(matrix.outputs, tiles_of(matrix)[0].outputs)
    most = min(_MAX_SPLITS, max(1, len(matrix.inputs) // _MIN_SPLIT_INPUTS))
    return min(most, math.ceil(_WANTED_PROGRAMS / programs))


def check(weights: TorchWeights) -> None:
    """Multiplies by the first rows of one matrix of each kind, with each tile."""
    kinds = {}
    for name, spec in weights.shard.model.tensors.items():
        if spec.is_matrix and len(spec.shape) == 2:
            outputs, inputs = weights.shard.spans(name)
            # Triton compiles a kernel again for a size that is 1, or that 16 does not divide.
            count = min(len(outputs), _CHECKED_OUTPUTS + len(outputs) % 16)
            kinds[weights.format_of(name), weights.dtype_of(name), count, inputs] = name, count
    random = seeded_normal(weights.device, weights.dtype)
    for name, count in kinds.values():
        matrix = weights.first_rows(name, count)
        fused = FusedLinear.for_kernels([matrix], [count])
        for index, rows in enumerate(rows_for_each_tile([matrix])):
            x = random(rows, len(matrix.inputs))
            product = fused.apply(x)
            residual = product.flip(1) if index % 2 else None
            expected = product if residual is None else product + residual
            check_near(linear(x, fused, residual), expected, f"the matmul with {name}")


def check_near(actual: Tensor, expected: Tensor, what: str) -> None:
    """Allows a few roundings of the largest value. A damaged weight is not the kernel's fault."""
    tolerance = max(4 * torch.finfo(expected.dtype).eps, 1e-3)  # The reference may use TF32.
    is_finite = expected.isfinite()
    largest = torch.where(is_finite, expected, 0).abs().max().item()
    error = torch.where(is_finite, actual.float() - expected.float(), 0).abs().max().item()
    if not error <= tolerance * largest:
        raise ArithmeticError(
            f"{what} differs from the reference by {error:.3g}, in values of up to {largest:.3g}"
        )
