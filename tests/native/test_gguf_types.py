"""Every GGUF type's format, on every instruction set, against the gguf package."""

import hashlib

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize
from support.gguf_files import random_blocks
from support.kernels import hard_inputs, matrix, read_out, rounded_inputs

from foredraft import _native
from foredraft._backends.native.packing import fill
from foredraft._checkpoint import encodings
from foredraft._core.records import Segment
from foredraft._native import Format

every_type = pytest.mark.parametrize("packed", [each for each in Format if each.is_quantized])


@pytest.fixture
def device(isa):
    return _native.Device(isa, 2)


def kind_of(packed):
    return GGMLQuantizationType[packed.stored_type.upper()]


def stored_rows(packed, shape):
    rng = np.random.default_rng(3)
    rows = random_blocks(rng, kind_of(packed), shape)
    if packed is Format.mxfp4:  # The package's quantizer never writes some of the nibbles.
        blocks = rows.reshape(-1, 17)
        blocks[:, 1:] = rng.integers(0, 256, (len(blocks), 16))
        blocks[:, 0] = rng.integers(117, 130, len(blocks))
    return rows


def pack(device, packed, rows, inputs):
    weights = _native.Matrix(packed, len(rows), inputs)
    fill(device, weights, 0, packed.stored_type, rows)
    return weights


