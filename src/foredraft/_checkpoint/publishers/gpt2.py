"""GPT-2, which has learned positions, LayerNorm and transposed matrices."""

from foredraft._checkpoint.family import Family
from foredraft._checkpoint.layouts import TensorLayout
from foredraft._checkpoint.tensors import StoredTensors, Transposed


def _prepare(stored: StoredTensors) -> StoredTensors:
    """Transposes the layers' matrices, and cuts c_attn into its query, key and value."""
    tensors: StoredTensors = {}
    for full_name, tensor in stored.items():
        name = full_name.removeprefix("transformer.")
        if ".c_attn." in name and tensor.shape:
            for part in range(3):
                part_name = name.replace(".c_attn.", f".c_attn[{part}].")
                tensors[part_name] = Transposed.part_of(tensor, part, 3)
        elif ".c_" in name and tensor.shape:
            tensors[name] = Transposed.part_of(tensor, 0, 1)
        elif not name.endswith((".attn.bias", ".attn.masked_bias")):  # These are causal masks.
            tensors[name] = tensor
    return tensors


_LAYOUT = TensorLayout(
    "h.{}.",
    {
        "embedding": "wte",
        "positions": "wpe",
        "mixer_norm": "ln_1",
        "query": "attn.c_attn[0]",
        "key": "attn.c_attn[1]",
        "value": "attn.c_attn[2]",
        "attention_out": "attn.c_proj",
        "feed_forward_norm": "ln_2",
        "up": "mlp.c_fc",
        "down": "mlp.c_proj",
        "final_norm": "ln_f",
        "output": "lm_head",
    },
    _prepare,
)

GPT2 = Family(
    ("GPT2LMHeadModel",),
    _LAYOUT,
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
)
