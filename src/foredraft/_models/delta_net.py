"""The gated delta net (Yang et al., 2024), as a layer's mixer. Qwen3.5 uses it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from foredraft._models.cache_shapes import ConvolutionShape, DeltaShape, KvShape, RecurrentShape
from foredraft._models.layer_ops import LayerOps, NormConfig
from foredraft._models.ops import TensorT
from foredraft._models.rope import RopeFrequencies
from foredraft._models.tensor_spec import (
    KvHeadSplit,
    QueryHeadSplit,
    TensorSpec,
    TensorSplit,
    float_spec,
    linear_specs,
)

_L2_EPSILON = 1e-6  # Added to the sum of squares of each query and key head.


@dataclass(frozen=True)
class DeltaNetConfig:
    """Implements Mixer. Queries, keys and values each pass through a convolution and SiLU first."""

    heads: DeltaShape
    taps: int
    norm: NormConfig  # Of each head's output.

    @property
    def kv_shape(self) -> KvShape | None:
        return None

    @property
    def recurrences(self) -> Mapping[str, RecurrentShape]:
        convolutions = {
            f"{module}_conv": ConvolutionShape(size, self.taps)
            for module, (size, _) in self._convolved.items()
        }
        return {**convolutions, "delta_rate": self.heads}

    @property
    def rope_frequencies(self) -> RopeFrequencies:
        return ()

    def tensors(self, hidden_size: int) -> Iterator[TensorSpec]:
        for module, (size, split) in self._convolved.items():
            yield from linear_specs(module, size, hidden_size, split, has_bias=False)
            yield float_spec(f"{module}_conv", (size, self.taps), split)
        heads, (size, split) = self.heads.value_heads, self._convolved["delta_value"]
        yield from linear_specs("delta_gate", size, hidden_size, split, has_bias=False)
        # These two are tiny, and their errors would stay in the state for many tokens.
        for module, has_bias in (("delta_decay", True), ("delta_beta", False)):
            yield from linear_specs(
                module, heads, hidden_size, split, has_bias=has_bias, narrowest="int8"
            )
        yield float_spec("delta_rate", (heads,), split)
        yield from self.norm.tensors("delta_norm", self.heads.value_dim)
        out_split = replace(self._value_split, axis=1)
        yield from linear_specs("delta_out", hidden_size, size, out_split, has_bias=False)

    def mix(self, layer: LayerOps[TensorT], x: TensorT) -> TensorT:
        ops, key_dim = layer.ops, self.heads.key_dim
        *inputs, gate, decay, beta = layer.linear(
            x, *self._convolved, "delta_gate", "delta_decay", "delta_beta"
        )
        q, k, v = (
            ops.activate("silu", layer.convolve(each, f"{module}_conv"))
            for module, each in zip(self._convolved, inputs, strict=True)
        )
        # A head of unit length is its RMSNorm over sqrt(key_dim). Queries are divided by it twice.
        q = ops.fixed_norm(q, key_dim, _L2_EPSILON / key_dim, 1 / key_dim)
        k = ops.fixed_norm(k, key_dim, _L2_EPSILON / key_dim, key_dim**-0.5)
        outputs = ops.delta_rule(q, k, v, decay, beta, layer.name("delta_rate"))
        return ops.activate("silu", gate, layer.norm(outputs, "delta_norm", self.norm))

    def project(
        self, layer: LayerOps[TensorT], mixed: TensorT, residual: TensorT | None
    ) -> TensorT:
        [output] = layer.linear(mixed, "delta_out", residual=residual)
        return output

    @property
    def _value_split(self) -> QueryHeadSplit:
        """Value heads share key heads, as attention's query heads share KV heads."""
        return QueryHeadSplit(0, self.heads.value_heads, self.heads.key_heads)

    @property
    def _convolved(self) -> dict[str, tuple[int, TensorSplit]]:
        """The size and split of each projection that is convolved."""
        heads = self.heads
        keys = heads.key_heads * heads.key_dim, KvHeadSplit(heads.key_heads)
        values = heads.value_heads * heads.value_dim, self._value_split
        return {"delta_query": keys, "delta_key": keys, "delta_value": values}
