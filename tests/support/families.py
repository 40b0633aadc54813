"""Tiny models of every family, made by transformers itself.

As a program, this writes them to a folder, for tests that run where transformers does not.
"""

import math
import random
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from support.checkpoints import EOS, VOCABULARY, write_json, write_tokenizer

TOKENS = random.Random(0).choices(range(VOCABULARY), k=150)

_IDS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": EOS, "pad_token_id": None}
_SIZES = _IDS | {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_TRAINED = "original_max_position_embeddings"
_GEMMA = _SIZES | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 6,
    "head_dim": 20,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 28,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "sliding_window": 1024,
    "sliding_window_pattern": 6,
}
_QWEN3_5 = _SIZES | {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "head_dim": 40,
    "attn_output_gate": True,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "max_position_embeddings": 262144,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 2, 1],
    },
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA4 = _SIZES | {
    "model_type": "gemma4_text",
    "head_dim": 20,
    "global_head_dim": 40,
    "pad_token_id": 0,
    "hidden_activation": "gelu_pytorch_tanh",
    "final_logit_softcapping": 30.0,
    "rope_parameters": {
        _SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        _FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}
_GRANITE = _SIZES | {
    "model_type": "granite",
    "max_position_embeddings": 131072,
    "rope_theta": 1e7,
    "tie_word_embeddings": True,
    "embedding_multiplier": 12.0,
    "attention_multiplier": 0.015625,
    "residual_multiplier": 0.22,
    "logits_scaling": 8.0,
}
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 44}
_LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 3, "intermediate_size": 44}
_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    _TRAINED: 16384,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}
_GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, _TRAINED: 4096, "truncate": False}

# The settings of each family's released checkpoints, in their own spelling, at tiny sizes.
RELEASED = {
    "llama2": _SIZES
    | {"model_type": "llama", "max_position_embeddings": 4096, "rope_scaling": None},
    "llama3": _SIZES
    | {
        "model_type": "llama",
        "max_position_embeddings": 131072,
        "rope_theta": 5e5,
        "rope_scaling": _LLAMA3 | {_TRAINED: 8192},
        "tie_word_embeddings": True,
    },
    "qwen2": _SIZES
    | {
        "model_type": "qwen2",
        "max_position_embeddings": 32768,
        "rope_theta": 1e6,
        "rope_scaling": {"type": "yarn", "factor": 4.0, _TRAINED: 32768},
        "sliding_window": 131072,
        "use_sliding_window": False,
    },
    "qwen3": _SIZES
    | {"model_type": "qwen3", "head_dim": 44, "max_position_embeddings": 40960, "rope_theta": 1e6},
    "mistral": _SIZES
    | {"model_type": "mistral", "max_position_embeddings": 32768, "sliding_window": 4096},
    "gemma3": _GEMMA,
    "gpt2": _IDS | {"model_type": "gpt2", "n_embd": 66, "n_head": 6, "n_layer": 2},
    "smollm3": _SIZES
    | {
        "model_type": "smollm3",
        "num_hidden_layers": 4,
        "no_rope_layers": [1, 1, 1, 0],
        "max_position_embeddings": 65536,
        "rope_theta": 5e6,
        "rope_scaling": None,
    },
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _LOCAL_EXPERTS | {"model_type": "granitemoe", "rope_theta": 1.5e6},
    "qwen3_moe": _SIZES
    | _EXPERTS
    | {
        "model_type": "qwen3_moe",
        "head_dim": 44,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    },
    "qwen3_5": _QWEN3_5 | {"tie_word_embeddings": True},
    "qwen3_5_moe": _QWEN3_5
    | _EXPERTS
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 52},
    "gemma4": _GEMMA4  # As E2B.
    | {
        "num_hidden_layers": 5,
        "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL],
        "sliding_window": 512,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 12,
        "vocab_size_per_layer_input": VOCABULARY,
    },
    "gemma4_moe": _GEMMA4  # As 26B-A4B.
    | {
        "layer_types": [_SLIDING, _FULL],
        "sliding_window": 1024,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "use_bidirectional_attention": "vision",
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 3,
        "moe_intermediate_size": 44,
    },
    "gpt_oss": _SIZES
    | _LOCAL_EXPERTS
    | {
        "model_type": "gpt_oss",
        "head_dim": 20,
        "layer_types": [_SLIDING, _FULL],
        "sliding_window": 128,
        "rope_theta": 150000,
        "rope_scaling": _GPT_OSS_ROPE,
        "swiglu_limit": 7.0,
    },
    "lfm2": _SIZES
    | {
        "model_type": "lfm2",
        "num_hidden_layers": 3,
        "full_attn_idxs": [1],
        "conv_L_cache": 3,
        "conv_bias": False,
        "block_ff_dim": 140,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 20,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
    "ministral3": _SIZES
    | {"model_type": "ministral3", "head_dim": 32, "rope_parameters": _MINISTRAL_ROPE},
}

