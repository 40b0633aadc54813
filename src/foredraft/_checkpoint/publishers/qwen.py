"""Qwen2, Qwen3 and Qwen3.5, dense and with experts. Qwen3.6 and 3.8 have Qwen3.5's types."""

from dataclasses import replace

from foredraft._checkpoint.family import Family, RecurrentLayers
from foredraft._checkpoint.hf_settings import HfSettings
from foredraft._checkpoint.layouts import (
    LLAMA_LAYOUT,
    flatten_convolution,
    fused_experts,
    join_experts,
    text_model_only,
)
from foredraft._checkpoint.tensors import NegativeExp, PlusOne, StoredTensors
from foredraft._models.cache_shapes import DeltaShape
from foredraft._models.delta_net import DeltaNetConfig
from foredraft._models.experts import ExpertsConfig
from foredraft._models.mlp import MlpConfig
from foredraft._models.tensor_spec import QueryHeadSplit, TensorSpec
from foredraft._types.options import Count, Size

QWEN2 = Family(
    ("Qwen2ForCausalLM",),
    qkv_bias=True,
    slides=lambda settings, layer: layer >= settings.get("max_window_layers", Count),
    defaults={
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
)
QWEN3 = replace(
    QWEN2,
    architectures=("Qwen3ForCausalLM",),
    qkv_bias=False,
    qk_norm=True,
    defaults={**QWEN2.defaults, "head_dim": 128},
)


def _qwen3_experts(settings: HfSettings, layer: int) -> ExpertsConfig | None:
    is_dense = layer in settings.get("mlp_only_layers", list[int], [])
    if is_dense or (layer + 1) % settings.get("decoder_sparse_step", Size):
        return None
    experts = settings.experts("moe_intermediate_size")
    return replace(experts, renormalize=settings.flag("norm_topk_prob"))


QWEN3_MOE = Family(
    ("Qwen3MoeForCausalLM",),
    replace(
        LLAMA_LAYOUT,
        modules={**LLAMA_LAYOUT.modules, "router": "mlp.gate"},
        prepare=join_experts,
        bare_names=fused_experts("mlp.experts"),
    ),
    qk_norm=True,
    feed_forward=_qwen3_experts,
    defaults={
        **QWEN2.defaults,
        "num_key_value_heads": 4,
        "decoder_sparse_step": 1,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
)


def _prepare_qwen3_5(stored: StoredTensors) -> StoredTensors:
    tensors = join_experts(text_model_only(stored))
    for name, tensor in tensors.items():
        if name.endswith("norm.weight") and ".linear_attn." not in name:
            tensors[name] = tensor.view_as(PlusOne)
        elif name.endswith(".A_log"):
            tensors[name] = tensor.view_as(NegativeExp)
        elif name.endswith(".conv1d.weight"):
            tensors[name] = flatten_convolution(tensor)
    return tensors


def _turns(spec: TensorSpec) -> int:
    """q_proj holds each head's query and then its gate."""
    is_query = spec.module == "query"
    return spec.split.heads if is_query and isinstance(spec.split, QueryHeadSplit) else 1


_CONVOLVED = ("delta_query", "delta_key", "delta_value")
_QWEN3_5_LAYOUT = replace(
    LLAMA_LAYOUT,
    modules={
        **LLAMA_LAYOUT.modules,
        "attention_gate": "self_attn.q_proj",
        **dict.fromkeys(_CONVOLVED, "linear_attn.in_proj_qkv"),
        **{f"{module}_conv": "linear_attn.conv1d" for module in _CONVOLVED},
        "delta_gate": "linear_attn.in_proj_z",
        "delta_decay": "linear_attn.in_proj_a",
        "delta_beta": "linear_attn.in_proj_b",
        "delta_norm": "linear_attn.norm",
        "delta_out": "linear_attn.out_proj",
    },
    prepare=_prepare_qwen3_5,
    bare_names={"delta_rate": "linear_attn.A_log", "delta_decay_bias": "linear_attn.dt_bias"},
    turns=_turns,
)


def _delta_net(settings: HfSettings) -> DeltaNetConfig:
    key_heads = settings.dimension("linear_num_key_heads")
    value_heads = settings.multiple("linear_num_value_heads", of="linear_num_key_heads")
    key_dim, value_dim = map(settings.dimension, ("linear_key_head_dim", "linear_value_head_dim"))
    heads = DeltaShape(key_heads, value_heads, key_dim, value_dim)
    return DeltaNetConfig(heads, settings.taps("linear_conv_kernel_dim"), settings.rms_norm)


QWEN3_5 = Family(
    ("Qwen3_5ForCausalLM",),
    _QWEN3_5_LAYOUT,
    qk_norm=True,
    window=lambda settings: None,
    recurrent=RecurrentLayers(
        "linear_attention",
        lambda settings, layer: (layer + 1) % settings.get("full_attention_interval", Size) > 0,
        _delta_net,
    ),
    attention=lambda settings, layer, attention: replace(attention, output_gate=True),
    defaults={
        "vocab_size": 248320,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    supported={"attn_output_gate": [True], "output_gate_type": ["silu", "swish"]},
    partial_rope=True,
    # These share the frequencies among time, height and width, which are all equal for text.
    other_rope_keys=("mrope_section", "mrope_interleaved"),
)
QWEN3_5_MOE = replace(
    QWEN3_5,
    architectures=("Qwen3_5MoeForCausalLM",),
    layout=replace(
        _QWEN3_5_LAYOUT,
        modules={
            **_QWEN3_5_LAYOUT.modules,
            **{module: f"mlp.shared_expert.{module}_proj" for module in ("gate", "up", "down")},
            "router": "mlp.gate",
            "shared_gate": "mlp.shared_expert_gate",
        },
        bare_names={**_QWEN3_5_LAYOUT.bare_names, **fused_experts("mlp.experts")},
    ),
    feed_forward=lambda settings, layer: replace(
        settings.experts("moe_intermediate_size"),
        shared=MlpConfig(settings.dimension("shared_expert_intermediate_size")),
    ),
    defaults={
        **QWEN3_5.defaults,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    },
    supported={**QWEN3_5.supported, "mlp_only_layers": [[]], "norm_topk_prob": [True]},
)
