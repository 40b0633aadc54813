"""Matrices that stay packed on a device: their values, their formats and their sizes."""

import math
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from support.checkpoints import CONFIG, random_checkpoint
from support.matrices import (
    checkpoint_of,
    kernel_weights,
    normal,
    random_matrix,
    stored_rows,
    with_types,
)

from foredraft._backends.backend import weight_format
from foredraft._backends.native.packing import choose_formats
from foredraft._backends.placement import Placement
from foredraft._backends.torch import matrix as matrix_module
from foredraft._backends.torch import shard
from foredraft._backends.torch import weights as weights_module
from foredraft._backends.torch.formats import KEPT_FORMATS, packed_format
from foredraft._backends.torch.kernels import matmul
from foredraft._backends.torch.matrix import DeviceMatrix
from foredraft._backends.torch.trimmed import TrimmedTables
from foredraft._checkpoint import encodings
from foredraft._checkpoint.hf_config import parse_config
from foredraft._checkpoint.tensors import StoredTensor

F32 = torch.float32
QKV = "0.query", "0.key", "0.value"
LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
}


def on_cuda(**options):
    return Placement("torch", ("cuda:0",), **{"triton": True} | options)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A model with a tied table, whose matrices have several types."""
    folder = tmp_path_factory.mktemp("mixed")
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 1}
    random_checkpoint(folder, dtype="bf16", tie_word_embeddings=True, **sizes)
    types = dict(zip(QKV, ("q4_k", "q4_k", "q6_k"), strict=True))
    types |= {"embedding": "q5_k", "0.down": "q6_k", "0.gate": "iq3_s"}
    return with_types(checkpoint_of(folder), folder, types)


def stored_values(checkpoint, name):
    tensor = checkpoint.tensors[name]
    return torch.from_numpy(tensor.read_floats()).view(tensor.shape)


@pytest.mark.parametrize("stored", KEPT_FORMATS)
def test_a_gguf_type_keeps_its_values_and_about_its_size(device, stored):
    for inputs in (range(40, 41), range(300, 601), range(512)):
        matrix, values = random_matrix(device, stored, F32, 5, inputs)
        assert torch.equal(matrix.unpack(), values)
    assert sum(each.nbytes for each in matrix.planes) <= 1.06 * 5 * encodings.row_bytes(stored, 512)


@pytest.mark.parametrize("stored", ["q8_0", "q4_0"])
@pytest.mark.parametrize("source", ["f32", "q6_k"])
def test_quantizing_is_as_good_as_ggufs(device, stored, source):
    rows, values = stored_rows("q6_k", 9, 256)
    if source == "f32":
        values[0], values[:, 100:] = 0, 0
        rows = values[:, :100].contiguous().numpy().view(np.uint8)
    kind = gguf.GGMLQuantizationType[stored.upper()]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(values.numpy(), kind), kind))
    matrix = DeviceMatrix.empty(KEPT_FORMATS[stored], 9, range(100), F32, device)
    matrix.fill(source, rows)
    errors = [(each[:, :100] - values[:, :100]).abs() for each in (matrix.unpack().cpu(), theirs)]
    assert (errors[0] <= errors[1] + 1e-6).all()


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_formats_are_chosen_as_the_native_back_end_chooses_them(mixed, families, quantize):
    for checkpoint in (mixed, checkpoint_of(families / "qwen3_5_moe")):
        for name, native in choose_formats(checkpoint, quantize).items():
            packed = packed_format(checkpoint, name, on_cuda(quantize=quantize))
            expected = "int8" if native.name == "iq3_s" else native.name
            assert (packed.name if packed else checkpoint.tensors[name].dtype) == expected


def test_chunks_do_not_change_a_matrix(device, mixed, monkeypatch):
    for module in (matrix_module, weights_module):
        monkeypatch.setattr(module, "CHUNK_WEIGHTS", 7 * 256)
    fused = kernel_weights(mixed, device, dtype="f32").fused_linear(QKV)
    assert [each.format.name for each in fused.matrices] == ["q4_k", "q6_k"]
    values = torch.cat([stored_values(mixed, name) for name in QKV])
    assert torch.equal(fused.apply(torch.eye(256, device=device)).cpu(), values.T)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_shards_hold_the_whole_models_values(device, mixed, quantize):
    whole, *shards = (
        kernel_weights(mixed, device, *place, quantize=quantize)
        for place in ((0, 1), (0, 2), (1, 2))
    )
    for name, spec in mixed.config.tensors.items():
        if spec.is_matrix:
            parts = [each.table(name).unpack() for each in shards]
            assert torch.equal(torch.cat(parts, spec.split.axis), whole.table(name).unpack())


def test_a_tied_table_is_held_once(device, mixed):
    weights, ids = kernel_weights(mixed, device, dtype="f32"), torch.tensor([260, 0, 7, 7])
    rows = weights.rows("embedding", ids.to(device))
    assert torch.equal(rows.cpu(), stored_values(mixed, "embedding")[ids])
    assert weights.fused_linear(("embedding",)).matrices[0] is weights.table("embedding")


def test_a_trimmed_table_stays_packed_and_swaps_in_place(device, mixed):
    weights, trimmed = kernel_weights(mixed, device, dtype="f32"), TrimmedTables()
    x = normal(device, F32, 2, 256)
    trimmed.logits(x, "embedding", weights, 4, None, matmul.linear)
    trimmed.swap([1, 3], [200, 9])
    logits, tokens = (
        trimmed.logits(x, "embedding", weights, 4, None, matmul.linear).cpu(),
        [0, 2, 9, 200],
    )
    assert logits[0].isfinite().nonzero().flatten().tolist() == tokens
    expected = x.cpu() @ stored_values(mixed, "embedding")[tokens].T
    torch.testing.assert_close(logits[:, tokens], expected)
    assert trimmed._tables["embedding"][1].format.name == "q5_k"


@pytest.mark.parametrize("options", [{}, {"quantize": "int4"}, {"dtype": "f16"}], ids=str)
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_predicted_sizes_are_what_is_allocated(device, mixed, families, options, ranks):
    for checkpoint in (mixed, checkpoint_of(families / "gpt_oss")):
        weights = kernel_weights(checkpoint, device, ranks - 1, ranks, **options)
        for name, size in shard.loaded_sizes(checkpoint, weights.shard, weights.placement).items():
            is_matrix = checkpoint.config.tensors[name].is_matrix
            held = weights.table(name).planes if is_matrix else [weights.tensor(name)]
            assert size == sum(each.untyped_storage().nbytes() for each in held)


def q4_k_m(spec):
    """llama.cpp gives six bits to the output table, and to half the layers' value and down."""
    is_wide = spec.module == "output" or (spec.module in ("value", "down") and spec.layer % 2)
    return "q6_k" if is_wide else "q4_k"


