"""Each family, with the settings of its releases, and under every method."""

import json
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.checkpoints import VOCABULARY, edit_json, edit_tensors, write_json
from support.engines import (
    METHODS,
    assert_accepted_and_rejected,
    essence,
    load_model,
    lockstep_llm,
)
from support.families import RELEASED, SMALL, TOKENS, keeping_large_drafts, make, with_towers
from support.kernels import relative_error
from support.passes import end_pass, extend, new_cache, next_segment, one_pass
from transformers import AutoConfig

from foredraft import LLM, ForedraftError, SamplingParams
from foredraft._checkpoint.hf_config import parse_config
from foredraft._core.records import PREFILL_ROWS

FIRST_SLIDES = ["sliding_attention", "full_attention", "full_attention"]
UNSCALED_QUERIES = RELEASED["ministral3"]["rope_parameters"] | {"llama_4_scaling_beta": 0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
WHOLE_HEAD = {"rope_type": "proportional", "rope_theta": 1e6}
UNIFIED = {"model_type": "gemma4_unified_text", "enable_moe_block": False}


def last_logits(folder, tokens):
    model = load_model(folder, cache_tokens=len(tokens))
    cache, earlier = new_cache(model), tokens[: -len(TOKENS)]
    for first in range(0, len(earlier), PREFILL_ROWS):
        segment = next_segment(cache, earlier[first : first + PREFILL_ROWS], num_logits=1)
        model.run([segment])
        end_pass(cache, segment)
    return extend(model, cache, tokens[-len(TOKENS) :])


def with_rope(family, **changes):
    return {"rope_parameters": SMALL[family]["rope_parameters"] | changes}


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
        ("granitemoe", 300, {"residual_multiplier": 1.0}),
        ("qwen3_moe", 300, {"norm_topk_prob": False}),
        ("qwen3_5", 1000, {"rms_norm_eps": 0.01}),
        ("qwen3_5_moe", 300, {"num_experts_per_tok": 2}),
        ("gemma4", 512 + 300, {"sliding_window": 1024}),
        ("gemma4_moe", 1024 + 300, {"sliding_window": 2048}),
        ("gpt_oss", 128 + 600, {"sliding_window": 256}),
        ("lfm2", 1000, {"rope_theta": 1e4}),
        ("ministral3", 16384 + 150, {"rope_parameters": UNSCALED_QUERIES}),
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
        ("granitemoe", {"num_experts_per_tok": 2}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("qwen3_5", with_rope("qwen3_5", partial_rotary_factor=1.0)),
        ("qwen3_5_moe", {"num_experts_per_tok": 4}),
        ("gemma4", {"final_logit_softcapping": None}),
        ("gemma4", {"sliding_window": 41}),
        ("gemma4", with_rope("gemma4", full_attention=WHOLE_HEAD)),
        ("gemma4_moe", {"top_k_experts": 2}),
        ("gpt_oss", {"sliding_window": 41}),
        ("lfm2", {"norm_eps": 0.01}),
        ("ministral3", with_rope("ministral3", llama_4_scaling_beta=0)),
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
    ("family", "suffix", "value"),
    [
        ("qwen3_5", "A_log", 3),  # The state would forget each token at once.
        ("qwen3_5", "dt_bias", -3),
        ("qwen3_5_moe", "shared_expert_gate.weight", 0),
        ("gemma4", "layer_scalar", 1),
        ("gemma4", "embed_tokens_per_layer.weight", 0),
        ("gemma4_moe", "router.scale", 1),
        ("gemma4_moe", "per_expert_scale", 1),
        ("gpt_oss", "sinks", -30),
        ("gpt_oss", "router.bias", 0),
        ("gpt_oss", "down_proj_bias", 0),
    ],
)
def test_ignoring_one_tensor_would_not_match_transformers(
    families, tmp_path, family, suffix, value
):
    def fill(tensors):
        for name in tensors:
            if name.endswith(suffix):
                tensors[name][:] = value

    folder = shutil.copytree(families / family, tmp_path / "copy")
    edit_tensors(folder, fill)
    assert relative_error(last_logits(folder, TOKENS), np.load(folder / "logits.npy")) > 0.02


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 2}),
        ("smollm3", {"no_rope_layers": [0, 0, 0]}),  # This model has no positions at all.
        ("smollm3", {"use_sliding_window": False, "layer_types": FIRST_SLIDES}),
        ("smollm3", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
        ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}),
        ("qwen3_moe", {"num_hidden_layers": 3, "mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 30}),
        ("qwen3_5", {"attention_bias": True, "linear_num_value_heads": 6}),
        ("qwen3_5", {"linear_num_value_heads": 2, "linear_conv_kernel_dim": 2}),
        ("qwen3_5", with_rope("qwen3_5", **YARN)),
        ("gemma4", {"attention_k_eq_v": True, "attention_bias": True}),
        ("gemma4", {"use_double_wide_mlp": False, "num_global_key_value_heads": 2}),
        ("gemma4", {"layer_types": None, "num_kv_shared_layers": 0, "rope_parameters": None}),
        ("gemma4_moe", UNIFIED),
        ("lfm2", {"conv_L_cache": 7, "block_ffn_dim_multiplier": 1.3}),
        ("lfm2", {"block_auto_adjust_ff_dim": False, "tie_embedding": False}),
    ],
    ids=str,
)
def test_rarer_settings_match_transformers(tmp_path, family, change):
    folder, config = tmp_path / "model", SMALL[family] | change
    expected = make(folder, config, TOKENS)
    write_json(folder / "config.json", config)  # Saving it filled in the settings that it implies.
    assert relative_error(last_logits(folder, TOKENS), expected) < 0.003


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


