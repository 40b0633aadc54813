"""Granite 3, dense and with experts. It adds four multipliers to Llama."""

from dataclasses import replace

from foredraft._checkpoint.family import Family
from foredraft._checkpoint.layouts import LLAMA_LAYOUT
from foredraft._checkpoint.tensors import StoredTensors

GRANITE = Family(
    ("GraniteForCausalLM",),
    embedding_scale=lambda settings: settings.factor("embedding_multiplier", 1),
    attention_scale=lambda settings: settings.factor("attention_multiplier", 1),
    residual_scale=lambda settings: settings.factor("residual_multiplier", 1),
    logit_scale=lambda settings: 1 / settings.factor("logits_scaling", 1),
    supported={"sliding_window": []},
)


def _prepare_moe(stored: StoredTensors) -> StoredTensors:
    """Trainers that save a state dict use transformers' own names, and not the published ones."""
    return {
        name.replace(".experts.gate_up_proj", ".input_linear.weight")
        .replace(".experts.down_proj", ".output_linear.weight")
        .replace(".router.weight", ".router.layer.weight"): tensor
        for name, tensor in stored.items()
    }


GRANITE_MOE = replace(
    GRANITE,
    architectures=("GraniteMoeForCausalLM",),
    layout=replace(
        LLAMA_LAYOUT,
        modules={
            **LLAMA_LAYOUT.modules,
            "router": "block_sparse_moe.router.layer",
            "expert_gate": "block_sparse_moe.input_linear",
            "expert_up": "block_sparse_moe.input_linear",
            "expert_down": "block_sparse_moe.output_linear",
        },
        prepare=_prepare_moe,
    ),
    feed_forward=lambda settings, layer: settings.experts("intermediate_size"),
    defaults={"num_experts": 8, "num_experts_per_tok": 2},
)
