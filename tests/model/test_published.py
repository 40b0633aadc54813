"""The settings of published models give the numbers of parameters that those models have.

Each count is the text model's, as transformers builds it, with Gemma 4's layer scalars.
"""

import math

import pytest

from foredraft._checkpoint.hf_config import parse_config

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")
HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")


def settings(model_type, sizes, heads, **others):
    named = [*zip(SIZES, sizes, strict=True), *zip(HEADS, heads, strict=True)]
    return {"model_type": model_type} | {key: value for key, value in named if value} | others


def qwen3_5(model_type, sizes, heads, value_heads, **others):
    rope = {"rope_type": "default", "rope_theta": 10**7, "partial_rotary_factor": 0.25}
    text = settings(
        f"{model_type}_text",
        (248320, *sizes),
        (*heads, 256),
        full_attention_interval=4,
        attn_output_gate=True,
        linear_conv_kernel_dim=4,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_num_key_heads=16,
        linear_num_value_heads=value_heads,
        max_position_embeddings=262144,
        mlp_only_layers=[],
        mtp_num_hidden_layers=1,
        rope_parameters=rope | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
        **others,
    )
    return {"model_type": model_type, "text_config": text, "tie_word_embeddings": False}


def gemma4(model_type, sizes, heads, period, **others):
    full = {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25}
    types = ["sliding_attention"] * (period - 1) + ["full_attention"]
    text = settings(
        f"{model_type}_text",
        (262144, *sizes),
        (*heads, 256),
        global_head_dim=512,
        layer_types=types * (sizes[-1] // period),
        final_logit_softcapping=30.0,
        rope_parameters={
            "full_attention": full,
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
        **others,
    )
    return {"model_type": model_type, "text_config": text, "tie_word_embeddings": True}


def ministral3(sizes, theta, factor, trained, **others):
    rope = {
        "type": "yarn",
        "rope_type": "yarn",
        "rope_theta": theta,
        "factor": factor,
        "original_max_position_embeddings": trained,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    }
    text = settings("ministral3", (131072, *sizes), (32, 8, 128), rope_parameters=rope)
    text["max_position_embeddings"] = int(factor * trained)
    return {"model_type": "mistral3", "text_config": text} | others


def gpt_oss(layers, experts):
    yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    return settings(
        "gpt_oss",
        (201088, 2880, 2880, layers),
        (64, 8, 64),
        num_local_experts=experts,
        num_experts_per_tok=4,
        rope_theta=150000,
        rope_scaling=yarn | {"truncate": False},
        sliding_window=128,
        swiglu_limit=7.0,
    )


SMALL_GEMMA = {"hidden_size_per_layer_input": 256, "sliding_window": 512}
LARGE_GEMMA = {
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
    "max_position_embeddings": 262144,
}
PUBLISHED = {
    "granite-3.1-1b-a400m": settings(
        "granitemoe",
        (49155, 1024, 512, 24),
        (16, 8, None),
        num_local_experts=32,
        num_experts_per_tok=8,
        tie_word_embeddings=True,
    ),
    "Qwen3-30B-A3B": settings(
        "qwen3_moe",
        (151936, 2048, 6144, 48),
        (32, 4, 128),
        num_experts=128,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
    "Qwen3.6-27B": qwen3_5("qwen3_5", (5120, 17408, 64), (24, 4), 48, output_gate_type="swish"),
    "Qwen3.5-35B-A3B": qwen3_5(
        "qwen3_5_moe",
        (2048, None, 40),
        (16, 2),
        32,
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
    ),
    "gemma-4-E2B": gemma4(
        "gemma4",
        (1536, 6144, 35),
        (8, 1),
        5,
        num_kv_shared_layers=20,
        use_double_wide_mlp=True,
        **SMALL_GEMMA,
    ),
    "gemma-4-E4B": gemma4(
        "gemma4", (2560, 10240, 42), (8, 2), 6, num_kv_shared_layers=18, **SMALL_GEMMA
    ),
    "gemma-4-12B": gemma4(
        "gemma4_unified", (3840, 15360, 48), (16, 8), 6, num_global_key_value_heads=1, **LARGE_GEMMA
    ),
    "gemma-4-26B-A4B": gemma4(
        "gemma4",
        (2816, 2112, 30),
        (16, 8),
        6,
        num_global_key_value_heads=2,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
        **LARGE_GEMMA,
    ),
    "gemma-4-31B": gemma4(
        "gemma4", (5376, 21504, 60), (32, 16), 6, num_global_key_value_heads=4, **LARGE_GEMMA
    ),
    "gpt-oss-20b": gpt_oss(24, 32),
    "gpt-oss-120b": gpt_oss(36, 128),
    "LFM2-1.2B": settings(
        "lfm2",
        (65536, 2048, None, 16),
        (32, 8, None),
        block_ff_dim=12288,
        block_auto_adjust_ff_dim=True,
        block_multiple_of=256,
        full_attn_idxs=[2, 5, 8, 10, 12, 14],
    ),
    "Ministral-3-3B": ministral3((3072, 9216, 26), 1e6, 16.0, 16384, tie_word_embeddings=True),
    "Devstral-Small-2-24B": ministral3(
        (5120, 32768, 40), 1e8, 48.0, 8192, tie_word_embeddings=False
    ),
}
PARAMETERS = {
    "granite-3.1-1b-a400m": 1_334_628_352,
    "Qwen3-30B-A3B": 30_532_122_624,
    "Qwen3.6-27B": 26_895_998_464,
    "Qwen3.5-35B-A3B": 34_660_610_688,
    "gemma-4-E2B": 4_628_569_379,
    "gemma-4-E4B": 7_463_013_418,
    "gemma-4-12B": 11_907_350_320,
    "gemma-4-26B-A4B": 25_233_141_790,
    "gemma-4-31B": 30_697_345_340,
    "gpt-oss-20b": 20_914_757_184,
    "gpt-oss-120b": 116_829_156_672,
    "LFM2-1.2B": 1_170_340_608,
    "Ministral-3-3B": 3_429_006_336,
    "Devstral-Small-2-24B": 23_572_403_200,
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_declared_tensors_add_up_to_the_published_model(name, caplog):
    config = parse_config(PUBLISHED[name], name)
    assert sum(math.prod(spec.shape) for spec in config.tensors.values()) == PARAMETERS[name]
    assert not caplog.records
