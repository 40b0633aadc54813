"""The description of a model family: how its checkpoints differ from Llama's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from foredraft._checkpoint.hf_settings import ConfigDict, HfSettings
from foredraft._checkpoint.layouts import LLAMA_LAYOUT, TensorLayout
from foredraft._models.attention import AttentionConfig
from foredraft._models.config import FeedForward, Mixer
from foredraft._models.layer_inputs import LayerInputsConfig
from foredraft._models.ops import Activation
from foredraft._types.options import Size


def _sliding_window(settings: HfSettings) -> int | None:
    if not settings.flag("use_sliding_window", True):
        return None
    window: int | None = settings.get("sliding_window", Size | None)
    return window


@dataclass(frozen=True)
class RecurrentLayers:
    """The layers of a hybrid model that have another mixer than attention."""

    layer_type: str  # Their name in layer_types.
    includes: Callable[[HfSettings, int], bool]  # Decides if the config has no layer_types.
    mixer: Callable[[HfSettings], Mixer]


@dataclass(frozen=True)
class Family:
    """How to read a family's checkpoints. The defaults describe Llama's layers and settings."""

    architectures: tuple[str, ...]  # The names of its language model's class in transformers.
    layout: TensorLayout = LLAMA_LAYOUT
    overflows_float16: bool = False  # As in ModelConfig.

    # What the layers are made of.
    activation: Activation = "silu"
    gated_mlp: bool = True
    layer_norm: bool = False
    qk_norm: bool = False
    post_norms: bool = False
    output_scale: bool = False
    learned_positions: bool = False
    # The biases that are always there. The settings attention_bias and mlp_bias can add others.
    qkv_bias: bool = False
    all_biases: bool = False
    layer_inputs: Callable[[HfSettings], LayerInputsConfig | None] = lambda settings: None

    # How the layers differ, as functions of the settings and a layer's index. If the config lists
    # layer_types, the list decides in place of `slides`.
    uses_rope: Callable[[HfSettings, int], bool] = lambda settings, layer: True
    slides: Callable[[HfSettings, int], bool] = lambda settings, layer: True
    window: Callable[[HfSettings], int | None] = _sliding_window  # Of the layers that slide.
    recurrent: RecurrentLayers | None = None
    # The settings that have other values in one layer.
    layer_settings: Callable[[HfSettings, int], ConfigDict] = lambda settings, layer: {}
    # Changes the attention that the other fields describe.
    attention: Callable[[HfSettings, int, AttentionConfig], AttentionConfig] = (
        lambda settings, layer, attention: attention
    )
    # The layer's feed-forward part, or None if that is a plain MLP.
    feed_forward: Callable[[HfSettings, int], FeedForward | None] = lambda settings, layer: None

    # The multipliers, as functions of the settings.
    embedding_scale: Callable[[HfSettings], float] = lambda settings: 1.0
    attention_scale: Callable[[HfSettings], float] = lambda settings: settings.head_dim**-0.5
    residual_scale: Callable[[HfSettings], float] = lambda settings: 1.0
    logit_scale: Callable[[HfSettings], float] = lambda settings: 1.0
    logit_cap: Callable[[HfSettings], float | None] = lambda settings: None

    # The family's own names for settings, keyed by Llama's names.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # The values that transformers gives to absent settings, where they differ from Llama's.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    # Settings that would change the arithmetic, each with the values that are implemented. Any
    # other value but null is refused.
    supported: Mapping[str, list[Any]] = field(default_factory=dict)

    # The rope_parameters of a config that has neither those nor rope_scaling.
    default_rope: Mapping[str, Any] = field(default_factory=dict)
    partial_rope: bool = False  # Whether partial_rotary_factor may be below 1.
    other_rope_keys: tuple[str, ...] = ()  # Keys of rope_parameters that do not shape text's rope.
