"""How GGUF files name their tensors. Families share most names, and differ in those of norms."""

from dataclasses import replace

from foredraft._checkpoint.layouts import TensorLayout
from foredraft._checkpoint.publishers import qwen

_CONVOLVED = ("delta_query", "delta_key", "delta_value")

GGUF_LAYOUT = TensorLayout(
    "blk.{}.",
    {
        "embedding": "token_embd",
        "mixer_norm": "attn_norm",
        "query": "attn_q",
        "key": "attn_k",
        "value": "attn_v",
        "query_norm": "attn_q_norm",
        "key_norm": "attn_k_norm",
        "sinks": "attn_sinks",
        "attention_out": "attn_output",
        "feed_forward_norm": "ffn_norm",
        "gate": "ffn_gate",
        "up": "ffn_up",
        "down": "ffn_down",
        "router": "ffn_gate_inp",
        "expert_gate": "ffn_gate_exps",
        "expert_up": "ffn_up_exps",
        "expert_down": "ffn_down_exps",
        "final_norm": "output_norm",
        "output": "output",
    },
)


def with_modules(layout: TensorLayout, **modules: str) -> TensorLayout:
    return replace(layout, modules={**layout.modules, **modules})


def with_fused_experts(layout: TensorLayout) -> TensorLayout:
    """The converter can store the experts' gate and up matrices as one tensor, in any family."""
    return with_modules(layout, expert_gate="ffn_gate_up_exps", expert_up="ffn_gate_up_exps")


GPT_OSS_LAYOUT = with_modules(GGUF_LAYOUT, feed_forward_norm="post_attention_norm")
LFM2_LAYOUT = with_modules(
    GGUF_LAYOUT,
    **dict.fromkeys(("conv_input_gate", "conv_output_gate", "conv_input"), "shortconv.in_proj"),
    conv="shortconv.conv",
    conv_out="shortconv.out_proj",
    final_norm="token_embd_norm",
)
GEMMA_LAYOUT = with_modules(
    replace(
        GGUF_LAYOUT,
        bare_names={"router_norm": "ffn_gate_inp.scale", "expert_scales": "ffn_down_exps.scale"},
    ),
    mixer_post_norm="post_attention_norm",
    feed_forward_post_norm="post_ffw_norm",
    mlp_post_norm="post_ffw_norm_1",
    experts_norm="pre_ffw_norm_2",
    experts_post_norm="post_ffw_norm_2",
    layer_embedding="per_layer_token_embd",
    layer_projection="per_layer_model_proj",
    layer_projection_norm="per_layer_proj_norm",
    layer_input_gate="inp_gate",
    layer_input_out="proj",
    layer_input_post_norm="post_norm",
    output_scale="layer_output_scale",
)
QWEN3_5_LAYOUT = with_modules(
    replace(
        GGUF_LAYOUT,
        bare_names={"delta_rate": "ssm_a", "delta_decay_bias": "ssm_dt.bias"},
        turns=qwen.QWEN3_5.layout.turns,
    ),
    attention_gate="attn_q",
    **dict.fromkeys(_CONVOLVED, "attn_qkv"),
    **{f"{module}_conv": "ssm_conv1d" for module in _CONVOLVED},
    delta_gate="attn_gate",
    delta_decay="ssm_alpha",
    delta_beta="ssm_beta",
    delta_norm="ssm_norm",
    delta_out="ssm_out",
    feed_forward_norm="post_attention_norm",
)
QWEN3_5_MOE_LAYOUT = with_modules(
    QWEN3_5_LAYOUT,
    **{module: f"ffn_{module}_shexp" for module in ("gate", "up", "down")},
    shared_gate="ffn_gate_inp_shexp",
)