# With the released multipliers, random layers would hardly change the embeddings.
_MULTIPLIERS = {
    "embedding_multiplier": 2.5,
    "attention_multiplier": 0.11,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.3,
}
# SMALL changes them so that a short text passes every threshold and window, and adds rare settings.
_CHANGES = {
    "llama2": {"attention_bias": True, "mlp_bias": True},
    "llama3": {"rope_scaling": _LLAMA3 | {_TRAINED: 64}},
    "qwen2": {
        "rope_scaling": {"type": "yarn", "factor": 4.0, _TRAINED: 64, "beta_fast": 4},
        "use_sliding_window": True,
        "sliding_window": 50,
        "max_window_layers": 1,
    },
    "mistral": {"sliding_window": 40},
    "gemma3": {"num_hidden_layers": 3, "sliding_window_pattern": 2, "sliding_window": 3},
    "smollm3": {
        "num_hidden_layers": 3,
        "no_rope_layers": [0, 1, 1],
        "rope_scaling": {"type": "yarn", "factor": 2.0, _TRAINED: 64},
        "use_sliding_window": True,
        "sliding_window": 45,
    },
    "granite": _MULTIPLIERS,
    "granitemoe": _MULTIPLIERS,
    "qwen3_moe": {"norm_topk_prob": False, "mlp_only_layers": [0]},
    "qwen3_5": {"num_hidden_layers": 3, "full_attention_interval": 2},  # The last is recurrent.
    "qwen3_5_moe": {"num_hidden_layers": 2, "full_attention_interval": 2},
    "gemma4": {"sliding_window": 40, "final_logit_softcapping": 3.0},
    "gemma4_moe": {"sliding_window": 37},
    "gpt_oss": {"sliding_window": 40, "rope_scaling": _GPT_OSS_ROPE | {_TRAINED: 64}},
    "ministral3": {
        "max_position_embeddings": 1024,
        "rope_parameters": _MINISTRAL_ROPE | {_TRAINED: 64, "llama_4_scaling_beta": 0.4},
    },
}
SMALL = {name: config | _CHANGES.get(name, {}) for name, config in RELEASED.items()}


_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
_QWEN_TOWER = {"vision_config": _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 72}}
_PIXTRAL = {"vision_config": _TOWER | _HEADS | {"model_type": "pixtral"}}
_EMBEDDER = {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4, "patch_size": 2}
_WRAPPERS = {
    "qwen3_5_text": {"model_type": "qwen3_5"} | _QWEN_TOWER,
    "qwen3_5_moe_text": {"model_type": "qwen3_5_moe"} | _QWEN_TOWER,
    "gemma4_text": {
        "model_type": "gemma4",
        "vision_config": _TOWER | _HEADS | {"position_embedding_size": 4},
        "audio_config": _TOWER | {"num_attention_heads": 2, "output_proj_dims": 16},
    },
    "gemma4_unified_text": {
        "model_type": "gemma4_unified",
        "vision_config": _EMBEDDER,
        "audio_config": {"audio_embed_dim": 16},
    },
    "mistral": {"model_type": "mistral3"} | _PIXTRAL,
    "ministral3": {"model_type": "mistral3"} | _PIXTRAL,
}


def with_towers(config):
    """Nests a text model's config in that of a model which also reads images, as published."""
    tied = config.get("tie_word_embeddings", config["model_type"].startswith("gemma"))
    return _WRAPPERS[config["model_type"]] | {"text_config": config, "tie_word_embeddings": tied}


