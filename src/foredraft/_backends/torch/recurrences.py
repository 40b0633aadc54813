"""The arithmetic of convolutions and of the gated delta rule, for one sequence, in float32."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from foredraft._backends.torch.shard import state_shape
from foredraft._models.cache_shapes import DeltaShape

_CHUNK_ROWS = 64  # The delta rule's closed form costs the cube of the rows that it solves at once.


class Tree(NamedTuple):
    """Nodes that all continue from one state. A parent comes before its children."""

    parents: Tensor  # [node]. A node that follows the state itself has ROOT.
    ancestors: Tensor  # [node, node]: 1.0 where the column is the row's ancestor, or the row.


class Recurrence(Protocol):
    """Steps a state over inputs of the shape [rows, width]. It never changes a state in place."""

    def zero_state(self) -> Tensor: ...

    def chain(self, state: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the outputs of rows that follow each other, and the state after the last."""

    def tree(self, state: Tensor, inputs: Tensor, tree: Tree) -> Tensor:
        """Returns the outputs of a tree's nodes."""


class Convolution:
    """Implements Recurrence. The state is the inputs of the last `taps - 1` rows."""

    def __init__(self, weight: Tensor) -> None:
        self._taps = weight.T  # [tap, channel]

    def zero_state(self) -> Tensor:
        return torch.zeros_like(self._taps[1:])

    def chain(self, state: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        history, rows = torch.cat((state, inputs)), len(inputs)
        outputs = inputs * self._taps[-1]
        for first, tap in enumerate(self._taps[:-1]):
            outputs = torch.addcmul(outputs, history[first : first + rows], tap)
        return outputs, history[rows:]

    def tree(self, state: Tensor, inputs: Tensor, tree: Tree) -> Tensor:
        history, kept = torch.cat((state, inputs)), len(state)
        # For each row of the history, the row before it. ROOT becomes the state's last row.
        previous = torch.cat((torch.arange(-1, kept - 1, device=state.device), tree.parents + kept))
        outputs, rows = inputs * self._taps[-1], previous[kept:]
        for tap in self._taps[:-1].flip(0):
            outputs, rows = torch.addcmul(outputs, history[rows], tap), previous[rows]
        return outputs


class DeltaRule:
    """Implements Recurrence. A row's inputs are q, k, v, the log of its decay, and its beta.

    Many rows are solved at once, in closed form (Yang et al., 2024). Let S be the state before
    them. Let G_i be the product of the decays from S to row i, and D_ij the product of those after
    j. With sums over i's ancestors j:

        u_i = beta_i * (v_i - G_i S'k_i - sum of D_ij (k_i . k_j) u_j)
        o_i = G_i S'q_i + sum of D_ij (q_i . k_j) u_j, where j may also be i

    The first line is a triangular system for u.
    """

    def __init__(self, shape: DeltaShape, device: torch.device) -> None:
        self._shape = shape
        self._device = device

    @staticmethod
    def inputs(
        q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, rate: Tensor
    ) -> Tensor:
        """Makes the rows that the rule steps over, from the operands of `Ops.delta_rule`."""
        log_decay = rate * functional.softplus(decay.float())
        return torch.cat((q.float(), k.float(), v.float(), log_decay, beta.float().sigmoid()), 1)

    def zero_state(self) -> Tensor:
        return torch.zeros(state_shape(self._shape), dtype=torch.float32, device=self._device)

    def chain(self, state: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        outputs = []
        for chunk in inputs.split(_CHUNK_ROWS):
            ancestors = chunk.new_ones(len(chunk), len(chunk)).tril()
            output, state = self._solve(state, chunk, ancestors)
            outputs.append(output)
        return torch.cat(outputs), state

    def tree(self, state: Tensor, inputs: Tensor, tree: Tree) -> Tensor:
        return self._solve(state, inputs, tree.ancestors)[0]

    def _solve(self, state: Tensor, inputs: Tensor, ancestors: Tensor) -> tuple[Tensor, Tensor]:
        """Returns every row's output, and the state after the last row."""
        q, k, v, log_decay, beta = self._by_head(inputs)
        on_path = ancestors * log_decay.mT  # [head, i, j]
        from_state = on_path.sum(2, keepdim=True).exp()  # G
        # D sums the logs that are on i's path and not on j's. None is positive, so nothing cancels
        # or overflows, as it would in G_i / G_j.
        between = (on_path @ (1 - ancestors).T).exp() * ancestors
        system = (beta * between * (k @ k.mT)).tril(-1)
        u = torch.linalg.solve_triangular(
            system, beta * (v - from_state * (k @ state)), upper=False, unitriangular=True
        )
        outputs = from_state * (q @ state) + (between * (q @ k.mT)) @ u
        state = torch.baddbmm(from_state[:, -1:] * state, k.mT * between[:, -1:], u)
        return outputs.transpose(0, 1).flatten(1), state

    def _by_head(self, inputs: Tensor) -> list[Tensor]:
        """Cuts the inputs into their five parts, each as [value head, row, numbers]."""
        key_heads, heads, key_dim, value_dim, is_cyclic = self._shape
        widths = [key_heads * key_dim] * 2 + [heads * value_dim, heads, heads]
        q, k, *others = inputs.split(widths, 1)
        keys = [x.unflatten(1, (key_heads, 1, key_dim)) for x in (q, k)]
        keys = [x.expand(-1, -1, heads // key_heads, -1) for x in keys]
        parts = [x.transpose(1, 2) if is_cyclic else x for x in keys] + others
        return [x.reshape(len(inputs), heads, -1).transpose(0, 1) for x in parts]