@pytest.mark.parametrize(
    "family",
    [
        *("smollm3", "granite", "granitemoe", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"),
        *("gemma4_text", "gemma4_unified_text", "gpt_oss", "lfm2", "ministral3"),
    ],
)
def test_absent_settings_have_the_defaults_of_transformers(family):
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    full = AutoConfig.for_model(family, vocab_size=262144).to_dict()
    bare = {name: full.get(name) for name in ("model_type", "vocab_size", *sizes)}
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
    ("family", "change"),
    [
        *((family, {}) for family in ("qwen3_5", "qwen3_5_moe", "gemma4", "mistral", "ministral3")),
        ("gemma4_moe", {}),  # It sets use_bidirectional_attention to "vision".
        ("gemma4_moe", UNIFIED),
    ],
    ids=str,
)
def test_a_checkpoint_with_other_towers_runs_as_its_text_model(tmp_path, family, change):
    folder = tmp_path / "model"
    expected = make(folder, with_towers(SMALL[family] | change), TOKENS)
    assert any("vis" in name for name in load_file(folder / "model.safetensors"))
    assert relative_error(last_logits(folder, TOKENS), expected) < 0.003


def add_mtp_head(tensors):
    tensors["mtp.fc.weight"] = np.ones((72, 144), np.float32)
    tensors["mtp.layers.0.mlp.experts.0.up_proj.weight"] = np.ones((44, 72), np.float32)


def add_unread_keys_and_values(tensors):
    for module in ("k_proj", "v_proj", "k_norm"):
        name = f"model.layers.{{}}.self_attn.{module}.weight"
        tensors[name.format(4)] = -tensors[name.format(2)]


def fuse_experts(tensors):
    def stack(prefix, module):
        return np.stack([tensors.pop(f"{prefix}.{i}.{module}_proj.weight") for i in range(6)])

    for prefix in [name.split(".0.up_")[0] for name in tensors if "experts.0.up_" in name]:
        tensors[f"{prefix}.gate_up_proj"] = np.hstack([stack(prefix, "gate"), stack(prefix, "up")])
        tensors[f"{prefix}.down_proj"] = stack(prefix, "down")


def name_as_in_memory(tensors):
    for layer in range(2):
        prefix = f"model.layers.{layer}.block_sparse_moe"
        for stored, name in [
            ("input_linear.weight", "experts.gate_up_proj"),
            ("output_linear.weight", "experts.down_proj"),
            ("router.layer.weight", "router.weight"),
        ]:
            tensors[f"{prefix}.{name}"] = tensors.pop(f"{prefix}.{stored}")


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        ("qwen3_5_moe", add_mtp_head),
        ("qwen3_5_moe", fuse_experts),
        ("qwen3_moe", fuse_experts),
        ("gemma4", add_unread_keys_and_values),
        ("granitemoe", name_as_in_memory),
    ],
)
def test_other_ways_of_saving_a_model_give_the_same_logits(families, tmp_path, family, edit):
    folder = shutil.copytree(families / family, tmp_path / "copy")
    names = load_file(folder / "model.safetensors").keys()
    edit_tensors(folder, edit)
    assert load_file(folder / "model.safetensors").keys() != names
    np.testing.assert_array_equal(
        last_logits(folder, TOKENS), last_logits(families / family, TOKENS)
    )


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("2.up_proj", None, r"experts\.2\.up_proj\.weight' is missing"),
        ("2.up_proj", (43, 72), "differ in shape or type"),
        ("5.down_proj", None, r"has the shape \(5, 88, 72\), but its settings imply \(6, 88, 72"),
        ("7.down_proj", (72, 44), r"experts\.7\.down_proj\.weight', which its settings do not use"),
    ],
)
def test_a_missing_misshapen_or_extra_expert_is_refused(families, tmp_path, name, shape, message):
    def edit(tensors):
        tensors.pop(full_name := f"model.layers.1.mlp.experts.{name}.weight", None)
        if shape:
            tensors[full_name] = np.ones(shape, np.float32)

    folder = shutil.copytree(families / "qwen3_moe", tmp_path / "copy")
    edit_tensors(folder, edit)
    with pytest.raises(ForedraftError, match=message):
        load_model(folder)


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
        ("granitemoe", "architectures", ["GraniteMoeSharedForCausalLM"]),
        ("granitemoe", "num_experts_per_tok", 7),
        ("qwen3_moe", "decoder_sparse_step", 0),
        ("qwen3_5", "attn_output_gate", False),
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("qwen3_5", "linear_num_value_heads", 3),
        ("qwen3_5", "layer_types", FIRST_SLIDES),
        ("qwen3_5", "layer_types", ["linear_attention"] * 3),
        ("qwen3_5", "head_dim", 44),  # A quarter of it is odd.
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "num_kv_shared_layers", 3),
        ("gemma4", "vocab_size_per_layer_input", 100),
        ("gemma4", "per_layer_config", {"2": {"head_dim": 40}}),
        ("gemma4_moe", "per_layer_config", {"1": {"sliding_window": 4}}),
        ("gemma4_moe", "layer_types", ["full_attention", "sliding_attention"]),
        ("gpt_oss", "swiglu_limit", 10.0),
        ("gpt_oss", "swiglu_alpha", 1.0),
        ("lfm2", "conv_bias", True),
        ("lfm2", "conv_L_cache", 1),
    ],
)
def test_a_familys_setting_that_is_not_implemented_is_refused(
    families, tmp_path, family, name, value
):
    folder = shutil.copytree(families / family, tmp_path / "copy")
    edit_json(folder / "config.json", **{name: value})
    with pytest.raises(ForedraftError, match=name):
        LLM(folder)
