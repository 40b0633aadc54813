"""A model's architecture as data: its layers, their parts, and the tensors that they declare."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from foredraft._models.cache_shapes import KvShape, RecurrentShape
from foredraft._models.layer_inputs import LayerInputsConfig
from foredraft._models.layer_ops import LayerOps, NormConfig
from foredraft._models.ops import TensorT
from foredraft._models.rope import RopeFrequencies
from foredraft._models.tensor_spec import (
    Replicated,
    TensorSpec,
    TensorSplit,
    VocabularySplit,
    float_spec,
    tensor_name,
)


class Mixer(Protocol):
    """The part of a layer through which a token sees earlier tokens. It is a frozen dataclass.

    It runs in two steps, because the rows that need no logits are dropped between them, in the
    last layer that writes to the cache.
    """

    @property
    def kv_shape(self) -> KvShape | None:
        """What it keeps in the KV cache for each token, or None if it keeps nothing there."""

    @property
    def recurrences(self) -> Mapping[str, RecurrentShape]:
        """Its states of a fixed size, each under the module that its operation is given."""

    @property
    def rope_frequencies(self) -> RopeFrequencies:
        """The frequencies that it passes to `LayerOps.rotary`. They are empty if it has no rope."""

    def tensors(self, hidden_size: int) -> Iterator[TensorSpec]: ...

    def mix(self, layer: LayerOps[TensorT], x: TensorT) -> TensorT:
        """Does all the work that involves other rows or the cache."""

    def project(
        self, layer: LayerOps[TensorT], mixed: TensorT, residual: TensorT | None
    ) -> TensorT:
        """Maps each row that `mix` returned to the hidden size, and adds `residual`."""


class FeedForward(Protocol):
    """The part of a layer that treats each token by itself. It is a frozen dataclass."""

    def tensors(self, hidden_size: int) -> Iterator[TensorSpec]: ...

    def forward(
        self, layer: LayerOps[TensorT], x: TensorT, stream: TensorT, residual: TensorT | None
    ) -> TensorT:
        """Returns the part's output plus `residual`, so that its last matmul can do the sum.

        x is the residual stream after the layer's norm, and `stream` is the same before it.
        """


@dataclass(frozen=True)
class LayerConfig:
    """A mixer and then a feed-forward part. Each of the two updates the residual stream x:

    x = x + residual_scale * post_norm(part(norm(x)))
    """

    mixer: Mixer
    feed_forward: FeedForward
    norm: NormConfig
    post_norms: bool = False  # If false, post_norm is the identity.
    residual_scale: float = 1.0
    output_scale: bool = False  # Last of all, a learned number multiplies the whole stream.

    def tensors(self, hidden_size: int) -> Iterator[TensorSpec]:
        yield from self.norm.tensors("mixer_norm", hidden_size)
        yield from self.mixer.tensors(hidden_size)
        if self.post_norms:
            yield from self.norm.tensors("mixer_post_norm", hidden_size)
        yield from self.norm.tensors("feed_forward_norm", hidden_size)
        yield from self.feed_forward.tensors(hidden_size)
        if self.post_norms:
            yield from self.norm.tensors("feed_forward_post_norm", hidden_size)
        if self.output_scale:
            yield float_spec("output_scale", (1,))


@dataclass(frozen=True)
class ModelConfig:
    """Everything but the weights that decides a model's logits."""

    vocabulary: int
    hidden_size: int
    max_context: int
    layer_configs: tuple[LayerConfig, ...]
    final_norm: NormConfig
    tied_output: bool = False  # The embedding table also gives the logits.
    learned_positions: bool = False  # A second table, indexed by position, adds to the embeddings.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # Logits become cap * tanh(logit / cap).
    layer_inputs: LayerInputsConfig | None = None
    overflows_float16: bool = False  # Its activations can exceed 65,504, the largest float16.
    trimmed_vocabulary: int | None = None  # A draft may score only this many tokens in each pass.

    @property
    def output_table(self) -> str:
        return "embedding" if self.tied_output else "output"

    @property
    def layers(self) -> int:
        return len(self.layer_configs)

    @cached_property
    def kv_shapes(self) -> Mapping[int, KvShape]:
        """What each layer that has a KV cache of its own keeps there, by the layer's index."""
        shapes = enumerate(layer.mixer.kv_shape for layer in self.layer_configs)
        return {index: shape for index, shape in shapes if shape}

    @cached_property
    def recurrences(self) -> Mapping[str, RecurrentShape]:
        """Every state of a fixed size, by the name of the weight that its operation is given."""
        return {
            tensor_name(module, index): shape
            for index, layer in enumerate(self.layer_configs)
            for module, shape in layer.mixer.recurrences.items()
        }

    @property
    def window(self) -> int | None:
        """The longest sliding window, or None if no layer has one."""
        return max((each.window for each in self.kv_shapes.values() if each.window), default=None)

    @cached_property
    def last_cached_layer(self) -> int:
        """The last layer that writes to the cache. Later ones only read other layers' caches."""
        mixers = enumerate(layer.mixer for layer in self.layer_configs)
        return max(index for index, mixer in mixers if mixer.kv_shape or mixer.recurrences)

    @cached_property
    def tensors(self) -> Mapping[str, TensorSpec]:
        """Every tensor of the model by name, in the order in which a pass uses them."""
        specs: dict[str, TensorSpec] = {}
        for spec in self._declare_tensors():
            if spec.name in specs:
                raise ValueError(f"the tensor {spec.name} is declared twice")
            specs[spec.name] = spec
        return specs

    @cached_property
    def ropes(self) -> tuple[RopeFrequencies, ...]:
        """The distinct ropes of the layers. A pass computes the cosines and sines of each once."""
        distinct = dict.fromkeys(layer.mixer.rope_frequencies for layer in self.layer_configs)
        return tuple(frequencies for frequencies in distinct if frequencies)

    def _declare_tensors(self) -> Iterator[TensorSpec]:
        yield self.table_spec("embedding", self.vocabulary, VocabularySplit())
        if self.learned_positions:
            yield self.table_spec("positions", self.max_context, Replicated())
        if inputs := self.layer_inputs:
            yield from inputs.tensors(self.vocabulary, self.hidden_size, self.layers)
        for index, layer in enumerate(self.layer_configs):
            for spec in layer.tensors(self.hidden_size):
                yield replace(spec, layer=index)
            for spec in inputs.layer_tensors(self.hidden_size) if inputs else ():
                yield replace(spec, layer=index)
        yield from self.final_norm.tensors("final_norm", self.hidden_size)
        if not self.tied_output:
            yield self.table_spec("output", self.vocabulary, VocabularySplit())

    def table_spec(self, module: str, rows: int, split: TensorSplit) -> TensorSpec:
        # Tables lose the most accuracy at four bits. They are not trained, because most of their
        # rows would see too few tokens to learn from.
        return TensorSpec(module, (rows, self.hidden_size), split, "int8", trainable=False)
