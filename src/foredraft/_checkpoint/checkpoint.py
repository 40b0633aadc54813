"""A checkpoint: its config, its defaults for generation, and where its tensors are stored."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from foredraft._checkpoint import gguf_model
from foredraft._checkpoint.files import CheckpointFiles
from foredraft._checkpoint.gguf_file import GgufFile
from foredraft._checkpoint.head_kinds import is_head_alone
from foredraft._checkpoint.hf_config import family_of, parse_config, quantization_of, text_config
from foredraft._checkpoint.layouts import MEDUSA_PREFIX, TensorLayout
from foredraft._checkpoint.quantized import QuantizationConfig, attach_scales
from foredraft._checkpoint.safetensors_files import list_tensors
from foredraft._checkpoint.source import CheckpointSource
from foredraft._checkpoint.tensors import StoredTensors
from foredraft._models.config import ModelConfig
from foredraft._types.errors import ForedraftError, OptionError
from foredraft._types.options import Count, SamplingParams
from foredraft._types.validation import checked


@dataclass(frozen=True)
class Checkpoint:
    name: str
    is_gguf: bool
    config: ModelConfig
    tensors: StoredTensors  # Keyed by the names in ModelConfig.tensors.
    end_tokens: frozenset[int]
    defaults: SamplingParams

    def download(self) -> Path:
        """Downloads the weights unless they are on disk, and returns one of their files."""
        return next(iter(self.tensors.values())).path

    @property
    def location(self) -> Path:
        """Where another process can open the model. Asking for it downloads the weights."""
        path = self.download()
        return path if self.is_gguf else path.parent


def read_checkpoint(source: CheckpointSource) -> Checkpoint:
    """Reads everything but the tensors' values, so it downloads no weights."""
    if is_head_alone(source):
        raise ForedraftError(
            f"{source.name} is a draft head, not a model; pass it as `draft` (--draft), with the "
            "model that it was trained for as the target. A head reads the target's hidden states, "
            "so it cannot run by itself or in an SSD worker"
        )
    if isinstance(source, GgufFile):
        config, stored, layout = gguf_model.read_model(source)
        hf_config = generation = gguf_model.generation_config(source)
    else:
        source.require("config.json")
        hf_config, origin = source.read_json("config.json"), f"config.json of {source.name}"
        layout = family_of(hf_config, origin).layout
        # The weights come before the other settings, because a GGUF repository's config is a stub.
        stored = _stored_tensors(source, layout, quantization_of(hf_config, origin))
        config = parse_config(hf_config, origin)
        hf_config = text_config(hf_config, origin)
        generation = source.read_json("generation_config.json")
    embedding, output = layout.name("embedding"), layout.name("output")
    if output in stored:
        # A tied table can be stored under either name. If both are stored, they are not tied.
        if config.tied_output and embedding not in stored:
            stored[embedding] = stored.pop(output)
        else:
            config = replace(config, tied_output=False)
    return Checkpoint(
        source.name,
        isinstance(source, GgufFile),
        config,
        layout.match(config, stored, source.name),
        _end_tokens(hf_config, source.name) | _end_tokens(generation, source.name),
        _sampling_defaults(generation, config.vocabulary, source.name),
    )


def _stored_tensors(
    source: CheckpointFiles, layout: TensorLayout, quantization: QuantizationConfig | None
) -> StoredTensors:
    listed = list_tensors(source)
    stored = {name: each for name, each in listed.items() if not name.startswith(MEDUSA_PREFIX)}
    try:
        return layout.prepare(attach_scales(stored, quantization) if quantization else stored)
    except ValueError as error:
        raise ForedraftError(f"in {source.name}, {error}") from None


def _end_tokens(hf_config: dict[str, Any], model: str) -> frozenset[int]:
    named = checked(
        f"eos_token_id of {model}", hf_config.get("eos_token_id"), Count | list[Count] | None
    )
    return frozenset([named] if isinstance(named, int) else named or [])


def _sampling_defaults(generation: dict[str, Any], vocabulary: int, model: str) -> SamplingParams:
    temperature = generation.get("temperature")
    if not generation.get("do_sample"):
        temperature = 0.0
    top_k = generation.get("top_k")
    suppressed = checked(
        f"suppress_tokens of {model}", generation.get("suppress_tokens"), list[Count] | None
    )
    banned = {token: -math.inf for token in suppressed or [] if token < vocabulary}
    try:
        return SamplingParams(
            temperature=1.0 if temperature is None else temperature,
            top_k=0 if top_k == -1 else top_k,  # Some configs write -1 for "no limit".
            top_p=generation.get("top_p"),
            min_p=generation.get("min_p"),
            repetition_penalty=generation.get("repetition_penalty"),
            logit_bias=banned or None,
        )
    except OptionError as error:
        raise ForedraftError(f"in the generation settings of {model}, {error}") from None
