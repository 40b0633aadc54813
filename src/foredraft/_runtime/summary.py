"""Says in one line what an engine has chosen, and what would make it faster."""

from foredraft._backends.backend import hardware_name, weight_format
from foredraft._backends.placement import HeadSpec, Placement
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._runtime.budget import MemoryBudget
from foredraft._runtime.config import EngineConfig
from foredraft._runtime.drafts import DraftConfig

_FLOAT_FORMATS = ("f32", "f16", "bf16")


def summarise(config: EngineConfig, budget: MemoryBudget, max_context: int) -> str:
    placement = config.placement
    memory = f"up to {budget.total / 1e9:.1f} GB of {'' if placement.is_cpu else 'host '}memory"
    if placement.is_cpu:
        memory += f" under full load, {budget.parts['weights'] / 1e9:.1f} GB of it weights"
    line = (
        f"Ready: {describe_model(config.target, placement, config.threads)}; "
        f"{_drafting(config)}; a context of {max_context} tokens; {memory}."
    )
    if faster := _faster_choice(placement, weight_format(config.target, placement)):
        line += f" Faster: {faster}."
    return line


def describe_model(checkpoint: Checkpoint, placement: Placement, threads: int) -> str:
    weights, hardware = weight_format(checkpoint, placement), hardware_name(placement)
    if placement.is_cpu:
        hardware += f", {threads} thread{'s' * (threads != 1)}"
    return f"{weights} weights on {', '.join(placement.devices)} ({hardware})"


def _drafting(config: EngineConfig) -> str:
    match config.draft:
        case HeadSpec() as head:
            return f"drafting with the {head.config.title} in {head.checkpoint.name}"
        case DraftConfig(checkpoint, placement, is_cross_tokenizer=is_cross_tokenizer):
            text = f"drafting with {checkpoint.name}"
            if is_cross_tokenizer:
                text += " (another tokenizer)"
            if str(placement) != str(config.placement):
                text += f" on {placement}"
            return f"{text} by SSD" if config.method == "ssd" else text
        case str(address):
            return f"drafting with the worker at {address}"
    return "no drafting" if config.method == "off" else "drafting by lookup, with no draft model"


def _faster_choice(placement: Placement, weights: str) -> str | None:
    if placement.backend == "torch" and placement.devices == ("cpu",):
        return "--backend native, without --dtype" if placement.dtype else "--backend native"
    if placement.can_quantize and weights in _FLOAT_FORMATS:
        return "--quantize int8, which rounds the weights and may change the text"
    return None