def make(folder, config, tokens, noise=0.0):
    """Saves a random model with transformers, and returns its logits for the last tokens.

    With `noise`, the model mostly agrees with the one without, so it can serve as its draft.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    from foredraft._backends.torch.arithmetic import warm_up_vector_math

    warm_up_vector_math()
    folder.mkdir(parents=True)
    write_json(folder / "config.json", config)
    auto = AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM
    model = auto.from_config(AutoConfig.from_pretrained(folder)).eval()
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        scalars = [each for each in model.named_buffers() if each[0].endswith("layer_scalar")]
        changes = []
        for name, weight in [*model.named_parameters(), *scalars]:
            values, change = torch.randn(2, *weight.shape, generator=generator)
            noisy = _random_weight(name, weight, values + noise * change, config)
            weight.copy_(_random_weight(name, weight, values, config))
            changes.append((weight, noisy - weight))
        _remove_routing_ties(model, torch.tensor([TOKENS if noise else tokens]))
        for weight, change in changes:
            weight += change
        model.save_pretrained(folder)
        write_tokenizer(folder)
        return model(torch.tensor([tokens]), logits_to_keep=len(TOKENS)).logits[0].numpy()


def _random_weight(name, initial, values, config):
    """Scales standard normal `values` so that the tensor has a clear effect on the logits."""
    if name.endswith("A_log"):  # A state then lasts for tens of tokens.
        return values / 2 - 3.5
    if name.endswith("sinks"):  # They must compete with sharp attention.
        return values + 5
    if name.endswith(("conv1d.weight", "conv.conv.weight")):
        return values / 2
    if name.endswith("gate_up_proj_bias"):  # Some of gpt-oss's activations then reach their limit.
        return values * 3
    if name.endswith(("q_norm.weight", "k_norm.weight")) and "gemma4" in config["model_type"]:
        return 0.6 + values / 8  # Gemma 4 leaves the scale of attention to these.
    if initial.dim() == 1:
        return initial + values / 5
    # Sharp attention makes positions matter, however long the text.
    is_sharp = any(part in name for part in ("q_proj", "k_proj", "c_attn"))
    return values * (2 if is_sharp else 1) / 72**0.5


def _remove_routing_ties(model, tokens):
    """Nudges each router until no token's last chosen expert is close to the next best one.

    Otherwise a rounding error could pick another expert, and a comparison would depend on luck.
    """
    config = model.config.get_text_config()
    top_k = getattr(config, "top_k_experts", None) or getattr(config, "num_experts_per_tok", None)

    def nudge(router, inputs):
        x = inputs[0].flatten(0, -2)
        bias = 0 if getattr(router, "bias", None) is None else router.bias
        margin = min(0.03, 6 / len(x)) * (x @ router.weight.T).std()  # Long texts leave less room.
        for _ in range(5000):
            logits, experts = (x @ router.weight.T + bias).topk(top_k + 1)
            gap, row = (logits[:, -2] - logits[:, -1]).min(0)
            if gap > margin:
                return
            router.weight[experts[row, -2]] += 2 * margin * x[row] / x[row].square().sum()
        raise AssertionError("the router still has a near tie")

    hooks = [
        module.register_forward_pre_hook(nudge)
        for name, module in model.named_modules()
        if name.endswith(("router", "router.proj", "mlp.gate"))
        and hasattr(module, "weight")
        and len(module.weight) > top_k
    ]
    if hooks:
        model(tokens, logits_to_keep=1)
    for hook in hooks:
        hook.remove()


def keeping_large_drafts():
    """These drafts are as large as their targets, so `auto` would otherwise run without them."""
    return mock.patch("foredraft._runtime.drafts._LARGEST_USEFUL_DRAFT", math.inf)


def write_small(root):
    """Writes each family to root/NAME with its logits, and a draft for it to root/drafts/NAME."""
    for name, config in SMALL.items():
        logits = make(root / name, config, TOKENS)
        np.save(root / name / "logits.npy", logits)
        make(root / "drafts" / name, config, TOKENS[:1], noise=0.1)
    return root


if __name__ == "__main__":
    write_small(Path(sys.argv[1]))
