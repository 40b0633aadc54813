"""Explains why a checkpoint lacks a file, from the names of the files that it does have."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatch

from foredraft._checkpoint.gguf_file import is_gguf_model, parts_of

_MOST_LISTED = 8


def explain_absence(model: str, filename: str, present: Sequence[str], gguf_separator: str) -> str:
    """`gguf_separator` joins the model's name to a GGUF file's, to make a name that loads it."""

    def matching(*patterns: str) -> list[str]:
        return sorted(each for each in present if any(fnmatch(each, p) for p in patterns))

    absence = f"{model} has no {filename}"
    if filename == "tokenizer.json" and matching("tokenizer.model", "vocab.json"):
        return (
            f"{absence}, only a tokenizer in an older format; load that with transformers' "
            "AutoTokenizer, whose save_pretrained() writes the file"
        )
    if filename in present or filename not in ("config.json", "model.safetensors"):
        return absence + (", or it cannot be read" if filename in present else "")
    if matching("model.safetensors", "model.safetensors.index.json"):
        return f"{absence}; copy it from the model that these weights were trained from"
    if shards := matching("model-*.safetensors"):
        return (
            f"{model} has shards, such as {shards[0]}, but not the model.safetensors.index.json "
            "that lists them; copy it from where they came from, or save the model again"
        )
    if matching("adapter_config.json", "adapter_model.*"):
        return (
            f"{model} holds a LoRA adapter, not a whole model; merge it into its base model with "
            "PEFT's merge_and_unload(), and save the result with its tokenizer"
        )
    if choices := gguf_models(present):
        return (
            f"{model} holds GGUF files ({listed(choices)}); name one, as in "
            f"{model.rstrip('/')}{gguf_separator}{choices[0]}"
        )
    if inner := matching("*/config.json"):
        folders = [each.removesuffix("/config.json") for each in inner]
        return f"{absence}, but has checkpoints in its folders ({listed(folders)}); give one"
    if pickles := matching("pytorch_model*.bin", "*.pth", "*.pt"):
        return (
            f"{model} has only pickled weights, such as {pickles[0]}, which can run code and so "
            "are not read; load it with transformers, whose save_pretrained() writes safetensors"
        )
    return (
        f"{absence}; foredraft reads Hugging Face checkpoints with config.json, tokenizer.json "
        "and safetensors weights, and GGUF files by their path or as name:Q4_K_M"
    )


def gguf_models(filenames: Iterable[str]) -> list[str]:
    """Returns the GGUF models among the files. A split one is named by its first part."""
    return sorted({parts_of(each)[0] for each in filenames if is_gguf_model(each)})


def listed(names: Sequence[str]) -> str:
    rest = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {rest} more" if rest > 0 else "")
