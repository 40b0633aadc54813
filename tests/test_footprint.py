"""What a model is expected to take: its activations, and the weights that it loads and reads."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from support.engines import draft_model_of, engine_of
from support.families import RELEASED, keeping_large_drafts

from foredraft import LLM
from foredraft._backends.backend import (
    Placement,
    active_weight_bytes,
    expert_routing,
    open_backend,
    weight_bytes,
)
from foredraft._backends.footprint import activation_bytes
from foredraft._backends.native.recorder import Recorder
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.hf_config import parse_config
from foredraft._checkpoint.source import open_source
from foredraft._models.transformer import forward

_WIDE = {"hidden_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
_DELTA = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_EXPERTS = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
FULL_WIDTH = {
    "qwen3_5": _WIDE | _DELTA | {"intermediate_size": 6144},
    "qwen3_5_moe": _WIDE | _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 512},
    "qwen3_moe": _WIDE | _EXPERTS,
    "gemma4": _WIDE
    | {
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "global_head_dim": 512,
        "num_hidden_layers": 35,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 20,
        "hidden_size_per_layer_input": 256,
    },
}


def full_width(family, **changes):
    return parse_config(RELEASED[family] | FULL_WIDTH[family] | changes, family)


def recorded_floats(config):
    """The widths of the native program's buffers, summed. No weights are needed to record it."""
    widths, program = [], mock.Mock()
    program.add_buffer = lambda width: widths.append(width) or len(widths) - 1
    weights = mock.MagicMock(disk_tables={})
    weights.matrices = {
        name: SimpleNamespace(outputs=spec.shape[-2], inputs=spec.shape[-1], format=None)
        for name, spec in config.tensors.items()
        if not spec.is_elementwise
    }
    weights.vectors = dict.fromkeys(config.tensors, np.ones(1))
    cache = mock.MagicMock(kv_layers=dict.fromkeys(config.kv_shapes, (None, 0)))
    with mock.patch("foredraft._backends.native.recorder._native", mock.MagicMock()):
        forward(Recorder(program, None, config, weights, cache), config)
    return sum(width for width in widths if width != config.vocabulary)


@pytest.mark.parametrize("family", FULL_WIDTH)
def test_the_estimate_of_activations_covers_the_native_programs_buffers(family):
    config = full_width(family)
    # The operation for experts has scratch memory too: each choice's input, hidden row and output.
    scratch = 8 * (2048 + 512 + 2048) if family.endswith("moe") else 0
    needed = 4 * (recorded_floats(config) + scratch)
    assert needed <= activation_bytes(config) < 1.6 * needed


def test_activations_grow_with_the_chosen_experts_and_not_with_their_number():
    few, many = (full_width("qwen3_moe", num_experts=count) for count in (16, 1024))
    more_chosen = full_width("qwen3_moe", num_experts_per_tok=16)
    assert activation_bytes(few) == activation_bytes(many) < activation_bytes(more_chosen)


def checkpoint_of(folder):
    return read_checkpoint(open_source(str(folder)))


@pytest.mark.parametrize("place", [Placement(), Placement("torch")], ids=str)
def test_all_experts_are_loaded_but_a_token_reads_only_its_own(families, place):
    checkpoint = checkpoint_of(families / "granitemoe")
    loaded, active = weight_bytes(checkpoint, place), active_weight_bytes(checkpoint, place)
    top_k, experts, share = expert_routing(checkpoint, place)
    config = checkpoint.config
    assert (top_k, experts) == (3, 6)
    assert loaded - active >= config.layers * 3 * 3 * 44 * config.hidden_size * 4
    assert (loaded - active) / active <= share < 1


@pytest.mark.parametrize("place", [Placement(), Placement("torch")], ids=str)
def test_a_table_on_disk_is_neither_loaded_nor_read_whole(families, place):
    checkpoint = checkpoint_of(families / "gemma4")
    [footprint] = open_backend(place, 1).footprints(checkpoint)
    assert active_weight_bytes(checkpoint, place) == weight_bytes(checkpoint, place)
    assert weight_bytes(checkpoint, place) == footprint.weight_bytes
    assert expert_routing(checkpoint, place) is None


def test_both_models_cost_estimates_know_of_their_experts(families):
    draft = families / "drafts" / "granitemoe"
    with keeping_large_drafts(), LLM(families / "granitemoe", draft=draft) as llm:
        prices = engine_of(llm).planner.prices([10], 0)
        assert prices.rows[0] > prices.rows[1]
        assert draft_model_of(llm).passes.cost.routing[:2] == (3, 6)
