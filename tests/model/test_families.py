"""Each family, with the settings of its releases, and under every method."""

import json
import random
import shutil

import numpy as np
import pytest
from support.checkpoints import VOCABULARY, edit_json, edit_tensors, write_json
from support.engines import (
    METHODS,
    assert_accepted_and_rejected,
    essence,
    load_model,
    lockstep_llm,
)
from support.families import RELEASED, SMALL, TOKENS, keeping_large_drafts, make
from support.kernels import one_pass, relative_error
from transformers import AutoConfig

from foredraft import LLM, ForedraftError, SamplingParams
from foredraft._checkpoint.hf_config import parse_config
from foredraft._core.records import Segment

FIRST_SLIDES = ["sliding_attention", "full_attention", "full_attention"]


def last_logits(folder, tokens):
    model = load_model(folder, cache_tokens=len(tokens))
    return model.run([Segment(range(model.page_count), 0, tokens, num_logits=len(TOKENS))]).rows


@pytest.mark.parametrize(
    ("family", "length", "without"),
    [
        ("llama2", 4096, {"rope_theta": 2e4}),
        ("llama3", 8192 + 150, {"rope_scaling": None}),
        ("qwen2", 32768 + 150, {"rope_scaling": None, "max_position_embeddings": 40000}),
        ("qwen3", 1000, {"rope_theta": 1e4}),
        ("mistral", 4096 + 1000, {"sliding_window": None}),
        ("gemma3", 1024 + 300, {"sliding_window": 2048}),
        ("gpt2", 1024, {"layer_norm_epsilon": 0.1}),
        ("smollm3", 1000, {"no_rope_layers": [1, 1, 1, 1]}),
        ("granite", 1000, {"residual_multiplier": 1.0}),
    ],
)
def test_logits_match_transformers_past_the_real_thresholds(tmp_path, family, length, without):
    folder, tokens = tmp_path / "model", random.Random(1).choices(range(VOCABULARY), k=length)
    config = dict(RELEASED[family])
    if length > 4000:  # The cost of attention grows with the square of the length.
        config |= {"num_attention_heads": 1, "head_dim": 32}
    if length > 8000:
        config |= {"num_hidden_layers": 1}
    expected = make(folder, config, tokens)
    assert relative_error(last_logits(folder, tokens), expected) < 0.005
    write_json(folder / "config.json", config | without)
    assert relative_error(last_logits(folder, tokens), expected) > 0.05


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("smollm3", {"no_rope_layers": [1, 1, 1], "layer_types": FIRST_SLIDES}),
        ("smollm3", {"no_rope_layers": [0, 0, 1], "layer_types": FIRST_SLIDES}),
        ("smollm3", {"use_sliding_window": False}),
        ("smollm3", {"rope_scaling": None}),
        ("granite", {"embedding_multiplier": 1.0}),
        ("granite", {"attention_multiplier": 36**-0.5}),
        ("granite", {"residual_multiplier": 1.0}),
        ("granite", {"logits_scaling": 1.0}),
    ],
    ids=str,
)
def test_ignoring_one_setting_would_not_match_transformers(families, tmp_path, family, change):
    folder = shutil.copytree(families / family, tmp_path / "copy")
    expected = np.load(folder / "logits.npy")
    assert relative_error(last_logits(folder, TOKENS), expected) < 0.003
    write_json(folder / "config.json", SMALL[family] | change)
    assert relative_error(last_logits(folder, TOKENS), expected) > 0.05


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 2}),
        ("smollm3", {"no_rope_layers": [0, 0, 0]}),  # This model has no positions at all.
        ("smollm3", {"use_sliding_window": False, "layer_types": FIRST_SLIDES}),
        ("smollm3", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
        ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
    ],
    ids=str,
)
def test_rarer_settings_match_transformers(tmp_path, family, change):
    folder, config = tmp_path / "model", SMALL[family] | change
    expected = make(folder, config, TOKENS)
    write_json(folder / "config.json", config)  # Saving it filled in the settings that it implies.
    assert relative_error(last_logits(folder, TOKENS), expected) < 0.003


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("change", "ignored"),
    [
        (
            {"rope_scaling": YARN | {"attn_factor": 0.5, "finetuned": True}},
            "attn_factor, finetuned",
        ),
        ({"rope_scaling": {"type": "linear", "factor": 2.0, "beta_fast": 4}}, "beta_fast"),
        ({"rope_scaling": {"rope_type": "default", "factor": 4.0}}, "factor"),
        ({"rope_scaling": YARN | {"mscale": 3.0}}, None),
        ({"rope_scaling": YARN | {"mscale": 3.0, "mscale_all_dim": 0.5}}, None),
        ({"rope_scaling": YARN, "original_max_position_embeddings": 512}, None),
    ],
    ids=str,
)
def test_a_ropes_keys_are_read_or_ignored_as_in_transformers(tmp_path, caplog, change, ignored):
    folder, config = tmp_path / "model", SMALL["qwen3"] | change
    expected = make(folder, config, TOKENS)
    write_json(folder / "config.json", config)
    assert relative_error(last_logits(folder, TOKENS), expected) < 0.003
    assert [each.getMessage() for each in caplog.records if each.name == "foredraft"] == [
        f"Ignoring {ignored} of rope_scaling in config.json of {folder}, as transformers does"
    ] * bool(ignored)


