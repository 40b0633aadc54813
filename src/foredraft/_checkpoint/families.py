"""The table of model families. Each entry says how a family's checkpoints differ from Llama's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from msgspec import Meta

from foredraft._checkpoint.hf_settings import HfSettings
from foredraft._checkpoint.layouts import GEMMA_LAYOUT, GPT2_LAYOUT, LLAMA_LAYOUT, TensorLayout
from foredraft._models.ops import Activation
from foredraft._types.options import Count, Size

_ZeroOrOne = Annotated[int, Meta(ge=0, le=1)]


def _sliding_window(settings: HfSettings) -> int | None:
    if not settings.flag("use_sliding_window", True):
        return None
    window: int | None = settings.get("sliding_window", Size | None)
    return window


@dataclass(frozen=True)
class GgufConventions:
    """How llama.cpp's converter writes a family. Keys here omit the architecture's prefix."""

    architecture: str  # The value of general.architecture.
    # Whether the rows of the query and key matrices are reordered, so that rope rotates adjacent
    # dimensions. The converter does this for Llama and for every class that derives from Llama's.
    interleaved_rope: bool = False
    # The family's own keys, which a file must have, each with its name in config.json.
    settings: Mapping[str, str] = field(default_factory=dict)
    # Keys that are refused unless they are absent or have this value.
    supported: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Family:
    """How to read a family's checkpoints. The defaults describe Llama's layers and settings."""

    architectures: tuple[str, ...]  # The names of its language model's class in transformers.
    layout: TensorLayout = LLAMA_LAYOUT
    gguf: GgufConventions | None = None  # None refuses the family's GGUF files.

    # What the layers are made of.
    activation: Activation = "silu"
    gated_mlp: bool = True
    layer_norm: bool = False
    qk_norm: bool = False
    post_norms: bool = False
    learned_positions: bool = False
    # The biases that are always there. The settings attention_bias and mlp_bias can add others.
    qkv_bias: bool = False
    all_biases: bool = False

    # How the layers differ, as functions of the settings and a layer's index. If the config lists
    # layer_types, the list decides in place of `slides`.
    uses_rope: Callable[[HfSettings, int], bool] = lambda settings, layer: True
    slides: Callable[[HfSettings, int], bool] = lambda settings, layer: True
    window: Callable[[HfSettings], int | None] = _sliding_window  # Of the layers that slide.

    # The multipliers, as functions of the settings.
    embedding_scale: Callable[[HfSettings], float] = lambda settings: 1.0
    attention_scale: Callable[[HfSettings], float] = lambda settings: settings.head_dim**-0.5
    residual_scale: Callable[[HfSettings], float] = lambda settings: 1.0
    logit_scale: Callable[[HfSettings], float] = lambda settings: 1.0

    # The family's own names for settings, keyed by Llama's names.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # The values that transformers gives to absent settings, where they differ from Llama's.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Settings that would change the arithmetic, each with the values that are implemented. Any
    # other value but null is refused.
    supported: Mapping[str, list[Any]] = field(default_factory=dict)


def _smollm3_uses_rope(settings: HfSettings, layer: int) -> bool:
    """Despite its name, no_rope_layers holds 1 for a layer with rope and 0 for one without."""
    one_per_layer = Annotated[list[_ZeroOrOne], Meta(min_length=settings.layers)]
    if flags := settings.get("no_rope_layers", one_per_layer | None):
        return bool(flags[layer])
    return bool((layer + 1) % settings.get("no_rope_layer_interval", Size))


_QWEN2 = Family(
    ("Qwen2ForCausalLM",),
    gguf=GgufConventions("qwen2"),
    qkv_bias=True,
    slides=lambda settings, layer: layer >= settings.get("max_window_layers", Count),
    defaults={
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
)

# The keys are the values of model_type in config.json.
FAMILIES = {
    "llama": Family(
        ("LlamaForCausalLM", "LLaMAForCausalLM"),
        gguf=GgufConventions("llama", interleaved_rope=True),
        supported={"sliding_window": []},
    ),
    "mistral": Family(
        ("MistralForCausalLM",),
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
        },
    ),
    "qwen2": _QWEN2,
    "qwen3": replace(
        _QWEN2,
        architectures=("Qwen3ForCausalLM",),
        gguf=GgufConventions("qwen3"),
        qkv_bias=False,
        qk_norm=True,
        defaults={**_QWEN2.defaults, "head_dim": 128},
    ),
    "gemma3_text": Family(
        ("Gemma3ForCausalLM",),
        GEMMA_LAYOUT,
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
            "vocab_size": 262208,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
            "query_pre_attn_scalar": 256,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
        },
        supported={
            "attn_logit_softcapping": [],
            "final_logit_softcapping": [],
            "use_bidirectional_attention": [False],
        },
    ),
    "gpt2": Family(
        ("GPT2LMHeadModel",),
        GPT2_LAYOUT,
        activation="gelu",
        gated_mlp=False,
        layer_norm=True,
        learned_positions=True,
        all_biases=True,
        uses_rope=lambda settings, layer: False,
        window=lambda settings: None,
        aliases={
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "max_position_embeddings": "n_positions",
            "rms_norm_eps": "layer_norm_epsilon",
            "hidden_act": "activation_function",
        },
        defaults={"n_positions": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
        supported={
            "add_cross_attention": [False],
            "scale_attn_by_inverse_layer_idx": [False],
            "scale_attn_weights": [True],
        },
    ),
    "smollm3": Family(
        ("SmolLM3ForCausalLM",),
        # GGUF has no key for the layers without rope. Like llama.cpp, we take every fourth.
        gguf=GgufConventions("smollm3", interleaved_rope=True),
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
    ),
    "granite": Family(
        ("GraniteForCausalLM",),
        gguf=GgufConventions(
            "granite",
            interleaved_rope=True,
            settings={
                "embedding_scale": "embedding_multiplier",
                "attention.scale": "attention_multiplier",
                "residual_scale": "residual_multiplier",
                "logit_scale": "logits_scaling",  # Despite the key's name, it divides the logits.
            },
            supported={"rope.scaling.finetuned": True},  # In this family, false turns rope off.
        ),
        embedding_scale=lambda settings: settings.factor("embedding_multiplier", 1),
        attention_scale=lambda settings: settings.factor("attention_multiplier", 1),
        residual_scale=lambda settings: settings.factor("residual_multiplier", 1),
        logit_scale=lambda settings: 1 / settings.factor("logits_scaling", 1),
        supported={"sliding_window": []},
    ),
}
