"""Whole passes in each weight format, against transformers."""

import random

import pytest
import torch
from support.checkpoints import CONFIG, VOCABULARY, random_checkpoint, tensors_of
from support.engines import load_model
from support.kernels import read_out, relative_error
from support.passes import one_pass
from transformers import LlamaForCausalLM

SHAPES = {
    "ragged": {},
    "tied, one head each": {"tie_word_embeddings": True, "num_key_value_heads": 6},
    "wide heads": {"head_dim": 80, "num_key_value_heads": 1},
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("dtype", "quantize", "tolerance"),
    [
        ("f32", None, 0.001),
        ("f16", None, 0.001),
        ("bf16", None, 0.01),
        ("bf16", "int8", 0.04),
        ("bf16", "int4", 0.04),
    ],
)
def test_logits_match_transformers(tmp_path, isa, shape, dtype, quantize, tolerance):
    folder = random_checkpoint(tmp_path, dtype=dtype, shards=3, **SHAPES[shape])
    tokens = random.Random(0).choices(range(VOCABULARY), k=150)
    model = load_model(folder, quantize)
    assert model._weights.matrices["0.query"].format.name == (quantize or dtype)
    with torch.no_grad():
        reference = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
        if quantize:  # The rounding of weights has its own test, and would hide other errors.
            for name, stored, _ in tensors_of(CONFIG | SHAPES[shape]):
                if matrix := model._weights.matrices.get(name):
                    rounded = torch.tensor(read_out(model._device, matrix))
                    reference.get_parameter(stored).copy_(rounded)
        expected = reference(torch.tensor([tokens])).logits[0].numpy()
    assert relative_error(one_pass(model, tokens), expected) < tolerance
