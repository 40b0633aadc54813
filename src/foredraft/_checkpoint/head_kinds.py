"""Tells a draft head from a model, and says which kind it is, without reading any weights."""

import re

from foredraft._checkpoint.gguf_file import GgufFile
from foredraft._checkpoint.hf_settings import ConfigDict
from foredraft._checkpoint.safetensors_files import has_safetensors
from foredraft._checkpoint.source import CheckpointSource

_GGUF_KINDS = {"eagle3": "eagle3", "dflash": "dflash", "gemma4-assistant": "assistant"}
_MODEL_TYPES = {
    "gemma4_assistant": "assistant",
    "gemma4_unified_assistant": "assistant",
    "muse_glimmer_assistant": "dflash",
}
# Patterns for the name of the class. The first match wins.
_CLASSES = (
    ("DFlash|DSpark", "dflash"),
    ("PEagle", "peagle"),
    ("Eagle3", "eagle3"),
    (r"Eagle[A-Z]\w*ForCausalLM|ForCausalLMEagle\b", "eagle"),
)
_KEYS = {"dflash_config": "dflash", "medusa_num_heads": "medusa", "draft_vocab_size": "eagle3"}


def head_kind(source: CheckpointSource) -> str | None:
    """Returns None for a model. The kind may be one that foredraft cannot run."""
    if isinstance(source, GgufFile):
        return _gguf_kind(source)
    return _config_kind(source.read_json("config.json"))


def is_head_alone(source: CheckpointSource) -> bool:
    """Whether it is a head with no model. Medusa can be saved together with its target."""
    kind = head_kind(source)
    if kind != "medusa" or isinstance(source, GgufFile):
        return kind is not None
    has_layers = "num_attention_heads" in source.read_json("config.json")
    return not (has_layers and has_safetensors(source))


def _gguf_kind(file: GgufFile) -> str | None:
    architecture = str(file.metadata.get("general.architecture"))
    has_mtp = any(".nextn.eh_proj." in name for name in file.tensors)
    if has_mtp and not any(name.startswith("blk.0.") for name in file.tensors):
        return "mtp"
    return _GGUF_KINDS.get(architecture)


def _config_kind(config: ConfigDict) -> str | None:
    if kind := config.get("speculators_model_type"):
        return "dflash" if kind in ("dspark", "dflash2") else str(kind)
    if kind := _MODEL_TYPES.get(str(config.get("model_type"))):
        return kind
    for pattern, kind in _CLASSES:
        if re.search(pattern, str(config.get("architectures"))):
            return kind
    return next((kind for key, kind in _KEYS.items() if config.get(key) is not None), None)
