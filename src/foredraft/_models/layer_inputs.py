"""Per-layer embeddings, which give each layer of the small Gemma 4 models an input of its own."""

from collections.abc import Iterator
from dataclasses import dataclass

from foredraft._models.layer_ops import LayerOps, NormConfig
from foredraft._models.ops import Activation, TensorT
from foredraft._models.tensor_spec import Replicated, TensorSpec, linear_specs


@dataclass(frozen=True)
class LayerInputsConfig:
    size: int  # Of one layer's input.
    activation: Activation
    norm: NormConfig

    def tensors(self, vocabulary: int, hidden_size: int, layers: int) -> Iterator[TensorSpec]:
        """The tensors outside the layers."""
        width = layers * self.size
        # The table is about half of the model, and a token needs only one row of it.
        yield TensorSpec(
            "layer_embedding", (vocabulary, width), Replicated(), "float", False, on_disk=True
        )
        yield from self._linear_specs("layer_projection", width, hidden_size)
        yield from self.norm.tensors("layer_projection_norm", self.size)

    def layer_tensors(self, hidden_size: int) -> Iterator[TensorSpec]:
        yield from self._linear_specs("layer_input_gate", self.size, hidden_size)
        yield from self._linear_specs("layer_input_out", hidden_size, self.size)
        yield from self.norm.tensors("layer_input_post_norm", hidden_size)

    def embed(self, outer: LayerOps[TensorT], embeddings: TensorT, hidden_size: int) -> TensorT:
        """Returns the inputs of all the layers, as [rows, layers * size]."""
        looked_up = outer.scale(outer.ops.embed("layer_embedding"), self.size**0.5)
        [projected] = outer.linear(embeddings, "layer_projection")
        projected = outer.scale(projected, hidden_size**-0.5)
        projected = outer.norm(projected, "layer_projection_norm", self.norm)
        return outer.scale(outer.ops.add(projected, looked_up), 0.5**0.5)

    def add_to(self, layer: LayerOps[TensorT], stream: TensorT) -> TensorT:
        [gate] = layer.linear(stream, "layer_input_gate")
        gated = layer.ops.activate(self.activation, gate, layer.own_input(self.size))
        [output] = layer.linear(gated, "layer_input_out")
        return layer.ops.add(stream, layer.norm(output, "layer_input_post_norm", self.norm))

    @staticmethod
    def _linear_specs(module: str, outputs: int, inputs: int) -> Iterator[TensorSpec]:
        return linear_specs(module, outputs, inputs, Replicated(), has_bias=False, narrowest="int8")
