"""The matmul kernel, against float64 products of the gguf package's values."""

import pytest
import torch
from support.matrices import checkpoint_of, kernel_weights, normal, random_matrix

from foredraft._backends.torch.formats import KEPT_FORMATS
from foredraft._backends.torch.kernels import matmul
from foredraft._backends.torch.weights import FusedLinear

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def fuse(*matrices):
    return FusedLinear.for_kernels(matrices, [each.outputs for each in matrices])


def assert_product(actual, x, values, residual=0):
    expected = x.double() @ values.double().T + residual
    tolerance = {"rtol": torch.finfo(actual.dtype).eps, "atol": 1e-4}
    torch.testing.assert_close(actual.double(), expected, **tolerance)


@pytest.mark.parametrize("stored", KEPT_FORMATS)
def test_each_format_is_unpacked_exactly(device, stored):
    """The inputs start and end inside blocks, as a shard's can."""
    matrix, values = random_matrix(device, stored, F16, 37, range(300, 601))
    # Each of these rows picks out one input, so its result has no rounding of its own.
    picked = torch.arange(0, 301, 20, device=device)
    x = torch.eye(301, dtype=F16, device=device)[picked]
    assert torch.equal(matmul.linear(x, fuse(matrix)), values.T[picked])
    x = normal(device, F16, 3, 301)
    assert_product(matmul.linear(x, fuse(matrix)), x, values)


@pytest.mark.parametrize(
    ("stored", "dtype"), [(None, F32), (None, F16), (None, BF16), ("q4_k", BF16), ("q8_0", F32)]
)
def test_a_rows_bits_do_not_depend_on_the_tile(device, stored, dtype):
    """There are three splits. Float32 results keep the low bits that a change of order moves."""
    matrix, values = random_matrix(device, stored, dtype, 21, range(771))
    x, residual = normal(device, dtype, 130, 775)[:, 4:], normal(device, F32, 130, 24)[:, 3:]

    def product(rows):
        out = torch.empty_like(residual[rows]).contiguous()
        matmul._multiply(x[rows], matrix, out, residual[rows])
        return out

    batches = [slice(129, 130), slice(110, 130), slice(0, 130)]
    tiles = {matmul.tile_for(matrix, len(x[each])) for each in batches}
    assert tiles == set(matmul.tiles_of(matrix))
    alone, some, whole = map(product, batches)
    assert_product(whole, x, values, residual)
    assert torch.equal(alone, whole[129:])
    assert torch.equal(some, whole[110:])


def test_fused_matrices_may_differ_in_format(device):
    parts = [(None, 70), ("q4_k", 5), ("q6_k", 1)]
    made = [random_matrix(device, stored, BF16, outputs, range(100)) for stored, outputs in parts]
    fused, values = fuse(*(each[0] for each in made)), torch.cat([each[1] for each in made])
    x, residual = normal(device, BF16, 2, 100), normal(device, BF16, 2, 76)
    assert_product(matmul.linear(x, fused, residual), x, values, residual)
    assert_product(fused.apply(x), x, values)


def test_a_router_gives_float32(device):
    matrix, values = random_matrix(device, None, F32, 5, range(72))
    x = normal(device, BF16, 3, 72)
    logits = matmul.linear(x, fuse(matrix))
    assert logits.dtype == F32
    assert_product(logits, x, values)


def test_the_check_notices_a_wrong_kernel(device, target, monkeypatch):
    weights = kernel_weights(checkpoint_of(target), device, dtype="bf16")
    matmul.check(weights)
    linear = matmul.linear
    monkeypatch.setattr(matmul, "linear", lambda *arguments: 1.1 * linear(*arguments))
    with pytest.raises(ArithmeticError, match="differs from the reference"):
        matmul.check(weights)
