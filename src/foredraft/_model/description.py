"""A transformer's shape, read from config.json."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from foredraft._errors import ForedraftError
from foredraft._options import Size, checked

Shape = tuple[int, ...]

_Side = Annotated[int, Meta(ge=1, le=2**24)]
_Positive = Annotated[float, Meta(gt=0, le=1e30)]

# Settings that change the arithmetic, each with the values that the transformer implements. Absent
# and null are always fine.
_SUPPORTED: dict[str, list[Any]] = {
    "architectures": [["LlamaForCausalLM"], ["LLaMAForCausalLM"]],
    "hidden_act": ["silu", "swish"],
    "attention_bias": [False],
    "mlp_bias": [False],
    "sliding_window": [],
    "quantization_config": [],
    "partial_rotary_factor": [1],
    "rope_interleaved": [False],
}
_PLAIN_ROPE = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}


@dataclass(frozen=True)
class Description:
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    max_context: int
    norm_epsilon: float
    rope_theta: float
    tied_output: bool

    def tensors(self) -> Iterator[tuple[str, str, Shape]]:
        """Each weight's name here, its name in a Hugging Face checkpoint, and its shape."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        yield "embedding", "model.embed_tokens.weight", (self.vocabulary, self.width)
        for layer in range(self.layers):
            for name, stored, shape in (
                ("attention_norm", "input_layernorm", (self.width,)),
                ("query", "self_attn.q_proj", (queries, self.width)),
                ("key", "self_attn.k_proj", (keys, self.width)),
                ("value", "self_attn.v_proj", (keys, self.width)),
                ("attention_out", "self_attn.o_proj", (self.width, queries)),
                ("mlp_norm", "post_attention_layernorm", (self.width,)),
                ("gate", "mlp.gate_proj", (self.mlp_width, self.width)),
                ("up", "mlp.up_proj", (self.mlp_width, self.width)),
                ("down", "mlp.down_proj", (self.width, self.mlp_width)),
            ):
                yield f"{layer}.{name}", f"model.layers.{layer}.{stored}.weight", shape
        yield "final_norm", "model.norm.weight", (self.width,)
        if not self.tied_output:
            yield "output", "lm_head.weight", (self.vocabulary, self.width)


def describe(config: dict[str, Any], model: str) -> Description:
    """Refuses by name whatever is not implemented: ignoring a setting would give wrong text."""

    def setting(name: str, annotation: Any, default: Any = None) -> Any:
        value = default if config.get(name) is None else config[name]
        return checked(f"{name} in config.json of {model}", value, annotation)

    def refuse(name: str) -> ForedraftError:
        return ForedraftError(f"{model} sets {name} to {config[name]!r}, which is not supported")

    if config.get("model_type") != "llama":
        raise ForedraftError(
            f"{model} has the architecture {config.get('model_type')!r}; only 'llama' is supported"
        )
    for name, values in _SUPPORTED.items():
        if config.get(name) not in [None, *values]:
            raise refuse(name)
    # Current transformers writes rope_parameters; older releases, rope_theta and rope_scaling.
    for name in ("rope_scaling", "rope_parameters"):
        rope = setting(name, dict[str, Any], {})
        if any(key != "rope_theta" and item != _PLAIN_ROPE.get(key) for key, item in rope.items()):
            raise refuse(name)
        if "rope_theta" in rope:
            config = config | {"rope_theta": rope["rope_theta"]}

    width, heads = setting("hidden_size", _Side), setting("num_attention_heads", _Side)
    description = Description(
        vocabulary=setting("vocab_size", _Side),
        width=width,
        mlp_width=setting("intermediate_size", _Side),
        layers=setting("num_hidden_layers", _Side),
        heads=heads,
        kv_heads=setting("num_key_value_heads", _Side, heads),
        head_size=setting("head_dim", _Side, width // heads),
        max_context=setting("max_position_embeddings", Size, 2048),
        norm_epsilon=setting("rms_norm_eps", _Positive, 1e-6),
        rope_theta=setting("rope_theta", _Positive, 10000.0),
        tied_output=setting("tie_word_embeddings", bool, False),
    )
    if heads % description.kv_heads or description.head_size % 2:
        raise ForedraftError(
            f"config.json of {model} is inconsistent: num_attention_heads must be a multiple of "
            "num_key_value_heads, and the head size must be even"
        )
    return description
