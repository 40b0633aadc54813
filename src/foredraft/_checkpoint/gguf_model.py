"""Translates a GGUF file's metadata into the settings of a Hugging Face checkpoint."""

from typing import Any

import numpy as np

from foredraft._checkpoint import encodings
from foredraft._checkpoint.families import FAMILIES, GgufConventions
from foredraft._checkpoint.gguf_file import GgufFile
from foredraft._checkpoint.hf_config import parse_config
from foredraft._checkpoint.hf_settings import ConfigDict
from foredraft._checkpoint.layouts import GGUF_INTERLEAVED_MODULES, GGUF_LAYOUT
from foredraft._checkpoint.tensors import Interleaved, StoredTensor, StoredTensors
from foredraft._models.config import ModelConfig
from foredraft._models.rope import ListedScaling, PositiveFloat
from foredraft._types.errors import ForedraftError
from foredraft._types.options import Count

# These tables map GGUF's keys to the names that Hugging Face's files use.
_SETTINGS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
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
_IGNORED_KEYS = ("vocab_size", "rope.scaling.finetuned")
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_ROPE_DIVISORS = "rope_freqs.weight"
# GGUF has keys for only three end tokens. Like llama.cpp, we recognise the others by their text.
_END_TEXTS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"}


def read_model(file: GgufFile) -> tuple[ModelConfig, StoredTensors]:
    model_type, conventions = _find_family(file)
    prefix = f"{conventions.architecture}."
    keys = {
        key.removeprefix(prefix): value
        for key, value in file.metadata.items()
        if key.startswith(prefix)
    }
    tensors = dict(file.tensors)
    hf_config = _hf_config(keys, tensors) | {"model_type": model_type}
    for key, name in conventions.settings.items():
        hf_config[name] = file.setting(prefix + key, PositiveFloat)
    config = parse_config(hf_config, file.name)
    _refuse_unknown_keys(file.name, keys, conventions, config.head_dim)
    if stored := tensors.pop(_ROPE_DIVISORS, None):
        if hf_config["rope_scaling"] or not (divisors := _read_divisors(stored, config.head_dim)):
            raise ForedraftError(f"{_ROPE_DIVISORS} of {file.name} does not fit its other settings")
        config = parse_config(hf_config, file.name, ListedScaling(divisors))
    if conventions.interleaved_rope:
        for spec in config.tensors.values():
            name = GGUF_LAYOUT.name_of(spec)
            if spec.module in GGUF_INTERLEAVED_MODULES and name in tensors:
                tensors[name] = tensors[name].view_as(Interleaved, head_dim=config.head_dim)
    return config, tensors


def generation_config(file: GgufFile) -> ConfigDict:
    """Returns what the model's generation_config.json would hold."""
    ends = [
        file.setting(f"tokenizer.ggml.{role}_token_id", Count | None)
        for role in ("eos", "eot", "eom")
    ]
    ends += [token for token, text in enumerate(file.tokens) if text in _END_TEXTS]
    config = {name: file.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    return config | {
        "do_sample": config["temperature"] is not None,
        "eos_token_id": [token for token in ends if token is not None],
    }


def _find_family(file: GgufFile) -> tuple[str, GgufConventions]:
    """Returns the family's model_type, and how its GGUF files are written."""
    architecture = file.setting("general.architecture", str)
    known = {
        family.gguf.architecture: (model_type, family.gguf)
        for model_type, family in FAMILIES.items()
        if family.gguf
    }
    if architecture not in known:
        raise ForedraftError(
            f"{file.name} has the architecture {architecture!r:.60}; "
            f"in GGUF, the supported ones are {', '.join(known)}"
        )
    return known[architecture]


def _hf_config(keys: dict[str, Any], tensors: StoredTensors) -> ConfigDict:
    """Translates the keys that all families share into the settings of a config.json."""
    table = tensors.get(GGUF_LAYOUT.name("embedding"))
    scaling = {name: keys[key] for key, name in _SCALING.items() if key in keys}
    if scaling.get("rope_type") == "none" or not scaling.get("factor"):
        scaling = {}
    return {name: keys.get(key) for key, name in _SETTINGS.items()} | {
        "vocab_size": table.shape[0] if table else 1,  # A missing table is reported as such later.
        "tie_word_embeddings": True,  # read_checkpoint undoes this if it finds an output matrix.
        "attention_bias": GGUF_LAYOUT.name("attention_out", 0, is_bias=True) in tensors,
        "mlp_bias": GGUF_LAYOUT.name("up", 0, is_bias=True) in tensors,
        "rope_scaling": {"rope_type": "linear"} | scaling if scaling else None,
    }


def _refuse_unknown_keys(
    origin: str, keys: dict[str, Any], conventions: GgufConventions, head_dim: int
) -> None:
    """A key that is not read must have a value that changes nothing. For most keys that is 0."""
    harmless = {
        "attention.value_length": head_dim,
        "rope.dimension_count": head_dim,
        "attention.causal": True,
        **conventions.supported,
    }
    accepted = {*_SETTINGS, *_SCALING, *_IGNORED_KEYS, *conventions.settings} - harmless.keys()
    for key, value in keys.items():
        if key not in accepted and value != harmless.get(key, 0):
            raise ForedraftError(
                f"{origin} sets {key:.80} to {value!r:.80}, which is not supported"
            )


def _read_divisors(tensor: StoredTensor, head_dim: int) -> tuple[float, ...] | None:
    """Returns None if they are not valid. They are settings, so reading them downloads nothing."""
    if tensor.shape != (head_dim // 2,) or tensor.dtype not in encodings.PLAIN_BYTES:
        return None
    data = np.frombuffer(tensor.file.peek(tensor.offset, tensor.size), np.uint8)
    values = encodings.to_floats(tensor.dtype, data)
    return tuple(values.tolist()) if np.all(values > 0) else None
