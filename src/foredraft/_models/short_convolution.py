"""A gated short convolution, as a layer's mixer. LFM2 uses it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from foredraft._models.cache_shapes import ConvolutionShape, KvShape, RecurrentShape
from foredraft._models.layer_ops import LayerOps
from foredraft._models.ops import TensorT
from foredraft._models.rope import RopeFrequencies
from foredraft._models.tensor_spec import EvenSplit, TensorSpec, float_spec, linear_specs

_PROJECTIONS = ("conv_input_gate", "conv_output_gate", "conv_input")  # LFM2's B, C and x.


@dataclass(frozen=True)
class ShortConvolutionConfig:
    """Implements Mixer: out(output_gate * convolution(input_gate * input))."""

    shape: ConvolutionShape

    @property
    def kv_shape(self) -> KvShape | None:
        return None

    @property
    def recurrences(self) -> Mapping[str, RecurrentShape]:
        return {"conv": self.shape}

    @property
    def rope_frequencies(self) -> RopeFrequencies:
        return ()

    def tensors(self, hidden_size: int) -> Iterator[TensorSpec]:
        channels = self.shape.channels
        for module in _PROJECTIONS:
            yield from linear_specs(module, channels, hidden_size, EvenSplit(0), has_bias=False)
        yield float_spec("conv", tuple(self.shape), EvenSplit(0))
        yield from linear_specs("conv_out", hidden_size, channels, EvenSplit(1), has_bias=False)

    def mix(self, layer: LayerOps[TensorT], x: TensorT) -> TensorT:
        input_gate, output_gate, inputs = layer.linear(x, *_PROJECTIONS)
        convolved = layer.convolve(layer.ops.multiply(inputs, input_gate), "conv")
        return layer.ops.multiply(convolved, output_gate)

    def project(
        self, layer: LayerOps[TensorT], mixed: TensorT, residual: TensorT | None
    ) -> TensorT:
        [output] = layer.linear(mixed, "conv_out", residual=residual)
        return output
