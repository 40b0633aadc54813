"""Mixtures of experts, as a layer's feed-forward part."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from foredraft._models.layer_ops import LayerOps, NormConfig
from foredraft._models.mlp import MlpConfig
from foredraft._models.ops import Activation, ExpertWeights, TensorT
from foredraft._models.tensor_spec import (
    EvenSplit,
    Replicated,
    TensorSpec,
    float_spec,
    linear_specs,
)

_MATRICES = ("expert_gate", "expert_up", "expert_down")


@dataclass(frozen=True)
class ExpertsConfig:
    """Implements FeedForward. A router sends each token to `top_k` of `count` gated MLPs."""

    count: int
    top_k: int
    intermediate_size: int
    activation: Activation = "silu"
    renormalize: bool = True  # The chosen experts' probabilities are rescaled to sum to 1.
    bias: bool = False  # For the router and for the experts' matrices.
    scaled: bool = False  # Each expert's output has a learned factor.
    shared: MlpConfig | None = None  # Every token also goes through this, under a sigmoid gate.

    def tensors(self, hidden_size: int) -> Iterator[TensorSpec]:
        yield from self._router_specs("router", self.count, hidden_size, has_bias=self.bias)
        # Each rank holds a slice of every expert, so the ranks' work is equal however rows route.
        size = self.intermediate_size
        sides = [(size, hidden_size), (size, hidden_size), (hidden_size, size)]
        for module, shape, axis in zip(_MATRICES, sides, (1, 1, 2), strict=True):
            matrices = TensorSpec(
                module, (self.count, *shape), EvenSplit(axis), "int4", True, top_k=self.top_k
            )
            yield matrices
            if self.bias:
                split = EvenSplit(1) if axis == 1 else Replicated()
                yield replace(float_spec(module, matrices.shape[:2], split), is_bias=True)
        if self.scaled:
            yield float_spec("expert_scales", (self.count,))
        if self.shared:
            yield from self.shared.tensors(hidden_size)
            yield from self._router_specs("shared_gate", 1, hidden_size, has_bias=False)

    def forward(
        self, layer: LayerOps[TensorT], x: TensorT, stream: TensorT, residual: TensorT | None
    ) -> TensorT:
        ops = layer.ops
        output = self.route(layer, x, router_input=x)
        if self.shared:
            [gate] = layer.linear(x, "shared_gate")
            shared = self.shared.forward(layer, x, stream, None)
            output = ops.add(output, ops.multiply(shared, ops.activate("sigmoid", gate)))
        return output if residual is None else ops.add(residual, output)

    def route(self, layer: LayerOps[TensorT], x: TensorT, router_input: TensorT) -> TensorT:
        """Returns the weighted sum of the chosen experts' outputs."""
        weights = self.weight_names(layer.name)
        [logits] = layer.linear(router_input, "router")
        return layer.ops.experts(
            x, logits, weights, self.activation, self.top_k, renormalize=self.renormalize
        )

    def weight_names(self, name: Callable[..., str]) -> ExpertWeights:
        """`name` is a layer's `LayerOps.name`, which gives a module's tensor in that layer."""
        gate, up, down = map(name, _MATRICES)
        gate_bias, up_bias, down_bias = (name(each, is_bias=True) for each in _MATRICES)
        biases = (gate_bias, up_bias, down_bias) if self.bias else None
        return ExpertWeights(gate, up, down, biases, name("expert_scales") if self.scaled else None)

    @staticmethod
    def _router_specs(
        module: str, outputs: int, inputs: int, *, has_bias: bool
    ) -> Iterator[TensorSpec]:
        """A router is never quantized, because a small error there picks another expert."""
        return linear_specs(
            module, outputs, inputs, Replicated(), has_bias=has_bias, narrowest="float"
        )


@dataclass(frozen=True)
class MlpWithExpertsConfig:
    """Implements FeedForward, as Gemma 4 does: the sum of a dense MLP and a mixture of experts.

    The MLP, the experts and the router each read the residual stream through a norm of their own.
    """

    mlp: MlpConfig
    experts: ExpertsConfig
    norm: NormConfig
    router_scale: float  # Multiplies the router's input.

    def tensors(self, hidden_size: int) -> Iterator[TensorSpec]:
        yield from self.mlp.tensors(hidden_size)
        for module in ("mlp_post_norm", "router_norm", "experts_norm", "experts_post_norm"):
            yield from self.norm.tensors(module, hidden_size)
        yield from self.experts.tensors(hidden_size)

    def forward(
        self, layer: LayerOps[TensorT], x: TensorT, stream: TensorT, residual: TensorT | None
    ) -> TensorT:
        dense = layer.norm(self.mlp.forward(layer, x, stream, None), "mlp_post_norm", self.norm)
        router_input = layer.scale(layer.norm(stream, "router_norm", self.norm), self.router_scale)
        experts_input = layer.norm(stream, "experts_norm", self.norm)
        routed = self.experts.route(layer, experts_input, router_input)
        output = layer.ops.add(dense, layer.norm(routed, "experts_post_norm", self.norm))
        return output if residual is None else layer.ops.add(residual, output)
