"""Gemma 3, and Gemma 4 in all its forms."""

from dataclasses import replace
from typing import Annotated, Literal

from msgspec import Meta

from foredraft._checkpoint.family import Family
from foredraft._checkpoint.hf_settings import ConfigDict, HfSettings
from foredraft._checkpoint.layouts import LLAMA_LAYOUT, fused_experts, join_experts, text_model_only
from foredraft._checkpoint.tensors import PlusOne, StoredTensors
from foredraft._models.attention import AttentionConfig
from foredraft._models.experts import MlpWithExpertsConfig
from foredraft._models.layer_inputs import LayerInputsConfig
from foredraft._models.mlp import MlpConfig
from foredraft._models.rope import PositiveFloat
from foredraft._types.options import Count

_LayerIndex = Annotated[str, Meta(pattern=r"^[0-9]{1,4}$")]
_PerLayerConfig = dict[_LayerIndex, dict[Literal["head_dim", "num_key_value_heads"], int]]


def _prepare_gemma3(stored: StoredTensors) -> StoredTensors:
    return {
        name: tensor.view_as(PlusOne) if name.endswith("norm.weight") else tensor
        for name, tensor in text_model_only(stored).items()
    }


_MODULES = {
    **LLAMA_LAYOUT.modules,
    "mixer_post_norm": "post_attention_layernorm",
    "feed_forward_norm": "pre_feedforward_layernorm",
    "feed_forward_post_norm": "post_feedforward_layernorm",
}
_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}

GEMMA3 = Family(
    ("Gemma3ForCausalLM",),
    replace(LLAMA_LAYOUT, modules=_MODULES, prepare=_prepare_gemma3),
    overflows_float16=True,
    activation="gelu",
    qk_norm=True,
    post_norms=True,
    slides=lambda settings, layer: (
        (layer + 1) % max(settings.get("sliding_window_pattern", Count), 1) > 0
    ),
    embedding_scale=lambda settings: settings.hidden_size**0.5,
    attention_scale=lambda settings: (
        settings.factor("query_pre_attn_scalar", settings.head_dim) ** -0.5
    ),
    aliases={"hidden_act": "hidden_activation"},
    defaults={
        **_DEFAULTS,
        "vocab_size": 262208,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    },
    supported={
        "attn_logit_softcapping": [],
        "final_logit_softcapping": [],
        "use_bidirectional_attention": [False],
    },
)

_GEMMA4_LAYOUT = replace(
    LLAMA_LAYOUT,
    modules={
        **_MODULES,
        "layer_embedding": "model.embed_tokens_per_layer",
        "layer_projection": "model.per_layer_model_projection",
        "layer_projection_norm": "model.per_layer_projection_norm",
        "layer_input_gate": "per_layer_input_gate",
        "layer_input_out": "per_layer_projection",
        "layer_input_post_norm": "post_per_layer_input_norm",
        "mlp_post_norm": "post_feedforward_layernorm_1",
        "experts_norm": "pre_feedforward_layernorm_2",
        "experts_post_norm": "post_feedforward_layernorm_2",
        "router": "router.proj",
    },
    prepare=lambda stored: join_experts(text_model_only(stored)),
    bare_names={
        "output_scale": "layer_scalar",
        "router_norm": "router.scale",
        "expert_scales": "router.per_expert_scale",
        **fused_experts("experts"),
    },
)


def _is_full(settings: HfSettings, layer: int) -> bool:
    return settings.layer_types[layer] == "full_attention"


def _kv_source(settings: HfSettings, layer: int) -> int | None:
    """The last layers read the KV cache of the last layer of their type that has its own."""
    unshared = max(settings.layers - settings.get("num_kv_shared_layers", Count, 0), 0)
    if layer < unshared:
        return None
    types = settings.layer_types
    if not (sources := [each for each in range(unshared) if types[each] == types[layer]]):
        raise settings.error(f"num_kv_shared_layers leaves layer {layer} no KV cache to read")
    return sources[-1]


