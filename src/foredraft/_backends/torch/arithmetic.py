"""The operations that need neither a cache nor a shard. Inference and training share them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from foredraft._backends.torch.recurrences import Convolution, DeltaRule, Recurrence
from foredraft._models.cache_shapes import DeltaShape, RecurrentShape
from foredraft._models.ops import Activation, ExpertWeights


def warm_up_vector_math() -> None:
    """Calls each of MKL's vector functions once, on one value and therefore on one thread.

    MKL picks a function's kernel at its first call. If several threads make that call, some can get
    a kernel with errors of 1e-4 (https://github.com/pytorch/pytorch/issues/188792).
    """
    for dtype in (torch.float32, torch.float64):
        for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh):
            function(torch.ones(1, dtype=dtype, device="cpu"))


warm_up_vector_math()


class ExpertArithmetic(ABC):
    """Experts and activations, which need nothing of a batch but its rows."""

    @abstractmethod
    def vector(self, name: str) -> Tensor: ...

    @abstractmethod
    def expert_linear(self, x: Tensor, expert: int, *weights: str) -> Sequence[Tensor]:
        """Multiplies x by one expert's matrix in each of the weights."""

    def sum_ranks(self, x: Tensor) -> Tensor:
        """Completes a result of which each tensor-parallel rank has computed one term."""
        return x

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
        # Unlike topk, a stable sort gives a tie to the expert with the lowest id.
        logits, ranking = router_logits.float().sort(dim=1, descending=True, stable=True)
        chosen = ranking[:, :top_k]
        shares = (logits[:, :top_k] if renormalize else logits).softmax(1)[:, :top_k]
        if weights.scales:
            shares = shares * self.vector(weights.scales)[chosen]
        # The (row, choice) pairs are grouped by expert, so that each expert is read once.
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount().tolist()  # This waits for the device.
        groups = enumerate(x.index_select(0, order // top_k).split(counts))
        grouped = [self._expert(rows, i, weights, activation) for i, rows in groups if len(rows)]
        outputs = torch.cat(grouped).index_select(0, order.argsort()).unflatten(0, chosen.shape)
        total = self.sum_ranks((outputs * shares[..., None]).sum(1))
        if weights.biases:  # Every rank has the whole of the last bias, so it follows their sum.
            total = total + (self.vector(weights.biases[2])[chosen] * shares[..., None]).sum(1)
        return total.to(x.dtype)

    def activate(self, kind: Activation, x: Tensor, up: Tensor | None = None) -> Tensor:
        match kind:
            case "silu":
                active = functional.silu(x)
            case "gelu":
                active = functional.gelu(x, approximate="tanh")
            case "sigmoid":
                active = x.sigmoid()
            case "clamped_swiglu":
                gate = x.clamp(max=7)
                active = gate * (1.702 * gate).sigmoid()
                up = (torch.ones_like(x) if up is None else up.clamp(-7, 7)) + 1
        return active if up is None else active * up

    def _expert(
        self, x: Tensor, expert: int, weights: ExpertWeights, activation: Activation
    ) -> Tensor:
        """One expert's MLP, without its last bias."""
        gate, up = self.expert_linear(x, expert, weights.gate, weights.up)
        if weights.biases:
            gate_bias, up_bias = (self.vector(name)[expert] for name in weights.biases[:2])
            gate, up = gate + gate_bias, up + up_bias
        return self.expert_linear(self.activate(activation, gate, up), expert, weights.down)[0]


class Arithmetic(ExpertArithmetic):
    """Implements most of Ops, on tensors of the shape [rows, width]."""

    def __init__(
        self, positions: Tensor, dtype: torch.dtype, recurrences: Mapping[str, RecurrentShape]
    ) -> None:
        self._positions = positions
        self._dtype = dtype
        self._recurrences = recurrences

    @abstractmethod
    def constant(self, values: Sequence[float]) -> Tensor: ...

    @abstractmethod
    def recur(self, name: str, recurrence: Recurrence, inputs: Tensor) -> Tensor:
        """Runs each sequence's rows of the float32 inputs from that sequence's state."""

    def norm(self, x: Tensor, weight: str, epsilon: float, *, layer_norm: bool) -> Tensor:
        gain = self.vector(weight)
        normalise = functional.layer_norm if layer_norm else functional.rms_norm
        return normalise(x.unflatten(1, (-1, len(gain))), gain.shape, gain, eps=epsilon).flatten(1)

    def fixed_norm(self, x: Tensor, size: int, epsilon: float, gain: float) -> Tensor:
        return (
            functional.rms_norm(x.unflatten(1, (-1, size)), [size], eps=epsilon).flatten(1) * gain
        )

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x * factor

    def scale_by(self, x: Tensor, weight: str) -> Tensor:
        return x * self.vector(weight)

    def add_bias(self, x: Tensor, bias: str) -> Tensor:
        return x + self.vector(bias)

    def add(self, x: Tensor, other: Tensor) -> Tensor:
        return x + other

    def multiply(self, x: Tensor, other: Tensor) -> Tensor:
        return (x * other).to(x.dtype)  # A factor for each row may be float32.

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return ((x.float() / cap).tanh() * cap).to(x.dtype)

    def columns(self, x: Tensor, span: range) -> Tensor:
        return x[:, span.start : span.stop]

    def position_factors(self, slope: float, period: int) -> Tensor:
        return 1 + slope * (1.0 + self._positions[:, None] // period).log()

    def rope_cos_sin(self, frequencies: Sequence[float], offset: int = 0) -> Tensor:
        """Returns [[cos, cos], [-sin, sin]], in the shape [rows, 2, 1, 2, frequencies].

        `rotary` turns a head's halves [a, b] into [a, b] * [cos, cos] + [b, a] * [-sin, sin].
        """
        positions = self._positions + offset if offset else self._positions
        angles = positions[:, None, None] * self.constant(frequencies)
        cos, sin = angles.cos(), angles.sin()
        factors = torch.stack((torch.stack((cos, cos), 2), torch.stack((-sin, sin), 2)), 1)
        return factors.to(self._dtype)

    def rotary(self, x: Tensor, angles: Tensor, head_dim: int) -> Tensor:
        heads, turned = x.unflatten(1, (-1, head_dim)), 2 * angles.shape[-1]
        halves = heads[..., :turned].unflatten(2, (2, -1))
        out = torch.addcmul(halves * angles[:, 0], halves.flip(2), angles[:, 1]).flatten(2)
        return (torch.cat((out, heads[..., turned:]), 2) if turned < head_dim else out).flatten(1)

    def convolve(self, x: Tensor, weight: str) -> Tensor:
        return self.recur(weight, Convolution(self.vector(weight)), x.float()).to(x.dtype)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, rate: str
    ) -> Tensor:
        shape = self._recurrences[rate]
        assert isinstance(shape, DeltaShape)
        inputs = DeltaRule.inputs(q, k, v, decay, beta, self.vector(rate))
        return self.recur(rate, DeltaRule(shape, v.device), inputs).to(v.dtype)
