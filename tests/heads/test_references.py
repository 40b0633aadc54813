"""The references that the engine's heads are held to agree with other people's code."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from support.checkpoints import VOCABULARY
from support.families import TOKENS
from support.head_references import (
    DEPTH,
    TargetRun,
    as_tensors,
    head_logits,
    load_target,
    run_target,
    true_paths,
)
from support.heads import (
    FULL,
    GEMMA_WINDOW,
    HEADS,
    LLAMA_LAYERS,
    MASK_TOKEN,
    SLIDING,
    TARGET_HIDDEN,
    Assistant,
    DFlash,
    Eagle3,
    Mtp,
    normal,
)
from transformers import (
    Gemma4AssistantForCausalLM,
    MuseGlimmerAssistantConfig,
    MuseGlimmerAssistantModel,
)
from transformers.modeling_layers import MtpModel

TEXT = TOKENS[:24]
ROW = 15  # The drafts follow this position, which is past every short window.
TOLERANCE = 2e-4


def names_of(*kinds):
    return [name for name, head in HEADS.items() if isinstance(head, kinds)]


def seeded_run():
    """Stands in for a target, so that the golden logits depend on no model."""
    states = normal("hidden_states", (LLAMA_LAYERS + 1, 1, len(TEXT), TARGET_HIDDEN))
    tables = normal("tables", (2, VOCABULARY, TARGET_HIDDEN)) / 4
    return TargetRun(tuple(torch.tensor(states)), *torch.tensor(tables))


def reference_logits(head, run):
    return head_logits(head, as_tensors(head.weights()), run, true_paths([TEXT]))[0, ROW]


def golden_logits(name):
    return load_file(Path(__file__).parent / "data" / f"{name}.safetensors")["logits"]


@pytest.mark.parametrize("name", names_of(Eagle3, DFlash))
def test_a_reference_gives_the_logits_of_its_formats_own_package(name):
    logits = reference_logits(HEADS[name], seeded_run())
    np.testing.assert_allclose(logits, golden_logits(name), atol=TOLERANCE)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("eagle3", {"taps": (2, 4, 6)}),
        ("eagle3_speculators", {"flags": ("norm_before_fc",)}),
        ("eagle3_two_layers", {"flags": ("fc_norm",)}),
        ("dflash_sliding", {"window": 10}),
        ("dflash_speculators", {"is_sliding_causal": False}),
        ("dflash2", {"is_sliding_causal": True}),
        ("dspark", {"sample_from_anchor": False}),
    ],
)
def test_the_golden_logits_tell_one_setting_from_another(name, change):
    logits = reference_logits(replace(HEADS[name], **change), seeded_run())
    assert not np.allclose(logits, golden_logits(name), atol=0.05)


@pytest.mark.parametrize("name", names_of(Mtp))
@torch.no_grad()
def test_the_mtp_reference_matches_transformers_drafting_one_token_at_a_time(name, tiny_head):
    folder = tiny_head(name)
    run = run_target(folder, [TEXT])
    model = MtpModel.from_pretrained(load_target(folder))
    states, expected = run.hidden_states[-1][:, : ROW + 1], []
    for length in range(ROW + 1, ROW + 1 + DEPTH):
        tokens, positions = torch.tensor([TEXT[1 : length + 1]]), torch.arange(1, length + 1)
        newest = model.forward_layer(0, states, positions[None, None], None, tokens)[:, -1:]
        states = torch.cat([states, newest], dim=1)
        expected.append(model.shared_head(newest)[0, 0])
    logits = reference_logits(HEADS[name], run)
    np.testing.assert_allclose(logits, torch.stack(expected), atol=TOLERANCE)


@pytest.mark.parametrize("name", names_of(Assistant))
@torch.no_grad()
def test_the_assistants_reference_matches_transformers_drafting_one_token_at_a_time(
    name, tiny_target, tiny_head
):
    head = HEADS[name]
    target = tiny_target(head.target)
    model, report = Gemma4AssistantForCausalLM.from_pretrained(
        tiny_head(name), output_loading_info=True
    )
    assert not any(report.values())
    run = run_target(target, [TEXT[: ROW + 1]])
    # While generating, transformers keeps only this many entries of a sliding layer's cache.
    latest = tuple(each[:, :, -GEMMA_WINDOW:] for each in run.shared_kv[SLIDING])
    inputs = {
        "shared_kv_states": {FULL: run.shared_kv[FULL], SLIDING: latest},
        "position_ids": torch.tensor([[ROW + 1]]),
    }
    state = run.hidden_states[-1][:, -1:]
    for depth, logits in enumerate(reference_logits(head, run_target(target, [TEXT]))):
        embedded = run.model.get_input_embeddings()(torch.tensor([[TEXT[ROW + 1 + depth]]]))
        output = model(inputs_embeds=torch.cat([embedded, state], dim=-1), **inputs)
        state, expected = output.last_hidden_state, output.logits[0, 0]
        if head.has_centroids:  # transformers gives unscored tokens a logit below all others.
            expected = expected.where(expected > expected.min(), -torch.inf)
        np.testing.assert_allclose(logits, expected, atol=TOLERANCE)


@torch.no_grad()
def test_the_dflash_reference_matches_transformers_muse_glimmer_assistant():
    head, run = HEADS["dflash"], seeded_run()
    settings = head.config()
    del settings["model_type"]
    ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id", "sliding_window"], 1)
    config = MuseGlimmerAssistantConfig(**settings | settings["dflash_config"] | ids)
    model, weights = MuseGlimmerAssistantModel(config).eval(), as_tensors(head.weights())
    weights["encoder.fc.weight"] = weights.pop("fc.weight")
    weights["encoder.output_norm_enc.weight"] = weights.pop("hidden_norm.weight")
    model.load_state_dict(weights)

    block = torch.tensor([[TEXT[ROW + 1]] + [MASK_TOKEN] * (head.block_size - 1)])
    taps = [run.hidden_states[layer + 1][:, : ROW + 1] for layer in config.target_layer_ids]
    states = model(run.embedding[block], torch.cat(taps, dim=-1), use_cache=False)
    expected = states.last_hidden_state[0, 1 : 1 + DEPTH] @ run.output.T
    np.testing.assert_allclose(reference_logits(head, run), expected, atol=TOLERANCE)
