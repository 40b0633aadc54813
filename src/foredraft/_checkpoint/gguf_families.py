"""The table of GGUF architectures. Each entry says how llama.cpp's converter writes a family.

Where GGUF has no key for a setting, the entry gives it the value of the published checkpoints.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from foredraft._checkpoint import gguf_layouts
from foredraft._checkpoint.gguf_settings import GgufSettings
from foredraft._checkpoint.hf_settings import ConfigDict
from foredraft._checkpoint.layouts import TensorLayout
from foredraft._models.rope import PositiveFloat
from foredraft._types.options import Count, Size

_NOT_TURNED = 1e29  # Gemma 4's files stop a frequency of rope by dividing it by 1e30.


@dataclass(frozen=True)
class GgufFamily:
    model_type: str  # The family's key in FAMILIES.
    # Reads the family's own keys. It is given the config.json that the common keys make, and
    # returns what to change in it.
    translate: Callable[[GgufSettings, ConfigDict], ConfigDict] = lambda settings, config: {}
    layout: TensorLayout = gguf_layouts.GGUF_LAYOUT
    # The converter's class for Llama, and those that derive from it, reorder the rows of the query
    # and key matrices, so that rope rotates adjacent dimensions. They may also list its divisors.
    like_llama: bool = False
    end_texts: tuple[str, ...] = ()  # The tokens that end an answer in this family alone.


def _experts(settings: GgufSettings) -> ConfigDict:
    return {
        "num_experts": settings.get("expert_count", Size),
        "num_experts_per_tok": settings.get("expert_used_count", Size),
    }


def _expert_size(settings: GgufSettings) -> int:
    return int(settings.get("expert_feed_forward_length", Size))


def _layer_types(is_other: list[bool], other: str) -> list[str]:
    return [other if each else "full_attention" for each in is_other]


def sliding_layers(settings: GgufSettings, period: int | None) -> ConfigDict:
    """The pattern is a flag for each layer, or a period whose last layer has full attention."""
    window = settings.get("attention.sliding_window", Count, 0)
    key = "attention.sliding_window_pattern"
    if isinstance(pattern := settings.get(key, Size | list[bool], period), list):
        slides = settings.per_block(key, bool)
    else:
        slides = [(layer + 1) % pattern > 0 for layer in range(settings.blocks)]
    return {
        "sliding_window": window or None,
        "layer_types": _layer_types([each and window for each in slides], "sliding_attention"),
    }


def _granite(settings: GgufSettings, config: ConfigDict) -> ConfigDict:
    settings.expect("rope.scaling.finetuned", True)  # In this family, false turns rope off.
    names = {
        "embedding_scale": "embedding_multiplier",
        "attention.scale": "attention_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",  # Despite the key's name, it divides the logits.
    }
    return {name: settings.get(key, PositiveFloat) for key, name in names.items()}


def _granite_moe(settings: GgufSettings, config: ConfigDict) -> ConfigDict:
    return _granite(settings, config) | _experts(settings)


def _mistral3(settings: GgufSettings, config: ConfigDict) -> ConfigDict:
    rope = config["rope_parameters"]
    if rope["rope_type"] == "yarn":
        all_dim = settings.get("rope.scaling.yarn_log_multiplier", default=0)
        rope = rope | {"mscale": 1, "mscale_all_dim": all_dim}
    period = settings.get("rope.scaling.original_context_length")
    return {
        "rope_parameters": rope,
        "llama_4_scaling_beta": settings.get("attention.temperature_scale"),
        "original_max_position_embeddings": period or config["max_position_embeddings"],
    }


def _qwen3_moe(settings: GgufSettings, config: ConfigDict) -> ConfigDict:
    size = _expert_size(settings)
    return _experts(settings) | {"moe_intermediate_size": size, "norm_topk_prob": True}


def _qwen3_5(settings: GgufSettings, config: ConfigDict) -> ConfigDict:
    # The last blocks may be a multi-token prediction head, which is read apart from the model.
    head_blocks = Annotated[int, Meta(ge=0, lt=settings.blocks)]
    layers = settings.blocks - settings.get("nextn_predict_layers", head_blocks, 0)
    layer_types = None
    if settings.get(key := "attention.recurrent_layers") is not None:
        layer_types = _layer_types(settings.per_block(key, bool)[:layers], "linear_attention")
    # The first three share the frequencies among time, height and width, which are equal for text.
    if any(settings.get(key := "rope.dimension_sections", list[Count], [])[3:]):
        raise settings.unsupported(key)
    head_dim = settings.get("attention.key_length", Size)
    value_heads = settings.get("ssm.time_step_rank", Size)
    value_dim, remainder = divmod(settings.get("ssm.inner_size", Size), value_heads)
    if remainder:
        raise settings.unsupported("ssm.inner_size")
    return {
        "num_hidden_layers": layers,
        "layer_types": layer_types,
        "full_attention_interval": settings.get("full_attention_interval", Size, 4),
        "partial_rotary_factor": settings.get("rope.dimension_count", Size, head_dim) / head_dim,
        "linear_conv_kernel_dim": settings.get("ssm.conv_kernel", Size),
        "linear_num_key_heads": settings.get("ssm.group_count", Size),
        "linear_key_head_dim": settings.get("ssm.state_size", Size),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": value_dim,
    }


def _qwen3_5_moe(settings: GgufSettings, config: ConfigDict) -> ConfigDict:
    shared = {"shared_expert_intermediate_size": settings.get("expert_shared_feed_forward_length")}
    return _qwen3_5(settings, config) | _qwen3_moe(settings, config) | shared


def _gemma_ropes(settings: GgufSettings, full: ConfigDict) -> ConfigDict:
    return {
        "rope_parameters": {"full_attention": full, "sliding_attention": {"rope_type": "default"}},
        "rope_local_base_freq": settings.get("rope.freq_base_swa", default=1e4),
    }


def _gemma3(settings: GgufSettings, config: ConfigDict) -> ConfigDict:
    # GGUF has no key for the attention's scale. Only the 27B model's is not that of its head_dim,
    # and like llama.cpp, we know that model by its number of layers.
    scalar = None
    if settings.blocks == 62:
        scalar = settings.get("embedding_length", Size) / settings.get("attention.head_count", Size)
    ropes = _gemma_ropes(settings, config["rope_parameters"])
    return sliding_layers(settings, 6) | ropes | {"query_pre_attn_scalar": scalar}


def _gemma4(settings: GgufSettings, config: ConfigDict) -> ConfigDict:
    sliding = sliding_layers(settings, None)
    shared = settings.get("attention.shared_kv_layers", Count, 0)
    sizes = settings.per_block("feed_forward_length", Size)
    doubled = [sizes[0] * (1 + (layer + shared >= len(sizes))) for layer in range(len(sizes))]
    if sizes != doubled and len(set(sizes)) > 1:
        raise settings.unsupported("feed_forward_length")
    changes = {
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes == doubled,
        "num_kv_shared_layers": shared,
        "hidden_size_per_layer_input": settings.get("embedding_length_per_layer_input", Count, 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": settings.get("final_logit_softcapping") or None,
        "moe_intermediate_size": settings.get("expert_feed_forward_length"),
        "enable_moe_block": gguf_layouts.GEMMA_LAYOUT.name("router", 0) in settings.tensors,
        "num_experts": settings.get("expert_count"),
        "top_k_experts": settings.get("expert_used_count"),
    }
    rope = _gemma_ropes(settings, _proportional_rope(settings))
    return sliding | _gemma4_heads(settings, sliding["layer_types"]) | rope | changes


def _gemma4_heads(settings: GgufSettings, layer_types: list[str]) -> ConfigDict:
    head_dims = {
        "full_attention": settings.get("attention.key_length", Size),
        "sliding_attention": settings.get("attention.key_length_swa", Size),
    }
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        settings.expect(key, head_dims["sliding_attention"])
    kv_heads = settings.per_block("attention.head_count_kv", Size)
    # No key says that the full layers use their keys as values. They just have no value matrix.
    full = [layer for layer, each in enumerate(layer_types) if each == "full_attention"]
    values = {gguf_layouts.GEMMA_LAYOUT.name("value", layer) for layer in full}
    return {
        "attention_k_eq_v": values.isdisjoint(settings.tensors),
        "per_layer_config": {
            str(layer): {"head_dim": head_dims[each], "num_key_value_heads": kv_heads[layer]}
            for layer, each in enumerate(layer_types)
        },
    }


def _proportional_rope(settings: GgufSettings) -> ConfigDict:
    """The divisors are 1 for the pairs of dimensions that turn, which come first."""
    for key in ("rope.scaling.factor", "rope.scale_linear"):
        settings.expect(key, 1)
    divisors = settings.rope_divisors(settings.get("attention.key_length", Size) // 2)
    turning = divisors.count(1)
    if not turning or any(each < _NOT_TURNED for each in divisors[turning:]):
        raise settings.misfit_divisors()
    # The half keeps the product of this fraction and the pairs from rounding down too far.
    fraction = min((turning + 0.5) / len(divisors), 1)
    return {"rope_type": "proportional", "partial_rotary_factor": fraction}


def _gpt_oss(settings: GgufSettings, config: ConfigDict) -> ConfigDict:
    rope = config["rope_parameters"]
    changes = {
        "intermediate_size": _expert_size(settings),
        "rope_parameters": rope | {"truncate": False} if rope["rope_type"] == "yarn" else rope,
    }
    return sliding_layers(settings, 2) | _experts(settings) | changes


def _lfm2(settings: GgufSettings, config: ConfigDict) -> ConfigDict:
    kv_heads = settings.per_block("attention.head_count_kv", Count)  # A convolution has 0.
    if len(set(kv_heads) - {0}) != 1:
        raise settings.unsupported("attention.head_count_kv")
    return {
        "layer_types": _layer_types([not each for each in kv_heads], "conv"),
        "num_key_value_heads": max(kv_heads),
        "conv_L_cache": settings.get("shortconv.l_cache", Size),
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,  # The converter has done it.
    }


# The keys are the values of general.architecture.
GGUF_FAMILIES = {
    "llama": GgufFamily("llama", like_llama=True),
    "mistral3": GgufFamily("ministral3", _mistral3, like_llama=True),
    "qwen2": GgufFamily("qwen2"),
    "qwen3": GgufFamily("qwen3"),
    "qwen3moe": GgufFamily("qwen3_moe", _qwen3_moe),
    "qwen35": GgufFamily("qwen3_5_text", _qwen3_5, gguf_layouts.QWEN3_5_LAYOUT),
    "qwen35moe": GgufFamily("qwen3_5_moe_text", _qwen3_5_moe, gguf_layouts.QWEN3_5_MOE_LAYOUT),
    "gemma3": GgufFamily(
        "gemma3_text", _gemma3, gguf_layouts.GEMMA_LAYOUT, end_texts=("<eos>", "<end_of_turn>")
    ),
    "gemma4": GgufFamily(
        "gemma4_text",
        _gemma4,
        gguf_layouts.GEMMA_LAYOUT,
        end_texts=("<eos>", "<turn|>", "<|tool_response>"),
    ),
    # In the Harmony format, <|end|> ends one message of an answer, such as its reasoning.
    "gpt-oss": GgufFamily(
        "gpt_oss", _gpt_oss, gguf_layouts.GPT_OSS_LAYOUT, end_texts=("<|return|>", "<|call|>")
    ),
    "smollm3": GgufFamily("smollm3", like_llama=True),  # Every fourth layer has no rope.
    "granite": GgufFamily("granite", _granite, like_llama=True),
    "granitemoe": GgufFamily("granitemoe", _granite_moe, like_llama=True),
    "lfm2": GgufFamily("lfm2", _lfm2, gguf_layouts.LFM2_LAYOUT),
}
