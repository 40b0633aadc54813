"""The transformer's operations as Triton kernels. One that a model lacks stays the reference's."""

from torch import Tensor

from foredraft._backends.torch.attention import Attention
from foredraft._backends.torch.kernels import elementwise, experts, matmul, recurrent
from foredraft._backends.torch.ops import ModelParts, TorchOps
from foredraft._backends.torch.ragged_batch import RaggedMetadata
from foredraft._backends.torch.weights import FusedLinear
from foredraft._core.records import Batch
from foredraft._models.cache_shapes import DeltaShape
from foredraft._models.ops import Activation, ExpertWeights


class TritonOps(TorchOps):
    def __init__(self, model: ModelParts, attention: Attention, batch: Batch) -> None:
        super().__init__(model, attention, batch)
        self._kernels = model.kernels
        metadata = attention.metadata
        self._ragged = metadata if isinstance(metadata, RaggedMetadata) else None
        # How many rows are not padding, so that padding reads no experts.
        self._live_rows = self._ragged.row_count if self._ragged else None

    def norm(self, x: Tensor, weight: str, epsilon: float, *, layer_norm: bool) -> Tensor:
        if "elementwise" not in self._kernels:
            return super().norm(x, weight, epsilon, layer_norm=layer_norm)
        gain = self.vector(weight)
        return elementwise.norm(x, len(gain), epsilon, gain, layer_norm=layer_norm)

    def fixed_norm(self, x: Tensor, size: int, epsilon: float, gain: float) -> Tensor:
        if "elementwise" not in self._kernels:
            return super().fixed_norm(x, size, epsilon, gain)
        return elementwise.norm(x, size, epsilon, gain=gain)

    def rotary(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        if "elementwise" not in self._kernels:
            return super().rotary(x, angles, head_dim)
        return elementwise.rotary(x, angles, head_dim)

    def activate(self, kind: Activation, x: Tensor, up: Tensor | None = None) -> Tensor:
        if "elementwise" not in self._kernels:
            return super().activate(kind, x, up)
        return elementwise.activate(kind, x, up)

    def matmul(self, x: Tensor, fused: FusedLinear, residual: Tensor | None = None) -> Tensor:
        if "matmul" not in self._kernels:
            return super().matmul(x, fused, residual)
        return matmul.linear(x, fused, residual)

    def experts(
        self,
        x: Tensor,
        router_logits: Tensor,
        weights: ExpertWeights,
        activation: Activation,
        top_k: int,
        *,
        renormalize: bool,
    ) -> Tensor:
        routing = weights, activation, top_k
        if "experts" not in self._kernels:
            return super().experts(x, router_logits, *routing, renormalize=renormalize)
        return experts.experts(
            x,
            router_logits,
            self._weights,
            *routing,
            renormalize=renormalize,
            live_rows=self._live_rows,
            sum_ranks=self.sum_ranks,
        )

    def convolve(self, x: Tensor, weight: str) -> Tensor:
        if "recurrent" not in self._kernels:
            return super().convolve(x, weight)
        return recurrent.convolve(x, self.vector(weight), *self._states_of(weight))

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, rate: str
    ) -> Tensor:
        if "recurrent" not in self._kernels:
            return super().delta_rule(q, k, v, decay, beta, rate)
        shape = self._recurrences[rate]
        assert isinstance(shape, DeltaShape)
        rates = self.vector(rate)
        return recurrent.delta_rule(q, k, v, decay, beta, rates, shape, *self._states_of(rate))

    def keep_logit_rows(self, x: Tensor) -> Tensor:
        self._live_rows = self._ragged.logit_count if self._ragged else None
        return super().keep_logit_rows(x)

    def _states_of(self, name: str) -> tuple[Tensor, Tensor, Tensor]:
        """A recurrence's slots and log, and the pass's plans."""
        assert self._ragged
        return self._state_cache.slots[name], self._state_cache.logs[name], self._ragged.states
