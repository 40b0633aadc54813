"""Turns a config.json, as old or current releases of transformers write it, into a ModelConfig.

A setting that is not implemented is refused by name, because ignoring it would give wrong text.
"""

import logging
import re
from dataclasses import replace
from itertools import compress
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta

from foredraft._checkpoint.families import FAMILIES, Family
from foredraft._checkpoint.hf_settings import ConfigDict, HfSettings
from foredraft._models.attention import AttentionConfig
from foredraft._models.config import LayerConfig, ModelConfig
from foredraft._models.layer_ops import NormConfig
from foredraft._models.mlp import MlpConfig
from foredraft._models.rope import ConfigScaling, Rope, RopeScaling, RopeTheta
from foredraft._types.errors import ForedraftError
from foredraft._types.options import Size
from foredraft._types.validation import checked

_log = logging.getLogger("foredraft")

_LayerType = Literal["full_attention", "sliding_attention"]

_ACTIVATION_NAMES = {"silu": ["silu", "swish"], "gelu": ["gelu_new", "gelu_pytorch_tanh"]}
# Like Family.supported, but for every family.
_SUPPORTED: dict[str, list[Any]] = {
    "quantization_config": [],
    "partial_rotary_factor": [1],
    "rope_interleaved": [False],
}
# The keys that transformers reads for each type of rope.
_ROPE_KEYS = {
    each.__struct_config__.tag: {"rope_type", "partial_rotary_factor", *each.__struct_fields__}
    for each in get_args(ConfigScaling)
}


def family_of(config: ConfigDict, origin: str) -> Family:
    model_type = _text_config(config, origin).get("model_type")
    if not (isinstance(model_type, str) and model_type in FAMILIES):
        raise ForedraftError(
            f"{origin} has the architecture {model_type!r:.60}; "
            f"the supported ones are {', '.join(FAMILIES)}"
        )
    return FAMILIES[model_type]


def parse_config(
    config: ConfigDict, origin: str, rope_scaling: RopeScaling | None = None
) -> ModelConfig:
    """`origin` names the file in errors. `rope_scaling`, if given, replaces the config's own."""
    family = family_of(config, origin)
    settings = HfSettings(
        {**family.defaults, **_text_config(config, origin)}, family.aliases, origin
    )
    _refuse_unsupported(family, settings)
    _refuse_other_heads(family, settings)
    norm = NormConfig(settings.factor("rms_norm_eps", 1e-6), family.layer_norm)
    mixers = _attention_layers(family, settings, norm, rope_scaling)
    mlp, residual_scale = _mlp(family, settings), family.residual_scale(settings)
    extended_contexts = [mixer.rope.scaling.context for mixer in mixers if mixer.rope]
    return ModelConfig(
        vocabulary=settings.dimension("vocab_size"),
        hidden_size=settings.hidden_size,
        max_context=max([_trained_context(settings), *extended_contexts]),
        layer_configs=tuple(
            LayerConfig(mixer, mlp, norm, family.post_norms, residual_scale) for mixer in mixers
        ),
        final_norm=norm,
        tied_output=settings.flag("tie_word_embeddings"),
        learned_positions=family.learned_positions,
        embedding_scale=family.embedding_scale(settings),
        logit_scale=family.logit_scale(settings),
    )


def _text_config(config: ConfigDict, origin: str) -> ConfigDict:
    """The larger Gemma 3 models also read images, and nest their text model's settings."""
    if config.get("model_type") != "gemma3":
        return config
    inner: ConfigDict = checked(f"text_config in {origin}", config.get("text_config"), ConfigDict)
    return {"quantization_config": config.get("quantization_config")} | inner


def _refuse_unsupported(family: Family, settings: HfSettings) -> None:
    supported = {
        **_SUPPORTED,
        **family.supported,
        family.aliases.get("hidden_act", "hidden_act"): _ACTIVATION_NAMES[family.activation],
    }
    for name, values in supported.items():
        if (value := settings.values.get(name)) not in [None, *values]:
            raise ForedraftError(
                f"{settings.origin} sets {name} to {value!r:.200}, which is not supported"
            )


def _refuse_other_heads(family: Family, settings: HfSettings) -> None:
    """Refuses a class that computes something else than the family's language model.

    Trainers save their wrappers' names, such as FSDPLlamaForCausalLM or OptimizedModule, so an
    unknown name passes. Any tensor that a wrapper adds is refused later.
    """
    stem = re.split("For|LMHead", family.architectures[0])[0]
    other_head = rf"For(?!CausalLM|ConditionalGeneration)[A-Z]|{stem}\w*(?<!LMHead)Model$"
    own_code = str(settings.values.get("auto_map"))
    for name in settings.get("architectures", list[str], []):
        if name in family.architectures:
            continue
        if re.search(other_head, name):
            problem = "which is not a model that generates text"
        elif re.fullmatch(rf"{stem}\w+ForCausalLM", name):
            problem = "which is a related model with other layers"
        elif f".{name}" in own_code:
            problem = "a class in the checkpoint's own code, which is never run"
        else:
            continue
        raise ForedraftError(f"{settings.origin} sets architectures to {name!r:.80}, {problem}")


