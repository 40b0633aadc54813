"""Mistral, and Ministral 3, which scales its queries by their position."""

from dataclasses import replace
from typing import Annotated

from msgspec import Meta

from foredraft._checkpoint.family import Family
from foredraft._checkpoint.hf_settings import ConfigDict, HfSettings
from foredraft._checkpoint.layouts import LLAMA_LAYOUT, text_model_only
from foredraft._models.attention import AttentionConfig, QueryScaling
from foredraft._types.options import Size

_LAYOUT = replace(
    LLAMA_LAYOUT, prepare=lambda stored: LLAMA_LAYOUT.prepare(text_model_only(stored))
)
_Slope = Annotated[float, Meta(ge=0, le=1e3)]

MISTRAL = Family(
    ("MistralForCausalLM",),
    _LAYOUT,
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
)


def _scale_queries(settings: HfSettings, layer: int, attention: AttentionConfig) -> AttentionConfig:
    fields = settings.get("rope_parameters", ConfigDict, {})
    rope = settings.overridden(fields | settings.get("rope_scaling", ConfigDict, {}))
    if not (slope := rope.get("llama_4_scaling_beta", _Slope, 0)):
        return attention
    period = rope.get("original_max_position_embeddings", Size)
    return replace(attention, query_scaling=QueryScaling(slope, period))


MINISTRAL3 = Family(
    ("Ministral3ForCausalLM",),
    _LAYOUT,
    attention=_scale_queries,
    defaults={
        "vocab_size": 131072,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
    },
    default_rope={
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
    other_rope_keys=("llama_4_scaling_beta", "max_position_embeddings"),
)
