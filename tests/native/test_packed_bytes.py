"""A matrix over the packed bytes of another."""

import gc

import numpy as np
import pytest
from support.kernels import read_out

from foredraft import _native
from foredraft._native import Format


def packed_matrix(device, packed):
    values = np.random.default_rng(0).normal(size=(45, 96)).astype(np.float32)
    matrix = _native.Matrix(packed, *values.shape)
    matrix.fill(device, 0, Format.f32, values.ravel().view(np.uint8))
    return matrix


@pytest.mark.parametrize("packed", [each for each in Format if Format.f32.can_fill(each)], ids=str)
def test_it_has_the_same_values_and_keeps_the_bytes_alive(isa, packed):
    device = _native.Device(isa, 1)
    matrix = packed_matrix(device, packed)
    expected = read_out(device, matrix)
    assert len(matrix.packed) == _native.Matrix.bytes(packed, 45, 96)
    assert not matrix.packed.flags.writeable
    borrowed = _native.Matrix(packed, 45, 96, 1, matrix.packed)
    del matrix
    gc.collect()
    np.testing.assert_array_equal(read_out(device, borrowed), expected)


def test_it_is_read_only_and_refuses_bytes_that_do_not_fit(isa):
    device = _native.Device(isa, 1)
    data = packed_matrix(device, Format.f32).packed
    with pytest.raises(ValueError, match="read-only"):
        _native.Matrix(Format.f32, 45, 96, 1, data).fill(device, 0, Format.f32, data[: 4 * 96])
    with pytest.raises(ValueError, match="do not fit"):
        _native.Matrix(Format.f32, 45, 96, 1, data[:-1])
    size = _native.Matrix.bytes(Format.int8, 45, 96)
    with pytest.raises(ValueError, match="cache line"):
        _native.Matrix(Format.int8, 45, 96, 1, data[1 : size + 1])