def _mlp(family: Family, settings: HfSettings) -> MlpConfig:
    default_size = None if family.gated_mlp else 4 * settings.hidden_size
    return MlpConfig(
        intermediate_size=settings.dimension("intermediate_size", default_size),
        activation=family.activation,
        gated=family.gated_mlp,
        bias=settings.flag("mlp_bias") or family.all_biases,
    )


def _attention_layers(
    family: Family, settings: HfSettings, norm: NormConfig, rope_scaling: RopeScaling | None
) -> list[AttentionConfig]:
    heads, head_dim = settings.heads, settings.head_dim
    kv_heads = settings.dimension("num_key_value_heads", heads)
    uses_rope = [family.uses_rope(settings, layer) for layer in range(settings.layers)]
    if heads % kv_heads:
        raise ForedraftError(
            f"in {settings.origin}, num_attention_heads ({heads}) is not a multiple of "
            f"num_key_value_heads ({kv_heads})"
        )
    if any(uses_rope) and head_dim % 2:
        raise ForedraftError(
            f"in {settings.origin}, head_dim is {head_dim}; rope needs an even one"
        )

    has_bias = settings.flag("attention_bias") or family.all_biases
    shared = AttentionConfig(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=family.attention_scale(settings),
        rope=None,
        qk_norm=norm if family.qk_norm else None,
        qkv_bias=has_bias or family.qkv_bias,
        output_bias=has_bias,
    )
    window, layer_types = family.window(settings), _layer_types(family, settings)
    ropes = {each: _rope(settings, each) for each in sorted(set(compress(layer_types, uses_rope)))}
    if rope_scaling:
        ropes = {each: replace(rope, scaling=rope_scaling) for each, rope in ropes.items()}
    return [
        replace(
            shared,
            rope=ropes[layer_type] if has_rope else None,
            window=window if layer_type == "sliding_attention" else None,
        )
        for layer_type, has_rope in zip(layer_types, uses_rope, strict=True)
    ]


def _layer_types(family: Family, settings: HfSettings) -> list[_LayerType]:
    layers, has_window = settings.layers, family.window(settings) is not None
    one_per_layer = Annotated[list[_LayerType], Meta(min_length=layers, max_length=layers)]
    return settings.get("layer_types", one_per_layer | None) or [
        "sliding_attention" if has_window and family.slides(settings, layer) else "full_attention"
        for layer in range(layers)
    ]


def _rope(settings: HfSettings, layer_type: _LayerType) -> Rope:
    """Reads the rope of one type of layer.

    Current transformers writes rope_parameters, and older releases write rope_theta and
    rope_scaling. Gemma 3 has a second rope for its sliding layers. Old configs give that rope's
    theta as rope_local_base_freq, and current ones key rope_parameters by the layer's type.
    """
    has_local_rope = "rope_local_base_freq" in settings.values
    name, theta_name = "rope_scaling", "rope_theta"
    fields = settings.get(name, ConfigDict, {})
    if has_local_rope and layer_type == "sliding_attention":
        fields, theta_name = {}, "rope_local_base_freq"
    if parameters := settings.get("rope_parameters", ConfigDict, {}):
        name = "rope_parameters"
        own = parameters.get(layer_type) if has_local_rope else parameters
        fields = checked(f"{name} in {settings.origin}", own, ConfigDict) | fields
    fields = {key: value for key, value in fields.items() if value is not None}

    theta = fields.pop("rope_theta", settings.get(theta_name, RopeTheta, 10000.0))
    if "rope_type" in fields or "type" in fields:  # With no type, a factor is ambiguous.
        fields = _without_unread_keys(fields, f"{name} in {settings.origin}")
    fields.setdefault("rope_type", fields.pop("type", "default"))
    if fields.get("partial_rotary_factor") == 1:
        del fields["partial_rotary_factor"]
    if fields["rope_type"] in ("yarn", "llama3"):
        # As in transformers, this setting wins if it is also given outside the rope's own.
        key = "original_max_position_embeddings"
        fields[key] = settings.get(key, Size | None) or fields.get(key, _trained_context(settings))
    return Rope(
        checked(f"rope_theta in {settings.origin}", theta, RopeTheta),
        checked(f"{name} in {settings.origin}", fields, ConfigScaling),
    )


def _without_unread_keys(fields: ConfigDict, where: str) -> ConfigDict:
    """Drops the keys that transformers ignores, such as attn_factor, and warns as it does."""
    rope_type = fields.get("rope_type", fields.get("type"))
    if not (known := _ROPE_KEYS.get(str(rope_type))):
        return fields  # The type is refused later.
    if unread := sorted(fields.keys() - known - {"type"}):
        _log.warning("Ignoring %.200s of %s, as transformers does", ", ".join(unread), where)
    return {key: value for key, value in fields.items() if key not in unread}


def _trained_context(settings: HfSettings) -> int:
    return int(settings.get("max_position_embeddings", Size, 2048))
