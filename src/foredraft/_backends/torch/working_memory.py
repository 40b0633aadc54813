"""The memory that a pass needs beside weights and caches. This module does not import PyTorch."""

import math

from foredraft._backends.footprint import STREAM_ROWS, activation_bytes
from foredraft._backends.placement import Placement
from foredraft._backends.torch.formats import CHUNK_WEIGHTS
from foredraft._backends.torch.padded_batch import MAX_GRAPH_ROWS
from foredraft._backends.torch.ragged_batch import usual_partials
from foredraft._models.config import ModelConfig
from foredraft._models.tensor_spec import QueryHeadSplit

# For a prefill chunk and gathered keys, and for the libraries of a rank that has not started yet.
_CPU_BYTES = 512 << 20
_MATMUL_BYTES = 32 << 20  # cuBLAS's workspace, which is more than the kernel's split sums need.
_CHUNK_BYTES_PER_WEIGHT = 20  # While a chunk of a matrix is packed or unpacked.
_GATHERED_KEYS = 8192  # The context that the reference's attention always has room for.


def working_bytes(model: ModelConfig, placement: Placement, size: int) -> int:
    """The room for the largest prefill chunk, if a number takes `size` bytes."""
    if placement.is_cpu:
        return _CPU_BYTES
    rows = placement.limits.prefill_rows
    if not placement.triton:  # The reference holds more intermediate results, some as float32.
        scores = 4 * rows * _query_heads(model)  # Not every device has a fused attention.
        per_key = bytes_per_key(model, placement, size) + scores
        keys = min(_GATHERED_KEYS, model.max_context) * per_key
        return _MATMUL_BYTES + rows * activation_bytes(model) + keys
    size = 4 if model.recurrences else size  # Those compute in float32.
    largest = max(math.prod(spec.shape) for spec in model.tensors.values())
    # A feed-forward block, attention and loading take turns with the same memory.
    return _MATMUL_BYTES + max(
        rows * activation_bytes(model) * size // 4,
        rows * STREAM_ROWS * model.hidden_size * size + _partial_bytes(model, rows),
        min(largest, CHUNK_WEIGHTS) * _CHUNK_BYTES_PER_WEIGHT,
    )


def graph_bytes(model: ModelConfig, placement: Placement, size: int) -> int:
    """The memory pool of a model's CUDA graphs, which eager passes cannot use, without logits."""
    if not placement.uses_graphs:
        return 0
    partials = _partial_bytes(model, MAX_GRAPH_ROWS) if placement.triton else 0
    # A pool's blocks never merge, so graphs of growing sizes leave about as much again unused.
    return 2 * (MAX_GRAPH_ROWS * activation_bytes(model) * size // 4 + partials)


def bytes_per_key(model: ModelConfig, placement: Placement, size: int) -> int:
    """What the reference's attention needs on an accelerator for each token of the context.

    It gathers one layer's keys and values, and has a mask for each of a KV head's queries.
    """
    if placement.is_cpu or placement.triton:
        return 0
    queries = placement.limits.prefill_rows * _query_heads(model)
    shapes = model.kv_shapes.values()
    counts = (2 * each.kv_heads * each.head_dim + queries // each.kv_heads for each in shapes)
    return size * max(counts, default=0)


def _partial_bytes(model: ModelConfig, rows: int) -> int:
    head_dim = max((shape.head_dim for shape in model.kv_shapes.values()), default=0)
    return usual_partials(rows) * _query_heads(model) * (head_dim + 2) * 4


def _query_heads(model: ModelConfig) -> int:
    splits = (spec.split for spec in model.tensors.values())
    return max((each.heads for each in splits if isinstance(each, QueryHeadSplit)), default=0)
