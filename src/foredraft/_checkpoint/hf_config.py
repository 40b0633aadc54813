"""Turns a config.json, as old or current releases of transformers write it, into a ModelConfig.

A setting that is not implemented is refused by name, because ignoring it would give wrong text.
"""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal

from msgspec import Meta

from foredraft._checkpoint.families import FAMILIES, MULTIMODAL
from foredraft._checkpoint.family import Family
from foredraft._checkpoint.hf_rope import read_rope, trained_context
from foredraft._checkpoint.hf_settings import ConfigDict, HfSettings, unsupported
from foredraft._checkpoint.quantized import QuantizationConfig
from foredraft._models.attention import AttentionConfig
from foredraft._models.config import LayerConfig, Mixer, ModelConfig
from foredraft._models.layer_ops import NormConfig
from foredraft._models.mlp import MlpConfig
from foredraft._models.rope import Rope, RopeScaling
from foredraft._types.errors import ForedraftError
from foredraft._types.validation import checked

_ACTIVATION_NAMES = {"silu": ["silu", "swish"], "gelu": ["gelu_new", "gelu_pytorch_tanh"]}


def family_of(config: ConfigDict, origin: str) -> Family:
    model_type = text_config(config, origin).get("model_type")
    if not (isinstance(model_type, str) and model_type in FAMILIES):
        supported = dict.fromkeys(each.removesuffix("_text") for each in (*FAMILIES, *MULTIMODAL))
        raise ForedraftError(
            f"{origin} has the architecture {model_type!r:.60}; "
            f"the supported ones are {', '.join(supported)}"
        )
    return FAMILIES[model_type]


def text_config(config: ConfigDict, origin: str) -> ConfigDict:
    """Returns the text model's settings, which a model that also reads images or audio nests."""
    if not (text_type := MULTIMODAL.get(str(config.get("model_type")))):
        return config
    inner: ConfigDict = checked(f"text_config in {origin}", config.get("text_config"), ConfigDict)
    # The outer model owns the output matrix, and it is what was quantized.
    names = ("tie_word_embeddings", "quantization_config", "eos_token_id")
    return {"model_type": text_type} | inner | {n: config[n] for n in names if config.get(n)}


def quantization_of(config: ConfigDict, origin: str) -> QuantizationConfig | None:
    if (fields := text_config(config, origin).get("quantization_config")) is None:
        return None
    if not (isinstance(fields, dict) and fields.get("quant_method") in ("fp8", "mxfp4")):
        raise unsupported(origin, "quantization_config", fields)
    parsed: QuantizationConfig = checked(
        f"quantization_config in {origin}", fields, QuantizationConfig
    )
    return parsed


def parse_config(
    config: ConfigDict, origin: str, rope_scaling: RopeScaling | None = None
) -> ModelConfig:
    """`origin` names the file in errors. `rope_scaling`, if given, replaces the config's own."""
    family, values = family_of(config, origin), text_config(config, origin)
    return parse_family(family, values, origin, rope_scaling)


def parse_family(
    family: Family, values: ConfigDict, origin: str, rope_scaling: RopeScaling | None = None
) -> ModelConfig:
    """Like `parse_config`, for a text model's settings whose family is known."""
    settings = HfSettings({**family.defaults, **values}, family.aliases, origin)
    _refuse_unsupported(family, settings)
    _refuse_other_heads(family, settings)
    settings = settings.overridden({"layer_types": _layer_types(family, settings)})
    if not (values.get("rope_parameters") or values.get("rope_scaling")):
        settings = settings.overridden({"rope_parameters": dict(family.default_rope)})

    ropes = _ropes(family, settings)
    if rope_scaling:
        ropes = {layer: replace(rope, scaling=rope_scaling) for layer, rope in ropes.items()}
    extended_contexts = [rope.scaling.context for rope in ropes.values()]
    return ModelConfig(
        vocabulary=settings.dimension("vocab_size"),
        hidden_size=settings.hidden_size,
        max_context=max([trained_context(settings), *extended_contexts]),
        layer_configs=tuple(
            _layer(family, settings, layer, ropes.get(layer)) for layer in range(settings.layers)
        ),
        final_norm=_norm(family, settings),
        # LFM2's first configs have the second name.
        tied_output=settings.flag("tie_embedding", settings.flag("tie_word_embeddings")),
        learned_positions=family.learned_positions,
        embedding_scale=family.embedding_scale(settings),
        logit_scale=family.logit_scale(settings),
        logit_cap=family.logit_cap(settings),
        layer_inputs=family.layer_inputs(settings),
        overflows_float16=family.overflows_float16,
    )


