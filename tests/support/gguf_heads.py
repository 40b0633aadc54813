"""Writes tiny heads as GGUF files in the way of llama.cpp's converter, and compares heads."""

import json
import re
from dataclasses import fields, is_dataclass, replace

import numpy as np
from gguf import GGMLQuantizationType as Kind

from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.heads import built_in_head, read_head
from foredraft._checkpoint.source import open_source
from foredraft._models.attention import AttentionConfig
from support import heads
from support.gguf_conversion import architecture_of, gguf_keys, gguf_tensors
from support.gguf_files import convert, tokenizer_metadata, write


def open_head(path, target):
    """If the two paths are the same, it reads the head inside the target."""
    source = open_source(str(path))
    read = built_in_head if path == target else read_head
    return read(source, read_checkpoint(open_source(str(target))))


def differences(ours, theirs):
    """Names the settings and tensors in which two heads differ by more than float32's rounding."""
    found = [
        field.name
        for field in fields(theirs.config)
        if _comparable(getattr(ours.config, field.name))
        != _comparable(getattr(theirs.config, field.name))
    ]
    if found or list(ours.tensors) != list(theirs.tensors):
        return found or ["tensors"]
    return [
        name
        for name, tensor in theirs.tensors.items()
        if not np.allclose(ours.tensors[name].read_floats(), tensor.read_floats(), atol=1e-6)
    ]


def _comparable(value):
    if isinstance(value, float):
        return float(f"{value:.5g}")
    if isinstance(value, tuple):
        return tuple(map(_comparable, value))
    if isinstance(value, AttentionConfig):
        # Formats spell a rope in different ways, and a layer that shares a cache has no values.
        plain = replace(value, rope=None, values_from_keys=False)
        return _comparable((value.rope_frequencies, *_values(plain)))
    return _comparable(_values(value)) if is_dataclass(value) else value


def _values(record):
    return tuple(getattr(record, field.name) for field in fields(record))


# The converter's names for the tensors that models do not have. The first match wins.
_NAMES = (
    (r"^(midlayer|layers\.0)\.hidden_norm", "blk.0.attn_norm_2"),
    (r"^(hidden|input)_norm", "enc.output_norm"),
    (r"^(pre|post)_projection", r"nextn.\g<0>"),
    (r"^markov_head\.", ""),
    (r"^confidence_head\.proj", "conf_proj"),
    (r"^candidate_selector\.(\w+?)_(codebook|projection\.weight)", r"selector_\1.weight"),
    (r"^layers\.(\d+)\.attention_conv\.base_kernel", r"blk.\1.attn_conv_base"),
    (r"^layers\.(\d+)\.attention_conv\.kernel_projection", r"blk.\1.attn_conv_proj"),
    (r"^layers\.(\d+)\.mlp_conv\.base_kernel", r"blk.\1.ffn_conv_base"),
    (r"^layers\.(\d+)\.mlp_conv\.kernel_projection", r"blk.\1.ffn_conv_proj"),
    (r"^(fc\.|d2t)", r"\g<0>"),
)
_MTP_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}


def convert_head(head, target, path, *, metadata=None):
    """`metadata` replaces keys, which have no prefix. An MTP head is written with no model."""
    target_config, weights = _text_config(target), head.weights()
    if isinstance(head, heads.Mtp):
        architecture = architecture_of(target_config)
        keys, tensors = _mtp(target_config, weights)
    else:
        architecture, config, keys = _describe(head, target_config)
        keys, tensors = gguf_keys(config) | keys, _tensors(config, weights)
    keys = {f"{architecture}.{key}": value for key, value in (keys | (metadata or {})).items()}
    keys |= tokenizer_metadata(target) | {"tokenizer.ggml.mask_token_id": heads.MASK_TOKEN}
    return write(path, architecture, keys, _with_types(tensors))


def convert_with_mtp(head, target, path):
    config = _text_config(target)
    keys, tensors = _mtp(config, head.weights())
    metadata = {f"{architecture_of(config)}.{key}": value for key, value in keys.items()}
    return convert(target, path, metadata=metadata, extra=_with_types(tensors))


def _text_config(folder):
    config = json.loads((folder / "config.json").read_text())
    return config.get("text_config", config)


def _with_types(tensors):
    return {
        name: (values, Kind.I64) if name == "d2t" else (values.astype(np.float32), Kind.F32)
        for name, values in tensors.items()
    }


def _mtp(config, weights):
    last, keys = config["num_hidden_layers"], gguf_keys(config)
    keys |= {"block_count": last + 1, "nextn_predict_layers": 1}
    keys["attention.recurrent_layers"].append(False)
    layer = {
        name.replace("mtp.layers.0.", f"model.layers.{last}."): values
        for name, values in weights.items()
        if name.startswith("mtp.layers.0.")
    }
    tensors = gguf_tensors(config | {"num_hidden_layers": last + 1}, layer)
    for name, renamed in _MTP_NAMES.items():
        values = weights[f"mtp.{name}.weight"]
        tensors[f"blk.{last}.nextn.{renamed}.weight"] = values + ("norm" in name)
    return keys, tensors


def _describe(head, target_config):
    """Returns the architecture, the settings of the layers, and the keys that only heads have."""
    config = head.config()
    if isinstance(head, heads.Assistant):
        count, shared = len(head.layer_types), target_config["per_layer_config"]
        per_layer = {str(count - 1): shared[str(target_config["num_hidden_layers"] - 1)]}
        layers = target_config | config["text_config"] | {"per_layer_config": per_layer}
        keys = {"embedding_length_out": heads.TARGET_HIDDEN, "nextn_predict_layers": count}
        return "gemma4-assistant", layers, keys
    layers, keys = config.get("transformer_layer_config", config), {"target_layers": [*head.taps]}
    if isinstance(head, heads.Eagle3):
        keys |= dict.fromkeys(head.flags, True) | {"target_hidden_size": heads.TARGET_HIDDEN}
        return "eagle3", layers, keys | {"vocab_size": layers["vocab_size"]}
    own = config | config.get("dflash_config", {})
    copied = "block_size conv_kernel_size conv_group_size selector_rank selector_top_k"
    keys |= {key: own.get(key) for key in (*copied.split(), "final_logit_softcapping")}
    keys |= {
        "sample_from_anchor": head.sample_from_anchor if head.variant == "dspark" else None,
        "attention.causal": own.get("is_causal"),
        "attention.sliding_window": head.window,
        "embedding_scale": head.input_embedding_scale,
        "logit_scale": head.output_multiplier,
    }
    if head.window:
        slides = [each == heads.SLIDING for each in head.layer_types]
        keys["attention.sliding_window_pattern"] = slides
    return "dflash", layers, keys


def _tensors(config, weights):
    tensors, usual = {}, {}
    for name, values in weights.items():
        if rule := next((rule for rule in _NAMES if re.match(rule[0], name)), None):
            tensors[re.sub(*rule, name)] = values
        elif name == "lm_head.weight":
            usual[name] = values
        elif not name.startswith(("t2d", "masked_embedding")):
            usual["model." + name.removeprefix("model.").replace("midlayer", "layers.0")] = values
    if "d2t" in tensors:
        tensors["d2t"] = tensors["d2t"] + np.arange(len(tensors["d2t"]))
    return tensors | gguf_tensors(config, usual)
