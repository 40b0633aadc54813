"""A back end's operations, bound to the tensors of one layer."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Generic

from foredraft._models.ops import Ops, TensorT
from foredraft._models.rope import RopeFrequencies
from foredraft._models.tensor_spec import TensorSpec, float_spec, tensor_name


@dataclass(frozen=True)
class NormConfig:
    epsilon: float
    layer_norm: bool = False  # LayerNorm with a bias, in place of RMSNorm.

    def tensors(self, module: str, size: int) -> Iterator[TensorSpec]:
        yield float_spec(module, (size,))
        if self.layer_norm:
            yield replace(float_spec(module, (size,)), is_bias=True)


class ForwardPass(Generic[TensorT]):
    """What the layers of one pass share."""

    def __init__(
        self,
        ops: Ops[TensorT],
        tensor_names: Container[str],
        ropes: Iterable[RopeFrequencies],
        rope_offset: int = 0,
    ) -> None:
        self.ops: Ops[TensorT] = ops
        self.tensor_names = tensor_names
        self.rope_cos_sin: dict[RopeFrequencies, TensorT] = {
            frequencies: ops.rope_cos_sin(frequencies, rope_offset) for frequencies in ropes
        }
        self.layer_inputs: TensorT | None = None  # Of a model with per-layer embeddings.
        self.logit_rows_only = False

    def keep_logit_rows(self) -> None:
        """From now on, layers run only on the rows that give logits."""
        keep = self.ops.keep_logit_rows
        self.rope_cos_sin = {key: keep(angles) for key, angles in self.rope_cos_sin.items()}
        if self.layer_inputs is not None:
            self.layer_inputs = keep(self.layer_inputs)
        self.logit_rows_only = True


class LayerOps(Generic[TensorT]):
    """Applies one layer's modules by name, each with its bias if it declared one.

    The modules outside the layers, such as the final norm, have the layer None.
    """

    def __init__(self, forward_pass: ForwardPass[TensorT], layer: int | None) -> None:
        self.ops: Ops[TensorT] = forward_pass.ops
        self._pass: ForwardPass[TensorT] = forward_pass
        self._layer = layer

    def name(self, module: str, *, is_bias: bool = False) -> str:
        return tensor_name(module, self._layer, is_bias=is_bias)

    def linear(self, x: TensorT, *modules: str, residual: TensorT | None = None) -> list[TensorT]:
        outputs = self.ops.linear(x, *map(self.name, modules), residual=residual)
        return [self._add_bias(out, module) for out, module in zip(outputs, modules, strict=True)]

    def norm(self, x: TensorT, module: str, config: NormConfig) -> TensorT:
        normed = self.ops.norm(x, self.name(module), config.epsilon, layer_norm=config.layer_norm)
        return self._add_bias(normed, module)

    def scale(self, x: TensorT, factor: float) -> TensorT:
        return x if factor == 1 else self.ops.scale(x, factor)

    def rotary(
        self, x: TensorT, frequencies: RopeFrequencies, head_dim: int, amplitude: float
    ) -> TensorT:
        angles = self.scale(self._pass.rope_cos_sin[frequencies], amplitude)
        return self.ops.rotary(x, angles, head_dim)

    def write_kv(self, k: TensorT, v: TensorT) -> None:
        self.ops.write_kv(k, v, self._index)

    def attention(self, q: TensorT, source: int | None, scale: float, sinks: str | None) -> TensorT:
        """Reads the KV cache of the layer `source`, or else this layer's own."""
        layer = self._index if source is None else source
        only = self._pass.logit_rows_only
        return self.ops.attention(q, layer, scale, sinks, logit_rows_only=only)

    def convolve(self, x: TensorT, module: str) -> TensorT:
        return self.ops.convolve(x, self.name(module))

    def keep_logit_rows(self) -> None:
        self._pass.keep_logit_rows()

    def own_input(self, size: int) -> TensorT:
        """This layer's part of the per-layer embeddings."""
        assert self._pass.layer_inputs is not None
        first = self._index * size
        return self.ops.columns(self._pass.layer_inputs, range(first, first + size))

    @property
    def _index(self) -> int:
        assert self._layer is not None, "this is not a layer"
        return self._layer

    def _add_bias(self, x: TensorT, module: str) -> TensorT:
        bias = self.name(module, is_bias=True)
        return self.ops.add_bias(x, bias) if bias in self._pass.tensor_names else x
