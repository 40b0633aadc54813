"""Views of stored tensors, quantized safetensors files, and tables that stay on disk."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import edit_json
from support.engines import load_model
from support.families import SMALL, TOKENS, make
from support.kernels import relative_error
from support.passes import one_pass
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from foredraft import ForedraftError
from foredraft._checkpoint import encodings, tensors
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.disk_table import DiskTable
from foredraft._checkpoint.source import open_source
from foredraft._checkpoint.tensors import Interleaved, Joined, StoredTensor, Transposed
from foredraft._checkpoint.weight_files import LocalFile


def stored(path, shape, dtype="f32"):
    """Writes a random tensor after a header, and returns it with its values."""
    values = np.random.default_rng(list(path.name.encode())).normal(size=shape).astype(np.float32)
    kind = gguf.GGMLQuantizationType[dtype.upper()]
    data = gguf.quantize(values, kind)
    path.write_bytes(b"header" + data.tobytes())
    return StoredTensor(LocalFile.at(path), 6, dtype, shape), gguf.dequantize(data, kind)


def assert_reads_as(tensor, expected):
    assert tensor.shape == expected.shape
    np.testing.assert_array_equal(tensor.read_floats(), expected.ravel())
    rows = expected.reshape(-1, expected.shape[-1])
    span = range(len(rows) // 3, len(rows) - len(rows) // 4)
    np.testing.assert_array_equal(tensor.rows(span).read_floats(), rows[span].ravel())


@pytest.fixture(params=[(1, 1), (700, 1), (700, 1 << 16), (1 << 20, 1 << 16)], ids=str)
def any_chunks(request, monkeypatch):
    """Chunks end in the middle of a view's pieces, which are read either apart or together."""
    monkeypatch.setattr(tensors, "_CHUNK_BYTES", request.param[0])
    monkeypatch.setattr(tensors, "_SEEK_BYTES", request.param[1])


@pytest.mark.parametrize("dtype", ["f32", "q8_0"])
@pytest.mark.usefixtures("any_chunks")
def test_parts_and_joins_hold_the_right_rows(tmp_path, dtype):
    tensor, values = stored(tmp_path / "first", (3, 12, 32), dtype)
    other, other_values = stored(tmp_path / "second", (3, 12, 32), dtype)
    assert_reads_as(tensor.part(0, range(1, 3)), values[1:])
    assert_reads_as(tensor.part(1, range(5, 12)), values[:, 5:])
    assert_reads_as(tensor.part(1, range(1, 2), turns=6), values[:, 1::2])
    assert_reads_as(tensor.part(1, range(3), turns=2), values[:, [0, 1, 2, 6, 7, 8]])
    joined = Joined.of([tensor, other], (6, 12, 32))
    assert_reads_as(joined.part(1, range(7)), np.vstack([values, other_values])[:, :7])
    assert len({tensor.rows(range(2)), tensor.rows(range(2)), tensor.rows(range(1, 3))}) == 2


@pytest.mark.usefixtures("any_chunks")
def test_transposed_and_interleaved_tensors_are_put_in_order(tmp_path):
    tensor, values = stored(tmp_path / "experts", (3, 5, 8))
    assert_reads_as(tensor.part(-1, range(1, 2), turns=4), values[..., 1::2])
    transposed = Transposed.part_of(tensor, 0, 1)
    assert_reads_as(transposed.part(1, range(1), turns=4), values.swapaxes(1, 2)[:, ::2])
    matrix, values = stored(tmp_path / "matrix", (8, 12))
    assert_reads_as(Transposed.part_of(matrix, 1, 3), values[:, 4:8].T)
    assert_reads_as(matrix.view_as(Interleaved, head_dim=4), values[[0, 2, 1, 3, 4, 6, 5, 7]])


