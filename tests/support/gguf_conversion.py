"""The keys and tensors that llama.cpp's converter writes for a checkpoint's text model."""

import re

import gguf
import numpy as np

_ARCHITECTURES = {"gpt_oss": "gpt-oss", "ministral3": "mistral3"}
# The converter reorders the query and key rows of every model whose class derives from Llama's.
_LIKE_LLAMA = ("llama", "smollm3", "granite", "granitemoe", "mistral3")
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_ROPE_KEYS = {
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
    "rope.scaling.type": "rope_type",
}


def architecture_of(config):
    model_type = config["model_type"]
    return _ARCHITECTURES.get(model_type, model_type.removesuffix("_text").replace("_", ""))


def gguf_keys(config):
    """The keys have no prefix."""
    architecture, head_dim = architecture_of(config), _head_dim(config)
    keys = {
        key: config[name]
        for key, names in _KEYS.items()
        for name in names.split()
        if name in config
    }
    keys |= {"attention.key_length": head_dim, "attention.value_length": head_dim}
    ropes = config.get("rope_parameters", config)
    rope, types = ropes.get("full_attention", ropes), config.get("layer_types")
    keys["rope.freq_base"] = float(rope["rope_theta"])
    if rope.get("rope_type") in ("linear", "yarn"):
        keys |= {key: rope.get(name) for key, name in _ROPE_KEYS.items()}
    if architecture in ("gemma3", "gemma4", "gpt-oss"):
        keys["attention.sliding_window"] = config["sliding_window"]
        keys["rope.freq_base_swa"] = ropes.get("sliding_attention", {}).get("rope_theta")
    if architecture == "gpt-oss":
        keys["expert_feed_forward_length"] = config["intermediate_size"]
    if architecture == "gemma4":
        keys |= _gemma4_keys(config)
    if architecture == "lfm2":
        size = 2 * config["intermediate_size"] // 3
        keys["feed_forward_length"] = size + -size % config["block_multiple_of"]
        keys["attention.head_count_kv"] = [
            config["num_key_value_heads"] * (each != "conv") for each in types
        ]
    if architecture.startswith("qwen35"):
        keys["ssm.inner_size"] = config["linear_value_head_dim"] * keys["ssm.time_step_rank"]
        keys["attention.recurrent_layers"] = [each == "linear_attention" for each in types]
        keys["rope.dimension_count"] = int(head_dim * rope["partial_rotary_factor"])
        keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    return keys


def _head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _full_layer(config):
    """The settings of Gemma 4's layers with full attention."""
    return config | config["per_layer_config"][str(config["num_hidden_layers"] - 1)]


def _gemma4_keys(config):
    slides = [each == "sliding_attention" for each in config["layer_types"]]
    full, size = _full_layer(config), config["intermediate_size"]
    wide = config["num_kv_shared_layers"] * config["use_double_wide_mlp"]
    keys = {
        "attention.sliding_window_pattern": slides,
        "attention.head_count_kv": [(config if s else full)["num_key_value_heads"] for s in slides],
        "feed_forward_length": [size] * (len(slides) - wide) + [2 * size] * wide if wide else size,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        keys |= {key: full["head_dim"], f"{key}_swa": config["head_dim"]}
    return keys


def gguf_tensors(config, stored):
    """`stored` has the names of the checkpoint's files. The gguf package knows GGUF's."""
    architecture = architecture_of(config)
    [arch] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names, tensors = gguf.get_tensor_name_map(arch, config["num_hidden_layers"]), {}
    for name, values in _with_gguf_experts(architecture, stored).items():
        values = _gguf_values(config, name, values.astype(np.float32))
        name = re.sub(r"(sinks|layer_scalar)$", r"\1.weight", name)
        name = name.replace(".dt_bias", ".dt_proj.bias")
        name = name.replace("router.scale", "router.proj.scale")
        name = name.replace("router.per_expert_scale", "experts.down_proj.scale")
        tensors[names.get_name(name, (".weight", ".bias", ".scale"))] = values
    if architecture == "gemma4":
        pairs = _full_layer(config)["head_dim"] // 2
        tensors["rope_freqs.weight"] = np.where(np.arange(pairs) < pairs // 4, 1, 1e30)
    return tensors


def _gguf_values(config, name, values):
    architecture = architecture_of(config)
    if architecture in _LIKE_LLAMA and ("q_proj" in name or "k_proj" in name):
        return _swap(values, 0, (-1, 2, _head_dim(config) // 2), 1, 2)
    is_stored_minus_one = architecture.startswith(("gemma3", "qwen35"))
    if is_stored_minus_one and name.endswith("norm.weight") and "linear_attn" not in name:
        return values + 1
    if name.endswith(("conv1d.weight", "conv.conv.weight")):
        values = values[:, 0]
    if name.endswith("A_log"):
        values = -np.exp(values)
    if ".linear_attn." not in name or name.endswith("norm.weight"):
        return values
    # The value heads of each key head are dealt out, so that head j belongs to key head j % count.
    key_heads = config["linear_num_key_heads"]
    heads = key_heads, config["linear_num_value_heads"] // key_heads, -1
    if "out_proj" in name:
        return _swap(values, 1, heads, 0, 1)
    keys = 2 * key_heads * config["linear_key_head_dim"] * ("qkv" in name or "conv1d" in name)
    return np.concatenate([values[:keys], _swap(values[keys:], 0, heads, 0, 1)])


def _swap(values, axis, shape, first, second):
    """Reorders `axis` by viewing it as `shape`, and swapping two axes of that."""
    order = np.arange(values.shape[axis]).reshape(shape).swapaxes(first, second)
    return values.take(order.ravel(), axis)


def _with_gguf_experts(architecture, stored):
    """Gives each layer's experts one tensor for each matrix. Gemma 4's gate and up stay fused."""
    tensors = {}
    for name, values in stored.items():
        layer = ".".join(name.split(".")[:3])
        gate, up = (f"{layer}.mlp.experts.{each}_proj" for each in ("gate", "up"))
        if match := re.fullmatch(r"(.+\.experts)\.(\d+)(\..+)", name):
            prefix, index, suffix = match.groups()
            if index == "0":
                count = sum(each.startswith(prefix) and each.endswith(suffix) for each in stored)
                matrices = [stored[f"{prefix}.{each}{suffix}"] for each in range(count)]
                tensors[prefix + suffix] = np.stack(matrices)
        elif "input_linear" in name:
            tensors[f"{gate}.weight"], tensors[f"{up}.weight"] = np.split(values, 2, 1)
        elif architecture == "gpt-oss" and ".experts." in name:
            suffix = ".bias" if name.endswith("_bias") else ".weight"
            values = values if suffix == ".bias" else values.swapaxes(1, 2)
            if "gate_up" in name:
                tensors[gate + suffix], tensors[up + suffix] = values[:, ::2], values[:, 1::2]
            else:
                tensors[name.removesuffix("_bias") + suffix] = values
        else:
            tensors[f"{name}.weight" if name.endswith("_proj") else name] = values
    return tensors