@pytest.mark.parametrize("family", ["smollm3", "granite"])
def test_absent_settings_have_the_defaults_of_transformers(family):
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    full = AutoConfig.for_model(family, vocab_size=200_000).to_dict()
    bare = {name: full[name] for name in ("model_type", "vocab_size", *sizes)}
    assert parse_config(bare, "bare") == parse_config(full, "full")


@pytest.mark.parametrize("family", SMALL)
def test_old_and_current_configs_mean_the_same(families, family):
    current = json.loads((families / family / "config.json").read_text())
    assert "rope_scaling" not in current
    assert parse_config(current, "tiny") == parse_config(SMALL[family], "tiny")


@pytest.mark.parametrize("family", SMALL)
@pytest.mark.usefixtures("simulated_clock")
@keeping_large_drafts()
def test_every_method_gives_the_same_tokens(families, family):
    """The texts outgrow every sliding window, and rejected drafts must leave no trace in one."""
    target, draft = families / family, families / "drafts" / family
    prompts = [TOKENS[:length] for length in (2, 35, 70)]
    # With a tied table and no penalty, a random model only repeats its last token.
    common = {"max_tokens": 70, "ignore_eos": True, "logprobs": 1, "presence_penalty": 9}
    params = [SamplingParams(temperature=0.4 * seed, seed=seed, **common) for seed in range(3)]
    answers = {}
    for method in METHODS:
        with lockstep_llm(target, draft=draft, speculation=method, threads=1) as llm:
            answers[method] = llm.generate(prompts, params)
        assert list(map(essence, answers[method])) == list(map(essence, answers["off"]))
        if method not in ("off", "lookup"):
            assert_accepted_and_rejected(answers[method])


def test_a_model_without_rope_ignores_the_settings_of_rope(families):
    config = json.loads((families / "gpt2" / "config.json").read_text())
    unused = {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "rope_theta": -1}
    assert parse_config(config | unused, "") == parse_config(config, "")


def test_learned_positions_end_with_the_context(families):
    with LLM(families / "gpt2", draft=families / "gpt2", speculation="chain") as llm:
        [answer] = llm.generate([(TOKENS * 7)[:1000]], SamplingParams(ignore_eos=True))
    assert (len(answer.token_ids), answer.finish_reason) == (24, "length")


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_model_is_taken_from_a_gemma_that_reads_images(families, tmp_path, prefix):
    def nest(tensors):
        for name in list(tensors):
            tensors[prefix + name.removeprefix("model.")] = tensors.pop(name)
        tensors["vision_tower.norm.weight"] = np.ones(3, np.float32)

    folder = shutil.copytree(families / "gemma3", tmp_path / "copy")
    write_json(folder / "config.json", {"model_type": "gemma3", "text_config": SMALL["gemma3"]})
    edit_tensors(folder, nest)
    np.testing.assert_array_equal(
        one_pass(load_model(folder), TOKENS), one_pass(load_model(families / "gemma3"), TOKENS)
    )


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("gemma3", "final_logit_softcapping", 30.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gpt2", "scale_attn_by_inverse_layer_idx", True),
        ("gpt2", "activation_function", "relu"),
        ("qwen3", "architectures", ["Qwen3ForSequenceClassification"]),
        ("smollm3", "no_rope_layers", [1, 0]),
        ("smollm3", "no_rope_layers", [1, 2, 1]),
        ("granite", "logits_scaling", 0),
        ("granite", "architectures", ["GraniteMoeForCausalLM"]),
    ],
)
def test_a_familys_setting_that_is_not_implemented_is_refused(
    families, tmp_path, family, name, value
):
    folder = shutil.copytree(families / family, tmp_path / "copy")
    edit_json(folder / "config.json", **{name: value})
    with pytest.raises(ForedraftError, match=name):
        LLM(folder)