def _refuse_unsupported(family: Family, settings: HfSettings) -> None:
    supported: dict[str, list[Any]] = {
        "rope_interleaved": [False],
        **({} if family.partial_rope else {"partial_rotary_factor": [1]}),
        **family.supported,
        family.aliases.get("hidden_act", "hidden_act"): _ACTIVATION_NAMES[family.activation],
    }
    settings.refuse_others(supported)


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


def _norm(family: Family, settings: HfSettings) -> NormConfig:
    return replace(settings.rms_norm, layer_norm=family.layer_norm)


def _layer(family: Family, settings: HfSettings, layer: int, rope: Rope | None) -> LayerConfig:
    settings = settings.overridden(family.layer_settings(settings, layer))
    mixer: Mixer
    if family.recurrent and settings.layer_types[layer] == family.recurrent.layer_type:
        mixer = family.recurrent.mixer(settings)
    else:
        mixer = family.attention(settings, layer, _attention(family, settings, layer, rope))
    return LayerConfig(
        mixer,
        family.feed_forward(settings, layer) or _mlp(family, settings),
        _norm(family, settings),
        family.post_norms,
        family.residual_scale(settings),
        family.output_scale,
    )


def _attention(
    family: Family, settings: HfSettings, layer: int, rope: Rope | None
) -> AttentionConfig:
    heads = settings.multiple("num_attention_heads", of="num_key_value_heads")
    head_dim = settings.head_dim
    if rope and ((dims := rope.rotated_dims(head_dim)) % 2 or not dims):
        name = "head_dim" if dims == head_dim else "head_dim times partial_rotary_factor"
        raise settings.error(f"{name} is {dims}; rope needs an even one")
    has_bias = settings.flag("attention_bias") or family.all_biases
    slides = settings.layer_types[layer] == "sliding_attention"
    return AttentionConfig(
        heads=heads,
        kv_heads=settings.dimension("num_key_value_heads", heads),
        head_dim=head_dim,
        scale=family.attention_scale(settings),
        rope=rope,
        window=family.window(settings) if slides else None,
        qk_norm=_norm(family, settings) if family.qk_norm else None,
        qkv_bias=has_bias or family.qkv_bias,
        output_bias=has_bias,
    )


def _layer_types(family: Family, settings: HfSettings) -> list[str]:
    """Each family has full attention, and either sliding attention or a recurrent mixer."""
    layers, has_window = settings.layers, family.window(settings) is not None
    other = family.recurrent.layer_type if family.recurrent else "sliding_attention"

    def is_other(layer: int) -> bool:
        if family.recurrent:
            return family.recurrent.includes(settings, layer)
        return has_window and family.slides(settings, layer)

    layer_type: Any = Literal["full_attention", other]
    one_per_layer = Annotated[list[layer_type], Meta(min_length=layers, max_length=layers)]
    types = settings.get("layer_types", one_per_layer | None) or [
        other if is_other(layer) else "full_attention" for layer in range(layers)
    ]
    if family.recurrent and "full_attention" not in types:
        raise settings.error("layer_types has no full_attention layer, which is not supported")
    return types


def _ropes(family: Family, settings: HfSettings) -> dict[int, Rope]:
    """The rope of each layer that has one. Each type's is read once, so that it warns once."""
    types = {
        layer: layer_type
        for layer, layer_type in enumerate(settings.layer_types)
        if layer_type in ("full_attention", "sliding_attention")
        and family.uses_rope(settings, layer)
    }
    ropes = {each: read_rope(family, settings, each) for each in sorted(set(types.values()))}
    return {layer: ropes[layer_type] for layer, layer_type in types.items()}
