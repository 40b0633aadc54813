"""LFM2, in which most layers have a gated short convolution in place of attention."""

from foredraft._checkpoint.family import Family, RecurrentLayers
from foredraft._checkpoint.hf_settings import ConfigDict, HfSettings
from foredraft._checkpoint.layouts import LLAMA_LAYOUT, TensorLayout, flatten_convolution
from foredraft._models.cache_shapes import ConvolutionShape
from foredraft._models.short_convolution import ShortConvolutionConfig

_LAYOUT = TensorLayout(
    LLAMA_LAYOUT.layer_prefix,
    {
        **LLAMA_LAYOUT.modules,
        "mixer_norm": "operator_norm",
        "query_norm": "self_attn.q_layernorm",
        "key_norm": "self_attn.k_layernorm",
        "attention_out": "self_attn.out_proj",
        "conv_input_gate": "conv.in_proj",
        "conv_output_gate": "conv.in_proj",
        "conv_input": "conv.in_proj",
        "conv": "conv.conv",
        "conv_out": "conv.out_proj",
        "feed_forward_norm": "ffn_norm",
        "gate": "feed_forward.w1",
        "up": "feed_forward.w3",
        "down": "feed_forward.w2",
        "final_norm": "model.embedding_norm",
    },
    lambda stored: {name: flatten_convolution(tensor) for name, tensor in stored.items()},
)


def _is_convolution(settings: HfSettings, layer: int) -> bool:
    return layer not in settings.get("full_attn_idxs", list[int], [layer])


def _convolution(settings: HfSettings) -> ShortConvolutionConfig:
    taps = settings.taps("conv_L_cache")
    return ShortConvolutionConfig(ConvolutionShape(settings.hidden_size, taps))


def _mlp_size(settings: HfSettings, layer: int) -> ConfigDict:
    """The config may give the size of an MLP without a gate, which has as many weights."""
    size = settings.dimension("block_ff_dim", settings.dimension("intermediate_size"))
    if settings.flag("block_auto_adjust_ff_dim"):
        size = 2 * size // 3
        if settings.values["block_ffn_dim_multiplier"] is not None:
            size = int(settings.factor("block_ffn_dim_multiplier") * size)
            size += -size % settings.dimension("block_multiple_of")
    return {"intermediate_size": size}


LFM2 = Family(
    ("Lfm2ForCausalLM",),
    _LAYOUT,
    qk_norm=True,
    window=lambda settings: None,
    recurrent=RecurrentLayers("conv", _is_convolution, _convolution),
    layer_settings=_mlp_size,
    aliases={"rms_norm_eps": "norm_eps"},
    defaults={
        "vocab_size": 65536,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    },
    supported={"conv_bias": [False]},
)
