"""Every instruction set's packing and matmul, against NumPy."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.kernels import blockwise_int8, hard_inputs, matrix, read_out, rounded_inputs

from foredraft import _native
from foredraft._native import Format

FORMATS = [each for each in Format if Format.f32.can_fill(each)]


def to_bf16(values):
    return values.astype(bfloat16).astype(np.float32)


@pytest.fixture
def device(isa):
    return _native.Device(isa, 2)


@pytest.mark.parametrize("packed", FORMATS)
@pytest.mark.parametrize(("stored", "dtype"), [(Format.f16, np.float16), (Format.bf16, bfloat16)])
def test_sixteen_bit_rows_pack_as_their_floats_do(device, stored, dtype, packed):
    values = np.random.default_rng(4).normal(size=(45, 77)).astype(dtype)
    table = _native.Matrix(packed, *values.shape)
    table.fill(device, 0, stored, values.reshape(-1).view(np.uint8))
    expected = read_out(device, matrix(device, values, packed))
    np.testing.assert_array_equal(read_out(device, table), expected)


@pytest.mark.parametrize("packed", FORMATS)
def test_packing_keeps_weights_to_the_formats_precision(device, packed):
    values = np.random.default_rng(0).normal(size=(45, 77)).astype(np.float32)
    kept = read_out(device, matrix(device, values, packed))
    if packed is Format.int4:
        assert 0.06 < np.sqrt(np.mean((kept - values) ** 2)) < 0.09
    elif packed is Format.int8:
        np.testing.assert_allclose(kept, blockwise_int8(values), rtol=5e-4)
    else:
        rounded = {"f32": values, "f16": values.astype(np.float16), "bf16": to_bf16(values)}
        np.testing.assert_array_equal(kept, rounded[packed.name])


def test_every_half_survives_packing(device):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[~np.isnan(halves)][None]
    table = _native.Matrix(Format.f16, *halves.shape)
    table.fill(device, 0, Format.f16, halves[0].view(np.uint8))
    np.testing.assert_array_equal(read_out(device, table), halves.astype(np.float32))


@pytest.mark.parametrize("bits", [0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001])
def test_a_nan_stays_one_when_it_is_rounded_to_bf16(device, bits):
    nan = np.array([[bits]], np.uint32).view(np.float32)
    assert np.isnan(read_out(device, matrix(device, nan, Format.bf16))).all()


def test_a_missing_matrix_is_refused(device):
    program = _native.Program(device)
    with pytest.raises(ValueError, match="missing"):
        program.linear(program.add_buffer(32), [None], None, [program.add_buffer(32)])


@pytest.mark.parametrize("packed", FORMATS)
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 33, 31), (7, 64, 96), (131, 45, 600)])
def test_matmul_matches_numpy(device, isa, packed, shape):
    rows, outputs, inputs = shape
    rng = np.random.default_rng(1)
    x = rng.normal(size=(rows, inputs)).astype(np.float32)
    x[:, 0] *= 50  # An outlier channel.
    weights = matrix(device, rng.normal(size=(outputs, inputs)), packed)
    product = read_out(device, matrix(device, x, Format.f32), weights)
    if packed.is_quantized:
        x = rounded_inputs(x, isa, packed)
    elif packed is Format.bf16 and isa == "avx512_bf16":
        x = to_bf16(x)
    expected = x.astype(np.float64) @ read_out(device, weights).T
    np.testing.assert_allclose(product, expected, rtol=1e-5, atol=5e-4)


@pytest.mark.parametrize(("packed", "quant"), [(Format.int8, 127), (Format.int4, 8)])
def test_integer_sums_do_not_saturate(device, isa, packed, quant):
    """Inputs from lone spikes to flat blocks, against the weights that make each sum largest."""
    x, signs = hard_inputs(32)
    weights = matrix(device, np.vstack([signs, -signs]) * quant, packed)
    rounded = rounded_inputs(x, isa, packed)
    np.testing.assert_allclose(
        read_out(device, matrix(device, x, Format.f32), weights),
        rounded.astype(np.float64) @ read_out(device, weights).T,
        rtol=1e-6,
        atol=1e-4,
    )


def test_the_highest_int4_quants_do_not_saturate(device):
    weights = np.array([[-8] + [7] * 31])
    x = matrix(device, np.full((1, 32), 127), Format.f32)
    assert read_out(device, x, matrix(device, weights, Format.int4)) == 127 * weights.sum()


@pytest.mark.parametrize("packed", FORMATS)
def test_zero_blocks_give_zeros(device, packed):
    zeros = np.zeros((3, 40))
    assert not read_out(
        device, matrix(device, zeros, Format.f32), matrix(device, zeros, packed)
    ).any()


def test_rows_that_do_not_fit_are_refused(device):
    table = _native.Matrix(Format.int8, 4, 8)
    for first, size in ((-1, 32), (4, 32), (0, 5 * 32), (0, 31)):
        with pytest.raises(ValueError, match="do not fit"):
            table.fill(device, first, Format.f32, np.zeros(size, np.uint8))
    for source, packed in ((Format.int4, Format.int8), (Format.f32, Format.q4_1)):
        assert not source.can_fill(packed)
        with pytest.raises(ValueError, match="cannot be turned"):
            _native.Matrix(packed, 1, 32).fill(device, 0, source, np.zeros(128, np.uint8))


def test_the_highest_quants_with_an_offset_do_not_saturate(device):
    block = np.frombuffer(np.float16([1, 2]).tobytes() + b"\xff" * 16, np.uint8)
    weights = _native.Matrix(Format.q4_1, 1, 32)
    weights.fill(device, 0, Format.q4_1, block)
    assert (
        read_out(device, matrix(device, np.full((1, 32), 127), Format.f32), weights)
        == 127 * 17 * 32
    )
