"""Llama, and SmolLM3, which leaves rope out of some layers."""

from typing import Annotated

from msgspec import Meta

from foredraft._checkpoint.family import Family
from foredraft._checkpoint.hf_settings import HfSettings
from foredraft._types.options import Size

_ZeroOrOne = Annotated[int, Meta(ge=0, le=1)]

LLAMA = Family(("LlamaForCausalLM", "LLaMAForCausalLM"), supported={"sliding_window": []})


def _smollm3_uses_rope(settings: HfSettings, layer: int) -> bool:
    """Despite its name, no_rope_layers holds 1 for a layer with rope and 0 for one without."""
    one_per_layer = Annotated[list[_ZeroOrOne], Meta(min_length=settings.layers)]
    if flags := settings.get("no_rope_layers", one_per_layer | None):
        return bool(flags[layer])
    return bool((layer + 1) % settings.get("no_rope_layer_interval", Size))


SMOLLM3 = Family(
    ("SmolLM3ForCausalLM",),
    uses_rope=_smollm3_uses_rope,
    slides=lambda settings, layer: (
        settings.flag("use_sliding_window") and not _smollm3_uses_rope(settings, layer)
    ),
    # A layer that layer_types marks as sliding slides even if use_sliding_window is false.
    window=lambda settings: settings.get("sliding_window", Size | None),
    defaults={
        "vocab_size": 128256,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": True,
    },
)
