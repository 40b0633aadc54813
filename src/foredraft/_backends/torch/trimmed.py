"""The rows of a draft's output tables that its trimmed vocabulary needs."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from foredraft._backends.torch.matrix import DeviceMatrix
from foredraft._backends.torch.transfers import upload
from foredraft._backends.torch.weights import FusedLinear, TorchWeights


class TrimmedTables:
    """They change in place, so a CUDA graph that reads them stays valid."""

    def __init__(self) -> None:
        self._tokens = torch.empty(0)
        # The whole table, and its copied rows.
        self._tables: dict[str, tuple[DeviceMatrix, DeviceMatrix]] = {}

    def logits(
        self,
        x: Tensor,
        name: str,
        weights: TorchWeights,
        size: int,
        cap: float | None,
        matmul: Callable[[Tensor, FusedLinear], Tensor],
    ) -> Tensor:
        if name not in self._tables:
            self._tokens = torch.arange(size, device=weights.device)
            self._tables[name] = weights.table(name), weights.table(name).take(self._tokens)
        whole, rows = self._tables[name]
        logits = matmul(x, FusedLinear.for_kernels([rows], [size]))
        return scatter_logits(logits, self._tokens, whole.outputs, cap)

    def swap(self, places: Sequence[int], tokens: Sequence[int]) -> None:
        where, ids = upload(np.array([places, tokens], np.int64), self._tokens.device)
        self._tokens[where] = ids
        for whole, rows in self._tables.values():
            rows.put(where, whole.take(ids))


def scatter_logits(logits: Tensor, tokens: Tensor, vocabulary: int, cap: float | None) -> Tensor:
    """Moves each logit to its token's column, and fills the other columns with -inf."""
    if cap:
        logits = cap * torch.tanh(logits / cap)
    result = logits.new_full((len(logits), vocabulary), -torch.inf)
    return result.scatter_(1, tokens.expand_as(logits), logits)
