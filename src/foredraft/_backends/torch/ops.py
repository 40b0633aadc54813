"""The transformer's operations on one rank's shard, in plain PyTorch: the kernels' reference."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, distributed
from torch.nn import functional

from foredraft._backends.torch.arithmetic import Arithmetic
from foredraft._backends.torch.attention import Attention, PagedKvCache
from foredraft._backends.torch.recurrences import Recurrence
from foredraft._backends.torch.shard import Shard
from foredraft._backends.torch.states import BatchStates, StateCache
from foredraft._backends.torch.transfers import upload
from foredraft._backends.torch.trimmed import TrimmedTables, scatter_logits
from foredraft._backends.torch.weights import FusedLinear, TorchWeights
from foredraft._core.records import Batch
from foredraft._models.draft_ops import Clusters
from foredraft._models.tensor_spec import Replicated, TensorSplit, VocabularySplit


class ModelParts(NamedTuple):
    """What a model's operations need that lasts from pass to pass."""

    weights: TorchWeights
    kv_cache: PagedKvCache
    state_cache: StateCache
    trimmed: TrimmedTables
    check: Callable[[], None]  # A pass on a CPU can be long, so it may be stopped at any layer.
    kernels: frozenset[str]  # From `working_kernels`.


class TorchOps(Arithmetic):
    """Implements DraftOps, for one pass. A model with static passes never reads `batch`."""

    def __init__(self, model: ModelParts, attention: Attention, batch: Batch) -> None:
        weights = model.weights
        self._attention, self._metadata = attention, attention.metadata
        super().__init__(self._metadata.positions, weights.dtype, weights.shard.recurrences)
        self._weights = weights
        self._shard = weights.shard
        self._batch = batch
        self._state_cache = model.state_cache
        self._trimmed, self._check = model.trimmed, model.check

    def slots(self, *, logit_rows_only: bool) -> Tensor:
        """Where each row's entry is stored in the layers without a window."""
        return (self._attention.logit_slots if logit_rows_only else self._metadata.slots).long()

    def vector(self, name: str) -> Tensor:
        return self._weights.tensor(name)

    def constant(self, values: Sequence[float]) -> Tensor:
        return self._weights.constant(tuple(values))

    def embed(self, table: str, *, by_position: bool = False) -> Tensor:
        if self._shard.model.tensors[table].on_disk:
            tokens = [token for segment in self._batch for token in segment.tokens]
            values = self._weights.disk_table(table).read(tokens)
            return upload(values, self._weights.device).to(self._dtype)
        ids = self._metadata.positions if by_position else self._metadata.tokens
        if not isinstance(self._split_of(table), VocabularySplit):
            return self._weights.rows(table, ids)
        # Each rank looks up its own tokens and gives zeros for the rest, and the ranks then sum.
        held = self._shard.tokens(self._shard.rank)
        ids = ids - held.start
        own = ids.clamp(0, len(held) - 1)
        return _all_reduce(torch.where((own == ids)[:, None], self._weights.rows(table, own), 0))

    def linear(self, x: Tensor, *weights: str, residual: Tensor | None = None) -> list[Tensor]:
        fused, split = self._weights.fused_linear(weights), self._split_of(weights[0])
        if isinstance(split, VocabularySplit):
            return [_gather_logits(self.matmul(x, fused), self._shard)]
        if split.axis == 1:  # Each rank has only some of the inputs, so it has a partial sum.
            out = _all_reduce(self.matmul(x, fused))
            return [out if residual is None else out.add_(residual)]
        return list(self.matmul(x, fused, residual).split(fused.widths, 1))

    def matmul(self, x: Tensor, fused: FusedLinear, residual: Tensor | None = None) -> Tensor:
        out = fused.apply(x)
        return out if residual is None else out.add_(residual)

    def expert_linear(self, x: Tensor, expert: int, *weights: str) -> Sequence[Tensor]:
        fused = self._weights.fused_experts(weights)[expert]
        return list(fused.apply(x).split(fused.widths, 1))

    def sum_ranks(self, x: Tensor) -> Tensor:
        return _all_reduce(x) if self._shard.ranks > 1 else x

    def write_kv(self, k: Tensor, v: Tensor, layer: int) -> None:
        self._attention.write(k, v, layer)

    def attention(
        self,
        q: Tensor,
        layer: int,
        scale: float,
        sinks: str | None = None,
        *,
        logit_rows_only: bool = False,
    ) -> Tensor:
        self._check()
        logits = self.vector(sinks) if sinks else None
        return self._attention.attend(q, layer, scale, logits, logit_rows_only=logit_rows_only)

    def recur(self, name: str, recurrence: Recurrence, inputs: Tensor) -> Tensor:
        self._check()
        return self._states.run(name, recurrence, inputs)

    def keep_logit_rows(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._metadata.logit_rows)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), 1)

    def block_attention(self, q: Tensor, layer: int, scale: float) -> Tensor:
        return self._attention.attend(q, layer, scale, is_causal=False)

    def block_convolve(self, x: Tensor, weight: str, deltas: Tensor) -> Tensor:
        kernel = self.vector(weight)  # [taps, channels]
        grouped = deltas.unflatten(1, (len(kernel), -1))
        factors = kernel + grouped.repeat_interleave(x.shape[1] // grouped.shape[2], 2)
        blocks = x.split([len(segment.tokens) for segment in self._batch])
        result = torch.zeros_like(x)
        for tap in range(len(kernel)):
            shifted = [functional.pad(each, (0, 0, tap, 0))[: len(each)] for each in blocks]
            result += factors[:, tap] * torch.cat(shifted)
        return result

    def mapped_logits(
        self,
        x: Tensor,
        table: str,
        tokens: str,
        vocabulary: int,
        clusters: Clusters | None,
        cap: float | None,
    ) -> Tensor:
        ids = self.vector(tokens).long()
        if not clusters:
            return scatter_logits(self.linear(x, table)[0], ids, vocabulary, cap)
        rows = self._weights.tensor(table)  # [cluster, token, hidden_size]
        chosen = self.linear(x, clusters.centroids)[0].topk(clusters.top_k).indices
        logits = (rows[chosen].flatten(1, 2) @ x[:, :, None])[..., 0]
        return scatter_logits(logits, ids.view(len(rows), -1)[chosen].flatten(1), vocabulary, cap)

    def trimmed_logits(self, x: Tensor, table: str, size: int, cap: float | None) -> Tensor:
        return self._trimmed.logits(x, table, self._weights, size, cap, self.matmul)

    @cached_property
    def _states(self) -> BatchStates:
        return BatchStates(self._state_cache, self._batch, self._weights.device)

    def _split_of(self, name: str) -> TensorSplit:
        return self._shard.model.tensors[name].split if self._shard.ranks > 1 else Replicated()


def _all_reduce(part: Tensor) -> Tensor:
    distributed.all_reduce(part)
    return part


def _gather_logits(logits: Tensor, shard: Shard) -> Tensor:
    widths = [len(shard.tokens(rank)) for rank in range(shard.ranks)]
    padded = functional.pad(logits, (0, max(widths) - logits.shape[1]))
    parts = [torch.empty_like(padded) for _ in widths]
    distributed.all_gather(parts, padded)
    return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)
