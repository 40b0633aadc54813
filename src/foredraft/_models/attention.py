"""Grouped-query attention, as a layer's mixer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from foredraft._models.cache_shapes import KvShape, RecurrentShape
from foredraft._models.layer_ops import LayerOps, NormConfig
from foredraft._models.ops import TensorT
from foredraft._models.rope import Rope, RopeFrequencies
from foredraft._models.tensor_spec import (
    KvHeadSplit,
    QueryHeadSplit,
    TensorSpec,
    float_spec,
    linear_specs,
)


class QueryScaling(NamedTuple):
    """Multiplies a query by 1 + slope * ln(1 + position // period), as Ministral 3 does."""

    slope: float
    period: int


@dataclass(frozen=True)
class AttentionConfig:
    """Implements Mixer."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float  # Multiplies the scores before the softmax.
    rope: Rope | None  # None leaves queries and keys unrotated.
    window: int | None = None  # How many tokens a query sees, itself included. None means all.
    qk_norm: NormConfig | None = None  # Normalises each head's query and key, before rope.
    qkv_bias: bool = False
    output_bias: bool = False
    output_gate: bool = False  # The result is multiplied by the sigmoid of one more projection.
    sinks: bool = False  # Each head has a logit that joins its softmax, and has no value.
    query_scaling: QueryScaling | None = None
    value_norm_epsilon: float | None = None  # If set, each value head gets a weightless RMSNorm.
    values_from_keys: bool = False  # The key's projection, before its norm, is also the value.
    # An earlier layer whose KV cache this one reads. It then computes no keys or values.
    kv_source: int | None = None

    @property
    def kv_shape(self) -> KvShape | None:
        is_own = self.kv_source is None
        return KvShape(self.kv_heads, self.head_dim, self.window) if is_own else None

    @property
    def recurrences(self) -> Mapping[str, RecurrentShape]:
        return {}

    @cached_property
    def rope_frequencies(self) -> RopeFrequencies:
        return self.rope.frequencies(self.head_dim) if self.rope else ()

    def tensors(self, hidden_size: int) -> Iterator[TensorSpec]:
        q_size, kv_size = self.heads * self.head_dim, self.kv_heads * self.head_dim
        q_split = QueryHeadSplit(0, self.heads, self.kv_heads)
        for module in self._projections:
            is_kv = module in ("key", "value")
            size, split = (kv_size, KvHeadSplit(self.kv_heads)) if is_kv else (q_size, q_split)
            yield from linear_specs(module, size, hidden_size, split, has_bias=self.qkv_bias)
        if self.qk_norm:
            yield from self.qk_norm.tensors("query_norm", self.head_dim)
            if self.kv_source is None:
                yield from self.qk_norm.tensors("key_norm", self.head_dim)
        if self.sinks:
            yield float_spec("sinks", (self.heads,), q_split)
        out_split = QueryHeadSplit(1, self.heads, self.kv_heads)
        yield from linear_specs(
            "attention_out", hidden_size, q_size, out_split, has_bias=self.output_bias
        )

    def mix(self, layer: LayerOps[TensorT], x: TensorT) -> TensorT:
        ops = layer.ops
        projected = dict(zip(self._projections, layer.linear(x, *self._projections), strict=True))
        if self.kv_source is None:
            self.write_kv(layer, projected["key"], projected.get("value", projected["key"]))
        q = self._norm_and_rotate(layer, projected["query"], "query_norm")
        if self.query_scaling:
            q = ops.multiply(q, ops.position_factors(*self.query_scaling))
        scale = self.scale
        if self.rope and self.rope.fraction == 1:
            scale *= self.rope.scaling.amplitude**2  # The same as scaling both q and k.
        sinks = layer.name("sinks") if self.sinks else None
        mixed = layer.attention(q, self.kv_source, scale, sinks)  # [rows, heads * head_dim]
        if self.output_gate:
            mixed = ops.activate("sigmoid", projected["attention_gate"], mixed)
        return mixed

    def write_kv(self, layer: LayerOps[TensorT], k: TensorT, v: TensorT) -> None:
        """Caches the projections k and v, after their norms and rope."""
        if self.value_norm_epsilon:
            v = layer.ops.fixed_norm(v, self.head_dim, self.value_norm_epsilon, 1)
        layer.write_kv(self._norm_and_rotate(layer, k, "key_norm"), v)

    def project(
        self, layer: LayerOps[TensorT], mixed: TensorT, residual: TensorT | None
    ) -> TensorT:
        [output] = layer.linear(mixed, "attention_out", residual=residual)
        return output

    @property
    def _projections(self) -> list[str]:
        """The matrices that read the layer's input."""
        modules = ["query"]
        if self.kv_source is None:
            modules += ["key"] if self.values_from_keys else ["key", "value"]
        return [*modules, "attention_gate"] if self.output_gate else modules

    def _norm_and_rotate(self, layer: LayerOps[TensorT], x: TensorT, norm: str) -> TensorT:
        if self.qk_norm:
            x = layer.norm(x, norm, self.qk_norm)
        if not self.rope:
            return x
        # The amplitude applies only to the rotated dimensions. If that is all, `mix` applies it.
        amplitude = 1 if self.rope.fraction == 1 else self.rope.scaling.amplitude
        return layer.rotary(x, self.rope_frequencies, self.head_dim, amplitude)
