"""A dense MLP, as a layer's feed-forward part."""

from collections.abc import Iterator
from dataclasses import dataclass

from foredraft._models.layer_ops import LayerOps
from foredraft._models.ops import Activation, TensorT
from foredraft._models.tensor_spec import EvenSplit, TensorSpec, linear_specs


@dataclass(frozen=True)
class MlpConfig:
    """Implements FeedForward: down(activation(gate(x)) * up(x)), or down(activation(up(x)))."""

    intermediate_size: int
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False

    def tensors(self, hidden_size: int) -> Iterator[TensorSpec]:
        size = self.intermediate_size
        if self.gated:
            yield from linear_specs("gate", size, hidden_size, EvenSplit(0), has_bias=self.bias)
        yield from linear_specs("up", size, hidden_size, EvenSplit(0), has_bias=self.bias)
        yield from linear_specs("down", hidden_size, size, EvenSplit(1), has_bias=self.bias)

    def forward(
        self, layer: LayerOps[TensorT], x: TensorT, stream: TensorT, residual: TensorT | None
    ) -> TensorT:
        inputs = layer.linear(x, "gate", "up") if self.gated else layer.linear(x, "up")
        hidden = layer.ops.activate(self.activation, *inputs)  # [rows, intermediate_size]
        [output] = layer.linear(hidden, "down", residual=residual)
        return output
