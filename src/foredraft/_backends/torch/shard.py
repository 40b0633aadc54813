"""One rank's shard of a model under tensor parallelism, as in Megatron-LM (Shoeybi et al., 2019).

Each tensor's spec says how it is split. Attention is split by heads, the MLP by hidden units, and
the tables by tokens. The two matrices that write to the residual stream are split by their inputs,
so each layer needs two sums across the ranks.
"""

import logging
import math
from collections import Counter
from dataclasses import dataclass
from typing import assert_never

from foredraft._backends.footprint import Footprint, activation_bytes
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.encodings import PLAIN_BYTES
from foredraft._models.config import ModelConfig
from foredraft._models.tensor_spec import (
    EvenSplit,
    KvHeadSplit,
    QueryHeadSplit,
    Replicated,
    VocabularySplit,
)
from foredraft._types.errors import OptionError

_log = logging.getLogger("foredraft")

# Memory to set aside for a prefill chunk, gathered keys and CUDA graphs, and for the libraries of a
# rank whose process has not started yet.
_WORKING_BYTES = {"cpu": 512 << 20, "accelerator": 2 << 30}
_GPU_HOST_BYTES = 1 << 30  # An estimate of the host memory that a GPU's libraries take.
_SAMPLER_BYTES_PER_TOKEN = 64 * 50  # The sampler sorts 64 rows at a time.


@dataclass(frozen=True)
class Shard:
    model: ModelConfig
    rank: int = 0
    ranks: int = 1

    def __post_init__(self) -> None:
        for spec in self.model.tensors.values():
            if isinstance(spec.split, QueryHeadSplit):
                self._check_divisible(spec.split.heads, spec.split.kv_heads)

    @property
    def kv_heads(self) -> range:
        """The KV heads that this rank caches."""
        return self._kv_heads(self.model.kv_heads)

    def tokens(self, rank: int) -> range:
        """The tokens whose embeddings and logits belong to a rank."""
        return _even_part(self.model.vocabulary, rank, self.ranks)

    def spans(self, name: str) -> tuple[range, ...]:
        """Returns the indices of a tensor that this rank holds, along each axis."""
        spec = self.model.tensors[name]
        spans, split = [range(size) for size in spec.shape], spec.split
        match split:
            case Replicated():
                pass
            case EvenSplit() | VocabularySplit():
                spans[split.axis] = _even_part(spec.shape[split.axis], self.rank, self.ranks)
            case QueryHeadSplit():
                head_dim = spec.shape[split.axis] // split.heads
                spans[split.axis] = _times(self._query_heads(split), head_dim)
            case KvHeadSplit():
                head_dim = spec.shape[split.axis] // split.kv_heads
                spans[split.axis] = _times(self._kv_heads(split.kv_heads), head_dim)
            case _:  # Replicating a tensor whose split is unknown could give wrong sums.
                assert_never(split)
        return tuple(spans)

    def num_parameters(self) -> int:
        return sum(math.prod(map(len, self.spans(name))) for name in self.model.tensors)

    def kv_values_per_token(self) -> int:
        return self.model.layers * 2 * len(self.kv_heads) * self.model.head_dim

    def _check_divisible(self, heads: int, kv_heads: int) -> None:
        if self.ranks > heads or (self.ranks > kv_heads and self.ranks % kv_heads):
            raise OptionError(
                f"tensor_parallel cannot be {self.ranks} for a model with {heads} heads and "
                f"{kv_heads} KV heads; choose at most {kv_heads}, or a multiple of it "
                f"up to {heads}"
            )

    def _kv_heads(self, count: int) -> range:
        """Every rank gets at least one head, so with more ranks than heads some hold copies."""
        part = _even_part(count, self.rank, self.ranks)
        return range(part.start, max(part.stop, part.start + 1))

    def _query_heads(self, split: QueryHeadSplit) -> range:
        """Returns the heads that read this rank's KV heads.

        Ranks that hold copies of one KV head divide its group of query heads between them.
        """
        kv_heads = self._kv_heads(split.kv_heads)
        group_size, copies = split.heads // split.kv_heads, self.ranks // split.kv_heads
        if copies <= 1:
            return _times(kv_heads, group_size)
        part = _even_part(group_size, self.rank % copies, copies)
        first = kv_heads.start * group_size
        return range(first + part.start, first + part.stop)


def compute_dtype(checkpoint: Checkpoint) -> str:
    """Returns the type in which most weights are stored. Quantized GGUF tensors count as bf16."""
    counts: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        counts[tensor.dtype if tensor.dtype in PLAIN_BYTES else "bf16"] += math.prod(tensor.shape)
    return counts.most_common(1)[0][0]


def footprint(
    checkpoint: Checkpoint, shard: Shard, device: str, *, is_shared: bool = False
) -> Footprint:
    """Weights that another engine has already loaded (`is_shared`) take no more memory."""
    size = PLAIN_BYTES[compute_dtype(checkpoint)]
    weights = 0 if is_shared else size * shard.num_parameters()
    working = _WORKING_BYTES["cpu" if device == "cpu" else "accelerator"]
    vocabulary = shard.model.vocabulary
    return Footprint(
        checkpoint.name,
        weights,
        size * shard.kv_values_per_token(),
        device,
        working,
        # Padding, or gathering the ranks' parts, can double the logits.
        bytes_per_row=2 * size * vocabulary + activation_bytes(shard.model),
        sampler_bytes=_SAMPLER_BYTES_PER_TOKEN * vocabulary if shard.rank == 0 else 0,
        host_bytes=0 if device == "cpu" else _GPU_HOST_BYTES,
    )


def log_conversions(checkpoint: Checkpoint) -> None:
    dtype = compute_dtype(checkpoint)
    stored = {tensor.dtype for tensor in checkpoint.tensors.values() if len(tensor.shape) == 2}
    if converted := sorted(stored - {dtype}):
        _log.warning(
            "The torch back end cannot keep the %s tensors of %s as they are stored, so it runs "
            "them as %s, in %.1f GB; the native back end keeps them packed",
            " and ".join(each.upper() for each in converted),
            checkpoint.name,
            dtype,
            Shard(checkpoint.config).num_parameters() * PLAIN_BYTES[dtype] / 1e9,
        )


def _even_part(count: int, index: int, parts: int) -> range:
    return range(count * index // parts, count * (index + 1) // parts)


def _times(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)
