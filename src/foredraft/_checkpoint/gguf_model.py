"""Translates a GGUF file's metadata into the settings of a Hugging Face checkpoint."""

import re
from dataclasses import replace

from foredraft._checkpoint.gguf_families import GGUF_FAMILIES, GgufFamily
from foredraft._checkpoint.gguf_file import GgufFile
from foredraft._checkpoint.gguf_layouts import GGUF_LAYOUT, with_fused_experts
from foredraft._checkpoint.gguf_settings import ROPE_DIVISORS, GgufSettings
from foredraft._checkpoint.hf_config import parse_config
from foredraft._checkpoint.hf_settings import ConfigDict
from foredraft._checkpoint.layouts import TensorLayout
from foredraft._checkpoint.tensors import Interleaved, StoredTensors
from foredraft._models.attention import AttentionConfig
from foredraft._models.config import LayerConfig, ModelConfig
from foredraft._models.delta_net import DeltaNetConfig
from foredraft._models.rope import ListedScaling
from foredraft._types.errors import ForedraftError
from foredraft._types.options import Count

# These tables map GGUF's keys to the names that Hugging Face's files use.
_SETTINGS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
}
# yarn_attn_factor is left out, and so refused, because it is ambiguous: some converters store
# YaRN's amplitude there, and others a multiplier of the amplitude.
_SCALING = {
    "rope.scale_linear": "factor",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# GGUF has keys for only three end tokens. Like llama.cpp, we recognise the others by their text.
_END_TEXTS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"}


def read_model(file: GgufFile) -> tuple[ModelConfig, StoredTensors, TensorLayout]:
    architecture, family = _find_family(file)
    settings = GgufSettings(file, architecture)
    hf_config: ConfigDict = common_config(settings) | {"model_type": family.model_type}
    hf_config |= family.translate(settings, hf_config)
    config = parse_config(hf_config, file.name)
    settings.expect("attention.causal", True)
    refuse_other_keys(settings, config)
    head_dim = _last_attention(config).head_dim
    if family.like_llama and (scaling := listed_scaling(settings, hf_config, head_dim)):
        config = parse_config(hf_config, file.name, scaling)
    config = replace(config, layer_configs=tuple(map(_with_cyclic_heads, config.layer_configs)))
    tensors = _without_blocks(settings.tensors, range(config.layers, settings.blocks))
    return config, *undo_conversion(family, tensors, config)


def listed_scaling(
    settings: GgufSettings, hf_config: ConfigDict, head_dim: int
) -> ListedScaling | None:
    if ROPE_DIVISORS not in settings.tensors:
        return None
    if hf_config["rope_parameters"]["rope_type"] != "default":
        raise settings.misfit_divisors()
    return ListedScaling(settings.rope_divisors(head_dim // 2))


def undo_conversion(
    family: GgufFamily, stored: StoredTensors, config: ModelConfig
) -> tuple[StoredTensors, TensorLayout]:
    """Returns the tensors in the order and shape that the model declares, and their layout."""
    tensors, head_dim = dict(stored), _last_attention(config).head_dim
    for name, tensor in tensors.items():
        if family.like_llama and re.search(r"\.attn_[qk]\.", name):
            tensors[name] = tensor.view_as(Interleaved, head_dim=head_dim)
        elif name.endswith(".ffn_gate_inp_shexp.weight") and len(tensor.shape) == 1:
            # llama-quantize stores a matrix of one row as a vector.
            tensors[name] = replace(tensor, shape=(1, *tensor.shape))
    is_fused = any(".ffn_gate_up_exps." in name for name in tensors)
    return tensors, with_fused_experts(family.layout) if is_fused else family.layout


def generation_config(file: GgufFile) -> ConfigDict:
    """Returns what the model's generation_config.json would hold."""
    ends = [
        file.setting(f"tokenizer.ggml.{role}_token_id", Count | None)
        for role in ("eos", "eot", "eom")
    ]
    end_texts = _END_TEXTS.union(_find_family(file)[1].end_texts)
    ends += [token for token, text in enumerate(file.tokens) if text in end_texts]
    config = {name: file.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    return config | {
        "do_sample": config["temperature"] is not None,
        "eos_token_id": [token for token in ends if token is not None],
        "suppress_tokens": file.metadata.get("tokenizer.ggml.suppress_tokens"),
    }


def _find_family(file: GgufFile) -> tuple[str, GgufFamily]:
    architecture = file.setting("general.architecture", str)
    if architecture == "clip":
        raise ForedraftError(
            f"{file.name} is an mmproj file, which holds only a model's encoder of images or "
            "audio; give the language model's own GGUF file"
        )
    if architecture not in GGUF_FAMILIES:
        raise ForedraftError(
            f"{file.name} has the architecture {architecture!r:.60}; "
            f"in GGUF, the supported ones are {', '.join(GGUF_FAMILIES)}"
        )
    return architecture, GGUF_FAMILIES[architecture]


def common_config(settings: GgufSettings) -> ConfigDict:
    """Translates the keys that all families share into the settings of a config.json."""
    tensors = settings.tensors
    table = tensors.get(GGUF_LAYOUT.name("embedding"))
    rope = {"rope_type": "linear"}
    rope |= {
        name: value for key, name in _SCALING.items() if (value := settings.get(key)) is not None
    }
    if rope["rope_type"] == "none" or not rope.get("factor"):
        rope = {"rope_type": "default"}
    return {name: settings.get(key) for key, name in _SETTINGS.items()} | {
        "num_hidden_layers": settings.blocks,
        "vocab_size": table.shape[0] if table else 1,  # A missing table is reported as such later.
        "tie_word_embeddings": True,  # read_checkpoint undoes this if it finds an output matrix.
        "attention_bias": any(name.endswith(".attn_output.bias") for name in tensors),
        "mlp_bias": any(name.endswith(".ffn_up.bias") for name in tensors),
        "rope_parameters": rope,
    }


def refuse_other_keys(settings: GgufSettings, config: ModelConfig) -> None:
    """The keys that the config was not made from must have values that change nothing."""
    attention = _last_attention(config)
    head_dim, rope = attention.head_dim, attention.rope
    settings.expect("attention.value_length", head_dim)
    settings.expect("rope.dimension_count", rope.rotated_dims(head_dim) if rope else head_dim)
    settings.get("vocab_size")  # The embedding table's shape decides.
    settings.get("rope.scaling.finetuned")  # It only says how the model was trained.
    settings.refuse_unread()


def _last_attention(config: ModelConfig) -> AttentionConfig:
    """Where heads differ, the common keys describe full attention, which the last layer has."""
    mixers = [layer.mixer for layer in config.layer_configs]
    return [mixer for mixer in mixers if isinstance(mixer, AttentionConfig)][-1]


def _with_cyclic_heads(layer: LayerConfig) -> LayerConfig:
    """The converter reorders a delta net's value heads, so that head j reads key head j % count.

    That cannot be undone, because the output's columns would have to move between quantized blocks.
    """
    mixer = layer.mixer
    if isinstance(mixer, DeltaNetConfig) and mixer.heads.value_heads > mixer.heads.key_heads:
        return replace(layer, mixer=replace(mixer, heads=mixer.heads._replace(cyclic_heads=True)))
    return layer


def _without_blocks(tensors: StoredTensors, blocks: range) -> StoredTensors:
    prefixes = tuple(map(GGUF_LAYOUT.layer_prefix.format, blocks))
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(prefixes)}