def test_a_view_reads_in_small_chunks_and_transposes_each_expert_once(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_CHUNK_BYTES", 256)
    tensor, _ = stored(tmp_path / "experts", (3, 32, 32))
    assert {len(chunk) for chunk in tensor.part(1, range(16)).chunks()} == {2}
    gates = Transposed.part_of(tensor, 0, 1).part(1, range(1), turns=16)
    assert [len(chunk) for chunk in gates.chunks()] == [16, 16, 16]


@pytest.mark.parametrize("dtype", ["f32", "bf16", "q8_0", "q4_0"])
def test_a_disk_table_gives_each_thread_its_rows(tmp_path, dtype):
    tensor, values = stored(tmp_path / "table", (50, 64), dtype)
    table = DiskTable(tensor)
    tensor.path.unlink()  # The open file outlives its name.
    requests = [[49, 0, 7, 7], [], *([token] * 9 for token in range(50))]
    with ThreadPoolExecutor(4) as pool:
        for tokens, rows in zip(requests, pool.map(table.read, requests), strict=True):
            np.testing.assert_array_equal(rows, values[tokens], strict=True)
    with pytest.raises(IndexError, match="no row 50"):
        table.read([50])


def test_a_disk_table_reports_a_truncated_file(tmp_path):
    tensor, _ = stored(tmp_path / "table", (50, 64))
    table = DiskTable(tensor)
    os.truncate(tensor.path, tensor.size)
    with pytest.raises(ForedraftError, match="table was truncated"):
        table.read([49])


def quantized_and_plain(source, root, config, quantize):
    """Copies a checkpoint twice. `quantize` gives a tensor's stored form and what that means."""
    packed, plain = {}, {}
    for name, weight in load_file(source / "model.safetensors").items():
        parts, plain[name] = quantize(name, weight) or ({name: weight}, weight)
        packed |= parts
    for name, weights in (("packed", packed), ("plain", plain)):
        save_file(weights, shutil.copytree(source, root / name) / "model.safetensors")
    edit_json(root / "packed" / "config.json", quantization_config=config)
    return root / "packed", root / "plain"


def assert_same_weights(folder, other):
    first, second = (read_checkpoint(open_source(str(each))).tensors for each in (folder, other))
    for name, tensor in first.items():
        np.testing.assert_array_equal(tensor.read_floats(), second[name].read_floats(), name)
    return first


def fp8_copies(source, root, block):
    generator = torch.Generator().manual_seed(0)

    def quantize(name, weight):
        if not name.endswith("_proj.weight"):
            return None
        grid = (len(weight) // block[0], weight.shape[1] // block[1]) if block else ()
        scales = (1 + torch.rand(grid, generator=generator)) / 400
        codes = (weight * 300).clamp(-448, 448).to(torch.float8_e4m3fn)
        parts = {name: codes, f"{name}_scale_inv": scales}
        parts[name.replace("weight", "activation_scale")] = torch.ones(())
        return parts, Fp8Dequantize(None)._dequantize_one(codes, scales, torch.bfloat16)

    config = {"quant_method": "fp8", "weight_block_size": block}
    return quantized_and_plain(source, root, config, quantize)


@pytest.mark.parametrize(("family", "block"), [("ministral3", None), ("qwen3_moe", [2, 4])])
def test_fp8_weights_are_those_that_transformers_reads(families, tmp_path, family, block):
    packed, plain = fp8_copies(families / family, tmp_path, block)
    assert assert_same_weights(packed, plain)["0.query"].dtype == "bf16"
    np.testing.assert_array_equal(*(one_pass(load_model(f), TOKENS) for f in (packed, plain)))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "fp8", "weight_block_size": [4, 4]}, "the scales of .* do not fit it"),
        ({"quant_method": "fp8", "weight_block_size": [0, 4]}, "quantization_config"),
        (None, "is stored as f8_e4m3"),
    ],
)
def test_fp8_weights_that_the_config_does_not_describe_are_refused(
    families, tmp_path, config, message
):
    packed, _ = fp8_copies(families / "ministral3", tmp_path, [2, 4])
    edit_json(packed / "config.json", quantization_config=config)
    with pytest.raises(ForedraftError, match=message):
        load_model(packed)


def test_mxfp4_experts_are_those_that_transformers_reads(tmp_path):
    generator = torch.Generator().manual_seed(0)

    def quantize(name, weight):
        if weight.dim() != 3:
            return None
        shape = len(weight), weight.shape[2], weight.shape[1] // 32
        blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(121, 124, shape, generator=generator, dtype=torch.uint8)
        parts = {f"{name}_blocks": blocks, f"{name}_scales": scales}
        return parts, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    source = tmp_path / "source"
    make(source, SMALL["gpt_oss"] | {"hidden_size": 64, "intermediate_size": 96}, TOKENS[:1])
    packed, plain = quantized_and_plain(source, tmp_path, {"quant_method": "mxfp4"}, quantize)
    up = assert_same_weights(packed, plain)["0.expert_up"]
    assert (up.dtype, encodings.bits(up.dtype)) == ("mxfp4", 4)
    assert relative_error(*(one_pass(load_model(f), TOKENS) for f in (packed, plain))) < 0.04
