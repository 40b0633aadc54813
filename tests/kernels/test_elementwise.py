"""Norms, rope and activations, against the reference."""

from typing import get_args

import pytest
import torch

from foredraft._backends.torch.kernels import elementwise
from foredraft._models.ops import Activation

every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str
)


class Reference(elementwise.ReferenceArithmetic):
    def __init__(self, positions=None):
        super().__init__(positions)

    def vector(self, name):
        """A weight stands for its own name."""
        return name


def random(device, dtype, *shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return (3 * torch.randn(shape, generator=generator) + 1).to(device, dtype)


def assert_matches(run, expected, *inputs):
    """`run` gives the reference's values, and gives a row the same bits when it is alone."""
    actual = run(*inputs)
    torch.testing.assert_close(actual, expected.to(actual.dtype))
    assert torch.equal(run(*(each[2:3] for each in inputs)), actual[2:3])


@every_dtype
@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize(("size", "slices"), [(4100, 1), (66, 1), (20, 3), (128, 11)])
def test_norm(device, dtype, layer_norm, size, slices):
    x, weight = random(device, dtype, 3, size * slices + 5)[:, 5:], random(device, dtype, size)
    expected = Reference().norm(x.float(), weight.float(), 0.01, layer_norm=layer_norm)
    assert_matches(
        lambda x: elementwise.norm(x, size, 0.01, weight, layer_norm=layer_norm), expected, x
    )


@every_dtype
def test_norm_with_a_gain_for_a_weight(device, dtype):
    x = random(device, dtype, 3, 72)
    expected = Reference().fixed_norm(x.float(), 24, 0.01, 0.3)
    assert_matches(lambda x: elementwise.norm(x, 24, 0.01, gain=0.3), expected, x)


@every_dtype
@pytest.mark.parametrize(("heads", "head_dim", "pairs"), [(9, 128, 64), (1, 44, 22), (3, 40, 5)])
def test_rotary(device, dtype, heads, head_dim, pairs):
    x = random(device, dtype, 4, heads * head_dim + 3)[:, 3:]
    reference = Reference(torch.tensor([0, 1, 77, 31999], device=device))
    angles = reference.rope_cos_sin([0.7**index for index in range(pairs)])
    expected = reference.rotary(x.float(), angles, head_dim)
    assert_matches(lambda x, angles: elementwise.rotary(x, angles, head_dim), expected, x, angles)


@every_dtype
@pytest.mark.parametrize("kind", get_args(Activation))
@pytest.mark.parametrize("width", [1, 1100])
def test_activate(device, dtype, kind, width):
    x, up = random(device, dtype, 3, 2 * width).split(width, 1)
    gated = Reference().activate(kind, x.float(), up.float())
    assert_matches(lambda x, up: elementwise.activate(kind, x, up), gated, x, up)
    plain = Reference().activate(kind, x.float())
    assert_matches(lambda x: elementwise.activate(kind, x, None), plain, x)
