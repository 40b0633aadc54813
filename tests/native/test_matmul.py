"""Every instruction set's packing and matmul, against NumPy."""

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from ml_dtypes import bfloat16
from support.gguf_files import random_blocks
from support.kernels import read_out

from foredraft import _native
from foredraft._backends.native.packing import _KEPT, _for_packing
from foredraft._native import Format

FORMATS = [each for each in Format if Format.f32.can_fill(each)]


def matrix(device, values, packed):
    result = _native.Matrix(packed, *values.shape)
    result.fill(device, 0, Format.f32, values.astype(np.float32).reshape(-1).view(np.uint8))
    return result


def to_bf16(values):
    return values.astype(bfloat16).astype(np.float32)


def blockwise_int8(values, *, narrow=False):
    """Rounds as the kernels round inputs. `narrow` adds the two limits of AVX2's 16-bit sums."""
    rows, width = values.shape
    blocks = np.pad(values, [(0, 0), (0, -width % 32)]).reshape(rows, -1, 32)
    amax = np.abs(blocks).max(axis=2)
    if narrow:
        pairs = blocks.reshape(rows, -1, 4, 4, 2)
        eights = np.abs(pairs).sum(axis=2).sum(axis=3).max(axis=2) * np.float32(127 / 251)
        amax = np.max([amax, np.abs(pairs.sum(axis=4)).max(axis=(2, 3)), eights], axis=0)
    amax = amax[..., None]
    return (np.rint(blocks * (127 / amax)) * amax / 127).reshape(rows, -1)[:, :width]


@pytest.fixture
def device(isa):
    return _native.Device(isa, 2)


@pytest.mark.parametrize("stored", Format)
def test_each_format_reads_rows_of_the_size_that_gguf_gives_its_type(device, stored):
    weights, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[stored.stored_type.upper()]]
    assert stored.is_quantized == (weights > 1)
    table, row = _native.Matrix(stored, 1, 64), np.zeros(64 // weights * block_bytes, np.uint8)
    table.fill(device, 0, stored, row)
    with pytest.raises(ValueError, match="do not fit"):
        table.fill(device, 0, stored, row[:-1])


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
        x = blockwise_int8(x, narrow=(isa, packed) == ("avx2", Format.int8))
    elif packed is Format.bf16 and isa == "avx512_bf16":
        x = to_bf16(x)
    expected = x.astype(np.float64) @ read_out(device, weights).T
    np.testing.assert_allclose(product, expected, rtol=1e-5, atol=5e-4)


@pytest.mark.parametrize(("packed", "quant"), [(Format.int8, 127), (Format.int4, 8)])
def test_integer_sums_do_not_saturate(device, isa, packed, quant):
    """Inputs from lone spikes to flat blocks, against the weights that make each sum largest."""
    rng = np.random.default_rng(2)
    sizes = rng.random((500, 32)) ** rng.choice([0, 0.1, 1, 8], (500, 1))
    sizes[:, 1:] *= rng.random((500, 31)) < rng.choice([0.1, 0.5, 1], (500, 1))
    signs = np.where(rng.random((500, 32)) < rng.choice([0, 0.5, 1], (500, 1)), -1, 1)
    x = (sizes * signs).astype(np.float32)
    weights = matrix(device, np.vstack([signs, -signs]) * quant, packed)
    rounded = blockwise_int8(x, narrow=(isa, packed) == ("avx2", Format.int8))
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
    for source, packed in ((Format.int4, Format.int8), (Format.f32, Format.int4_offset)):
        assert not source.can_fill(packed)
        with pytest.raises(ValueError, match="cannot be turned"):
            _native.Matrix(packed, 1, 32).fill(device, 0, source, np.zeros(128, np.uint8))


@pytest.mark.parametrize("dtype", ["q8_0", "q4_0", "q4_1", "q4_k"])
def test_gguf_blocks_are_kept_and_multiplied_as_they_are(device, isa, dtype):
    kind, rng = GGMLQuantizationType[dtype.upper()], np.random.default_rng(3)
    rows, weights = random_blocks(rng, kind, (45, 512)), _native.Matrix(_KEPT[dtype], 45, 512)
    weights.fill(device, 0, *_for_packing(dtype, rows, weights.format))
    kept, stored = read_out(device, weights), dequantize(rows, kind)
    # Each of Q4_K's scales is a product of two numbers, and is rounded to a 16-bit float.
    assert np.abs(kept - stored).max() <= (dtype == "q4_k") * 2**-10 * np.abs(stored).max()

    x = np.vstack([rng.normal(size=(12, 512)), np.ones((1, 512))]).astype(np.float32)
    product = read_out(device, matrix(device, x, Format.f32), weights)
    rounded = blockwise_int8(x, narrow=(isa, dtype) == ("avx2", "q8_0"))
    np.testing.assert_allclose(product, rounded.astype(np.float64) @ kept.T, rtol=1e-5, atol=1e-4)
    alone = read_out(device, matrix(device, x[5:6], Format.f32), weights)
    np.testing.assert_array_equal(alone, product[5:6])


def test_the_highest_quants_with_an_offset_do_not_saturate(device):
    block = np.frombuffer(np.float16([1, 2]).tobytes() + b"\xff" * 16, np.uint8)
    weights = _native.Matrix(Format.int4_offset, 1, 32)
    weights.fill(device, 0, Format.int4_offset, block)
    assert (
        read_out(device, matrix(device, np.full((1, 32), 127), Format.f32), weights)
        == 127 * 17 * 32
    )
