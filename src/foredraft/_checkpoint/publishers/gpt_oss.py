"""gpt-oss, which has attention sinks, and experts with biases and a clamped activation."""

from dataclasses import replace

from foredraft._checkpoint.family import Family
from foredraft._checkpoint.layouts import LLAMA_LAYOUT, fused_experts
from foredraft._checkpoint.tensors import StoredTensor, StoredTensors, Transposed

_EXPERTS = fused_experts("mlp.experts")


def _prepare(stored: StoredTensors) -> StoredTensors:
    """Transposes the experts, which are stored as [experts, inputs, outputs] unless in MXFP4."""

    def is_transposed(tensor: StoredTensor) -> bool:
        return len(tensor.shape) == 3 and tensor.dtype != "mxfp4"

    return {
        name: Transposed.part_of(tensor, 0, 1) if is_transposed(tensor) else tensor
        for name, tensor in stored.items()
    }


_LAYOUT = replace(
    LLAMA_LAYOUT,
    modules={**LLAMA_LAYOUT.modules, "router": "mlp.router"},
    prepare=_prepare,
    bare_names={
        "sinks": "self_attn.sinks",
        **_EXPERTS,
        **{f"{module}_bias": f"{name}_bias" for module, name in _EXPERTS.items()},
    },
    turns=lambda spec: spec.shape[1],  # The gate has the even outputs, and `up` the odd ones.
)

GPT_OSS = Family(
    ("GptOssForCausalLM",),
    _LAYOUT,
    overflows_float16=True,
    slides=lambda settings, layer: layer % 2 == 0,
    attention=lambda settings, layer, attention: replace(attention, sinks=True),
    feed_forward=lambda settings, layer: replace(
        settings.experts("intermediate_size"), activation="clamped_swiglu", bias=True
    ),
    defaults={
        "vocab_size": 201088,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "sliding_window": 128,
        "attention_bias": True,
        "num_experts": 128,
        "num_experts_per_tok": 4,
    },
    supported={"swiglu_alpha": [1.702], "swiglu_limit": [7]},
    default_rope={
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
)
