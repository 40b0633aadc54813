"""The transformer, written once against the operations that a back end provides."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

import numpy as np

from foredraft._model.description import Description

Tensor = TypeVar("Tensor")


class Ops(Protocol[Tensor]):
    """Operations on the rows of the current batch. Weights go by name."""

    def embed(self, table: str) -> Tensor: ...

    def norm(self, x: Tensor, weight: str, epsilon: float) -> Tensor: ...

    def linear(self, x: Tensor, *weights: str, residual: Tensor | None = None) -> list[Tensor]:
        """x times each of the weights, plus `residual`."""

    def angles(self, frequencies: Sequence[float]) -> Tensor:
        """The cosines, then the sines, of each row's position times the frequencies."""

    def rotary(self, x: Tensor, angles: Tensor) -> Tensor: ...

    def attention(self, q: Tensor, k: Tensor, v: Tensor, layer: int, scale: float) -> Tensor:
        """Caches k and v, then attends from each row to its ancestors and itself."""

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor: ...

    def keep_wanted(self, x: Tensor) -> Tensor:
        """Drops the rows whose logits nobody wants."""


def forward(ops: Ops[Tensor], model: Description) -> Tensor:
    """Returns logits, as [wanted rows, vocabulary]."""
    x = ops.embed("embedding")  # [rows, width]
    angles = ops.angles(_rotary_frequencies(model))
    for layer in range(model.layers):
        normed = ops.norm(x, f"{layer}.attention_norm", model.norm_epsilon)
        q, k, v = ops.linear(normed, f"{layer}.query", f"{layer}.key", f"{layer}.value")
        q, k = ops.rotary(q, angles), ops.rotary(k, angles)
        attended = ops.attention(q, k, v, layer, model.head_size**-0.5)
        if layer == model.layers - 1:  # The cache now has all that it needs from the other rows.
            x, attended = ops.keep_wanted(x), ops.keep_wanted(attended)
        [x] = ops.linear(attended, f"{layer}.attention_out", residual=x)

        normed = ops.norm(x, f"{layer}.mlp_norm", model.norm_epsilon)
        gate, up = ops.linear(normed, f"{layer}.gate", f"{layer}.up")
        [x] = ops.linear(ops.swiglu(gate, up), f"{layer}.down", residual=x)

    normed = ops.norm(x, "final_norm", model.norm_epsilon)
    [logits] = ops.linear(normed, "embedding" if model.tied_output else "output")
    return logits


def _rotary_frequencies(model: Description) -> list[float]:
    exponents = np.arange(0, model.head_size, 2) / model.head_size
    return [float(frequency) for frequency in model.rope_theta**-exponents]