@pytest.mark.parametrize(("type_of", "quantize"), [(lambda spec: "bf16", "int4"), (q4_k_m, None)])
def test_an_8b_model_at_four_bits_fits_in_6_gb(mixed, type_of, quantize):
    config = parse_config(CONFIG | LLAMA_8B, "8B")
    assert sum(math.prod(spec.shape) for spec in config.tensors.values()) == 8_030_261_248
    tensors = {
        name: StoredTensor(None, 0, type_of(spec) if spec.is_matrix else "f32", spec.shape)
        for name, spec in config.tensors.items()
    }
    checkpoint, placement = (
        replace(mixed, config=config, tensors=tensors),
        on_cuda(quantize=quantize),
    )
    needs = shard.footprint(checkpoint, shard.Shard(config), placement)
    assert needs.weight_bytes + needs.working_bytes + needs.cache_bytes(4096) < 6e9
    # A prefill chunk's gate, up and their product, beside its residual stream and that one's norm.
    assert needs.working_bytes > placement.limits.prefill_rows * (3 * 14336 + 2 * 4096) * 2
    assert weight_format(checkpoint, placement) == (quantize or "q4_k")


@pytest.mark.parametrize("triton", [False, True])
def test_a_small_model_is_charged_little_working_room(mixed, triton):
    needs = shard.footprint(mixed, shard.Shard(mixed.config), on_cuda(triton=triton))
    assert needs.working_bytes < 100e6
    assert (needs.bytes_per_key > 0) == (not triton)


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({}, "the IQ3_S tensors of"),
        ({"dtype": "f16", "quantize": "int8"}, None),
        ({"dtype": "f32", "triton": False}, "the IQ3_S and Q4_K and Q5_K and Q6_K tensors of"),
    ],
)
def test_only_a_conversion_that_nobody_asked_for_is_warned_of(mixed, caplog, options, warning):
    shard.log_conversions(mixed, on_cuda(**options))
    assert [warning in each for each in caplog.messages] == ([True] if warning else [])