@pytest.mark.parametrize("stored", Format)
def test_each_format_reads_rows_of_the_size_that_gguf_gives_its_type(device, stored):
    weights, block_bytes = GGML_QUANT_SIZES[kind_of(stored)]
    assert stored.is_quantized == (weights > 1)
    row = np.zeros((1, 512 // weights * block_bytes), np.uint8)
    pack(device, stored, row, 512)
    with pytest.raises(ValueError, match="do not fit"):
        pack(device, stored, row[:, :-1], 512)


@every_type
def test_every_weight_keeps_its_value(device, packed):
    rows = stored_rows(packed, (45, 512))
    kept = read_out(device, pack(device, packed, rows, 512))
    np.testing.assert_array_equal(kept, dequantize(rows, kind_of(packed)))


@every_type
def test_a_product_is_right_and_has_the_same_bits_for_any_number_of_rows(device, isa, packed):
    rows = stored_rows(packed, (45, 512))
    weights = pack(device, packed, rows, 512)
    x = np.random.default_rng(4).normal(size=(70, 512)).astype(np.float32)
    x[-1] = 1
    product = read_out(device, matrix(device, x, Format.f32), weights)
    expected = rounded_inputs(x, isa, packed).astype(float) @ dequantize(rows, kind_of(packed)).T
    np.testing.assert_allclose(product, expected, rtol=0, atol=1e-5 * expected.std())
    for count in range(1, 17):
        some = read_out(device, matrix(device, x[count : 2 * count], Format.f32), weights)
        np.testing.assert_array_equal(some, product[count : 2 * count])


@every_type
def test_sums_of_the_largest_quants_do_not_overflow(device, isa, packed):
    """Blocks that repeat one byte include those whose quants are all lowest, and all highest."""
    rows = stored_rows(packed, (256, 256))
    blocks = rows.reshape(256, -1, GGML_QUANT_SIZES[kind_of(packed)][1])
    original = blocks.copy()
    blocks[:] = np.arange(256)[:, None, None]
    with np.errstate(all="ignore"):
        sizes = np.abs(dequantize(rows, kind_of(packed))).max(axis=1)
    # Such a byte can also make a scale that is not finite. Then the first bytes stay as they were.
    is_unusable = ~(sizes < 1e20) | (sizes < 1e-20)
    blocks[is_unusable, :, :4] = original[is_unusable, :, :4]
    blocks[is_unusable, :, -4:] = original[is_unusable, :, -4:]
    stored = dequantize(rows, kind_of(packed)).astype(float)
    is_finite = np.isfinite(stored).all(axis=1)
    assert is_finite.sum() > 240

    x = hard_inputs(256)[0][:100]
    weights = pack(device, packed, rows[is_finite], 256)
    product = read_out(device, matrix(device, x, Format.f32), weights)
    error = np.abs(product - rounded_inputs(x, isa, packed) @ stored[is_finite].T)
    assert (error <= 0.05 * np.abs(stored[is_finite]).max(axis=1) + 1e-3).all()


@pytest.mark.parametrize(("packed", "at"), [(Format.q2_k, 80), (Format.q4_k, 0), (Format.q5_k, 0)])
def test_a_superblock_whose_scale_is_zero_keeps_its_offsets(device, isa, packed, at):
    rows = stored_rows(packed, (2, 512))
    rows[:, at : at + 2] = np.float16([[0], [-0.0]]).view(np.uint8)
    weights, stored = pack(device, packed, rows, 512), dequantize(rows, kind_of(packed))
    np.testing.assert_array_equal(read_out(device, weights), stored)
    x = np.random.default_rng(5).random((3, 512), np.float32)
    product = read_out(device, matrix(device, x, Format.f32), weights)
    np.testing.assert_allclose(product, rounded_inputs(x, isa, packed) @ stored.T, atol=1e-4)


@every_type
def test_experts_give_what_their_matrices_give_alone(device, packed):
    """Each of four rows chooses one expert, with a weight of 1."""
    rows = [stored_rows(packed, (3 * 3 * 256, 256))[part::3] for part in range(3)]
    stacked = [_native.Matrix(packed, 256, 256, 3) for _ in rows]
    for weights, stored in zip(stacked, rows, strict=True):
        fill(device, weights, 0, packed.stored_type, stored)
    x, chosen = (
        matrix(device, np.random.default_rng(6).normal(size=(4, 256)), Format.f32),
        [2, 0, 2, 1],
    )

    program = _native.Program(device)
    inputs, router, mixed = map(program.add_buffer, (256, 3, 256))
    program.embed(x, False, inputs)
    program.embed(matrix(device, np.eye(3)[chosen], Format.f32), False, router)
    experts = _native.ExpertWeights(*stacked, [], [], [], [])
    program.experts(inputs, router, experts, _native.Activation.silu, 1, True, mixed)
    alone = []
    for expert in range(3):
        gate, up, down = (pack(device, packed, np.split(each, 3)[expert], 256) for each in rows)
        gates, ups, hidden, out = map(program.add_buffer, [256] * 4)
        program.linear(inputs, [gate, up], None, [gates, ups])
        program.activate(_native.Activation.silu, gates, ups, hidden)
        program.linear(hidden, [down], None, [out])
        alone.append(out)
    program.run([Segment([0], 0, [0, 1, 2, 3], [], 0)])
    expected = np.stack([program.take(out) for out in alone])[chosen, range(4)]
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(program.take(mixed), expected)


@every_type
def test_a_trimmed_table_copies_rows_whole(device, packed):
    whole = pack(device, packed, stored_rows(packed, (45, 512)), 512)
    copy, tokens = _native.Matrix(packed, 3, 512), [44, 0, 33]
    _native.SparseOutput(copy, [0, 1, 2], 45).assign(device, whole, [0, 1, 2], tokens)
    np.testing.assert_array_equal(read_out(device, copy), read_out(device, whole)[tokens])


@pytest.mark.parametrize(
    "dtype", ["q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "q5_0", "q5_1", "iq4_nl", "iq4_xs", "mxfp4"]
)
def test_a_matrix_takes_about_its_size_in_the_file(dtype):
    stored = 2048 * encodings.row_bytes(dtype, 2048)
    limit = 1.2 if dtype == "q2_k" else 1.04
    assert stored <= _native.Matrix.bytes(Format[dtype], 2048, 2048) < limit * stored


def test_packed_bytes_change_only_with_the_layouts_version(device):
    """The weight cache would otherwise give the kernels bytes in an older layout."""
    digest = hashlib.sha256()
    for packed in Format:
        size = 33 * encodings.row_bytes(packed.stored_type, 512)
        rows = np.frombuffer(hashlib.shake_128(b"rows").digest(size), np.uint8).reshape(33, -1)
        if not packed.is_quantized:
            rows = rows & 0x3F | 0x10  # Processors differ in what they do to NaN and subnormals.
        digest.update(pack(device, packed, rows, 512).packed)
    assert (_native.LAYOUT_VERSION, digest.hexdigest()[:16]) == (2, "e37356d9fc0878e0")


def test_a_wrong_codebook_or_part_of_a_superblock_is_refused(device):
    table, row = _native.Matrix(Format.iq2_xxs, 1, 256), np.zeros(66, np.uint8)
    right = encodings.codebook("iq2_xxs")
    for codebook in (None, right[:-1], right + 4):
        with pytest.raises(ValueError, match="codebook"):
            table.fill(device, 0, Format.iq2_xxs, row, codebook)
    with pytest.raises(ValueError, match="whole superblocks"):
        _native.Matrix(Format.q4_k, 1, 288)
