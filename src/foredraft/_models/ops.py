"""The operations that a back end provides to the forward pass."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol, TypeVar

TensorT = TypeVar("TensorT")

# With u as the `up` input of a gated MLP, or 1 without one, each kind gives:
#   silu            x * sigmoid(x) * u
#   gelu            the tanh approximation of GELU(x), times u
#   sigmoid         sigmoid(x) * u
#   clamped_swiglu  g * sigmoid(1.702 * g) * (clamp(u, -7, 7) + 1), where g = min(x, 7)
Activation = Literal["silu", "gelu", "sigmoid", "clamped_swiglu"]


class ExpertWeights(NamedTuple):
    """The names of one layer's expert tensors. Each tensor's first axis is the expert."""

    gate: str
    up: str
    down: str
    biases: tuple[str, str, str] | None = None  # Of gate, up and down.
    scales: str | None = None  # One factor for each expert's output.


class Ops(Protocol[TensorT]):
    """Operations on the current batch, whose tensors have one row for each token.

    Weights are given by their names in `ModelConfig.tensors`. A row's earlier tokens are its
    ancestors, so the nodes of a draft tree never see their siblings.
    """

    def embed(self, table: str, *, by_position: bool = False) -> TensorT:
        """Looks up each row's token in the table, or else its position."""

    def norm(self, x: TensorT, weight: str, epsilon: float, *, layer_norm: bool) -> TensorT:
        """Applies LayerNorm if `layer_norm`, and otherwise RMSNorm.

        Each slice of a row that is as long as the weight is normalised by itself. So the weight's
        length decides whether the norm covers the whole row or one head.
        """

    def fixed_norm(self, x: TensorT, size: int, epsilon: float, gain: float) -> TensorT:
        """Applies RMSNorm to each slice of `size` numbers, with `gain` in place of a weight."""

    def scale(self, x: TensorT, factor: float) -> TensorT: ...

    def scale_by(self, x: TensorT, weight: str) -> TensorT:
        """Multiplies x by a weight that is a single number."""

    def add_bias(self, x: TensorT, bias: str) -> TensorT: ...

    def add(self, x: TensorT, other: TensorT) -> TensorT: ...

    def multiply(self, x: TensorT, other: TensorT) -> TensorT:
        """`other` is as wide as x, or has one number for each row."""

    def soft_cap(self, x: TensorT, cap: float) -> TensorT:
        """Returns cap * tanh(x / cap)."""

    def columns(self, x: TensorT, span: range) -> TensorT: ...

    def linear(self, x: TensorT, *weights: str, residual: TensorT | None = None) -> list[TensorT]:
        """Multiplies x by each of the weights, and adds `residual` to the result."""

    def position_factors(self, slope: float, period: int) -> TensorT:
        """Returns 1 + slope * ln(1 + position // period) for each row."""

    def rope_cos_sin(self, frequencies: Sequence[float], offset: int = 0) -> TensorT:
        """Returns the cosines and sines of (position + offset) * frequency, for each row."""

    def rotary(self, x: TensorT, angles: TensorT, head_dim: int) -> TensorT:
        """Rotates each head of x by `angles`, a result of `rope_cos_sin`.

        With n frequencies, dimension i < n pairs with i + n. The rest of the head is unchanged.
        """

    def write_kv(self, k: TensorT, v: TensorT, layer: int) -> None:
        """Writes every row's key and value to a layer's KV cache."""

    def attention(
        self,
        q: TensorT,
        layer: int,
        scale: float,
        sinks: str | None = None,
        *,
        logit_rows_only: bool = False,
    ) -> TensorT:
        """Attends from each row to itself and its ancestors, within the window of `layer`'s cache.

        `sinks` has a logit for each head, which joins the softmax's sum and has no value. With
        `logit_rows_only`, q and the result have only the rows that `keep_logit_rows` keeps.
        """

    def convolve(self, x: TensorT, weight: str) -> TensorT:
        """Convolves each channel with its row of `weight`, whose last tap is for the row itself.

        Its state is `ModelConfig.recurrences[weight]`, and starts as zeros.
        """

    def delta_rule(
        self, q: TensorT, k: TensorT, v: TensorT, decay: TensorT, beta: TensorT, rate: str
    ) -> TensorT:
        """Steps each value head's state S, which starts as zeros, and returns the outputs o:

            a = exp(rate * softplus(decay))
            u = sigmoid(beta) * (v - a * S'k)
            S = a * S + k u'
            o = S'q

        `decay`, `beta` and the negative `rate` have one number for each value head. The state is
        `ModelConfig.recurrences[rate]`.
        """

    def experts(
        self,
        x: TensorT,
        router_logits: TensorT,
        weights: ExpertWeights,
        activation: Activation,
        top_k: int,
        *,
        renormalize: bool,
    ) -> TensorT:
        """Sums the gated MLPs of each row's `top_k` experts, each times its router probability.

        The softmax is over the chosen experts if `renormalize`, and otherwise over all of them.
        """

    def activate(self, kind: Activation, x: TensorT, up: TensorT | None = None) -> TensorT:
        """Applies the activation to x. A gated MLP also gives `up`."""

    def keep_logit_rows(self, x: TensorT) -> TensorT:
        """Keeps only the rows for which the batch asks for logits. x may be from `rope_cos_sin`."""
