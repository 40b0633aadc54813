"""A checkpoint: its description, its defaults for generation, and where its weights lie."""

from dataclasses import dataclass, replace
from typing import Any

from foredraft._errors import ForedraftError, OptionError
from foredraft._model.description import Description, describe
from foredraft._model.source import Source
from foredraft._model.tensors import ELEMENT_BYTES, StoredTensor, list_tensors
from foredraft._options import Count, SamplingParams, checked


@dataclass(frozen=True)
class Checkpoint:
    name: str
    description: Description
    tensors: dict[str, StoredTensor]  # By the names in Description.tensors.
    end_tokens: frozenset[int]
    defaults: SamplingParams


def read_checkpoint(source: Source) -> Checkpoint:
    """Reads all but the weights' values. An unsupported model is refused before they download."""
    source.require("config.json")
    config = source.read_json("config.json")
    description = describe(config, source.name)
    generation = source.read_json("generation_config.json")
    stored = list_tensors(source)
    if "lm_head.weight" in stored:
        if description.tied_output and "model.embed_tokens.weight" not in stored:
            stored["model.embed_tokens.weight"] = stored.pop("lm_head.weight")
        else:
            description = replace(description, tied_output=False)
    return Checkpoint(
        source.name,
        description,
        _match_tensors(description, stored, source.name),
        _end_tokens(config, source.name) | _end_tokens(generation, source.name),
        _sampling_defaults(generation, source.name),
    )


def _match_tensors(
    description: Description, stored: dict[str, StoredTensor], model: str
) -> dict[str, StoredTensor]:
    # Old checkpoints save rotary's frequencies, which follow from the config.
    unused = {name: tensor for name, tensor in stored.items() if not name.endswith(".inv_freq")}
    matched = {}
    for name, stored_name, shape in description.tensors():
        if stored_name not in unused:
            raise ForedraftError(f"{model} lacks the tensor {stored_name}")
        tensor = matched[name] = unused.pop(stored_name)
        if tensor.shape != shape:
            raise ForedraftError(
                f"{stored_name} of {model} has the shape {tensor.shape}, "
                f"but config.json implies {shape}"
            )
        if tensor.dtype not in ELEMENT_BYTES:
            raise ForedraftError(
                f"{stored_name} of {model} is stored as {tensor.dtype}; "
                f"the supported types are {', '.join(ELEMENT_BYTES)}"
            )
    if unused:
        raise ForedraftError(
            f"{model} has the tensor {min(unused)}, which config.json does not use"
        )
    return matched


def _end_tokens(config: dict[str, Any], model: str) -> frozenset[int]:
    named = checked(
        f"eos_token_id of {model}", config.get("eos_token_id"), Count | list[Count] | None
    )
    return frozenset([named] if isinstance(named, int) else named or [])


def _sampling_defaults(generation: dict[str, Any], model: str) -> SamplingParams:
    temperature = generation.get("temperature")
    if not generation.get("do_sample"):
        temperature = 0.0
    top_k = generation.get("top_k")
    try:
        return SamplingParams(
            temperature=1.0 if temperature is None else temperature,
            top_k=0 if top_k == -1 else top_k,  # How some servers spell "no limit".
            top_p=generation.get("top_p"),
            min_p=generation.get("min_p"),
            repetition_penalty=generation.get("repetition_penalty"),
        )
    except OptionError as error:
        raise ForedraftError(f"in generation_config.json of {model}, {error}") from None
