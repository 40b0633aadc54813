"""Tiny checkpoints of every family that GGUF can hold, with rows that are whole Q8_0 blocks."""

from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.source import open_source
from support.families import RELEASED, SMALL
from support.kernels import relative_error

_SIZES = {"hidden_size": 64, "intermediate_size": 96}
_EXPERTS = {"moe_intermediate_size": 32}
_QWEN3_5 = {"head_dim": 48, "linear_value_head_dim": 16}
_GEMMA4 = {"head_dim": 16, "global_head_dim": 32}
# Besides sizes, these undo the rare settings of SMALL for which GGUF has no key.
_CHANGES = {
    "llama2": {},
    "llama3": {},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {"head_dim": 48},
    "qwen3_moe": RELEASED["qwen3_moe"] | _SIZES | _EXPERTS | {"head_dim": 48},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 64},
    "gemma3": {
        "num_hidden_layers": 6,
        "sliding_window_pattern": 6,
        "sliding_window": 40,
        "head_dim": 16,
        "query_pre_attn_scalar": 16,
    },
    "gemma4": _GEMMA4 | {"hidden_size_per_layer_input": 32},
    "gemma4_moe": _GEMMA4 | _EXPERTS,
    "gpt_oss": {"head_dim": 16},
    "lfm2": {"block_multiple_of": 32},
    "ministral3": {},
    "smollm3": RELEASED["smollm3"] | _SIZES | {"use_sliding_window": False, "sliding_window": None},
    "granite": {},
    "granitemoe": {},
}
CONVERTIBLE = {name: SMALL[name] | _SIZES | changes for name, changes in _CHANGES.items()}


def worst_weight_error(path, exact_path):
    """Compares the tensors of two files as the model gets them, after any splitting."""
    ours, exact = (read_checkpoint(open_source(str(each))).tensors for each in (path, exact_path))
    return max(
        relative_error(ours[name].read_floats(), exact[name].read_floats()) for name in exact
    )