def _heads(settings: HfSettings, layer: int) -> ConfigDict:
    """Current configs list the layers whose heads differ. Old ones have global_ settings."""
    if "per_layer_config" in settings.values:
        listed: dict[str, ConfigDict] = settings.get("per_layer_config", _PerLayerConfig, {})
        return {int(index): heads for index, heads in listed.items()}.get(layer, {})
    if not _is_full(settings, layer):
        return {}
    heads = {"head_dim": settings.dimension("global_head_dim")}
    if settings.flag("attention_k_eq_v") and settings.values.get("num_global_key_value_heads"):
        heads["num_key_value_heads"] = settings.dimension("num_global_key_value_heads")
    return heads


def _layer_settings(settings: HfSettings, layer: int) -> ConfigDict:
    if layer == settings.layers - 1 and not _is_full(settings, layer):
        raise settings.error("layer_types must end with full_attention")
    own, source = _heads(settings, layer), _kv_source(settings, layer)
    if source is not None and own != _heads(settings, source):
        raise settings.error(
            f"per_layer_config gives other heads to layer {layer} than to layer {source}, "
            "whose KV cache it reads"
        )
    if source is not None and settings.flag("use_double_wide_mlp"):
        return own | {"intermediate_size": 2 * settings.dimension("intermediate_size")}
    return own


def _attention(settings: HfSettings, layer: int, attention: AttentionConfig) -> AttentionConfig:
    return replace(
        attention,
        value_norm_epsilon=settings.rms_norm.epsilon,
        values_from_keys=settings.flag("attention_k_eq_v") and _is_full(settings, layer),
        kv_source=_kv_source(settings, layer),
    )


def _mlp_with_experts(settings: HfSettings, layer: int) -> MlpWithExpertsConfig | None:
    if not settings.flag("enable_moe_block"):
        return None
    return MlpWithExpertsConfig(
        MlpConfig(settings.dimension("intermediate_size"), "gelu"),
        replace(settings.experts("moe_intermediate_size"), activation="gelu", scaled=True),
        settings.rms_norm,
        router_scale=settings.hidden_size**-0.5,
    )


def _layer_inputs(settings: HfSettings) -> LayerInputsConfig | None:
    if not settings.get("hidden_size_per_layer_input", Count, 0):
        return None
    if settings.dimension("vocab_size_per_layer_input") != settings.dimension("vocab_size"):
        raise settings.error("vocab_size_per_layer_input differs from vocab_size")
    size = settings.dimension("hidden_size_per_layer_input")
    return LayerInputsConfig(size, "gelu", settings.rms_norm)


GEMMA4 = Family(
    ("Gemma4ForCausalLM",),
    _GEMMA4_LAYOUT,
    overflows_float16=True,
    activation="gelu",
    qk_norm=True,
    post_norms=True,
    output_scale=True,
    layer_inputs=_layer_inputs,
    slides=lambda settings, layer: (layer + 1) % 6 > 0 and layer + 1 < settings.layers,
    layer_settings=_layer_settings,
    attention=_attention,
    feed_forward=_mlp_with_experts,
    embedding_scale=GEMMA3.embedding_scale,
    attention_scale=lambda settings: 1.0,
    logit_cap=lambda settings: settings.get("final_logit_softcapping", PositiveFloat | None),
    aliases={**GEMMA3.aliases, "num_experts_per_tok": "top_k_experts"},
    defaults={
        **_DEFAULTS,
        "vocab_size": 262144,
        "global_head_dim": 512,
        "sliding_window": 512,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
    },
    supported={
        # With "vision", only the tokens of one image see each other. Text stays causal.
        "use_bidirectional_attention": ["vision"],
        "attn_logit_softcapping": [],
        "rope_scaling": [],
    },
    default_rope={
        "sliding_attention": {"rope_type": "default"},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    },
)
GEMMA4_UNIFIED = replace(
    GEMMA4,
    architectures=("Gemma4UnifiedForCausalLM",),
    defaults={
        **GEMMA4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    },
    supported={**GEMMA4.supported, "enable_moe_block": [False], "hidden_size_per_layer_input": [0]},
)
