"""The paged KV cache, and the reference for tree attention over it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from foredraft._backends.torch import padded_batch
from foredraft._backends.torch.padded_batch import AttentionMetadata, PaddedBatch
from foredraft._backends.torch.ragged_batch import RaggedMetadata
from foredraft._backends.torch.transfers import upload
from foredraft._core.cache_groups import PAGE_SIZE
from foredraft._models.cache_shapes import KvShape
from foredraft._types.errors import OptionError

# Attention copies each sequence's keys and values out of their pages, padded to the longest
# sequence. A large batch is split into chunks of sequences, to bound the size of that copy.
_MAX_GATHERED_KEYS = 1 << 16
# Past this, index_select on MPS gives zeros (https://github.com/pytorch/pytorch/issues/188756).
_MAX_MPS_ELEMENTS = (1 << 31) - 1


class PagedKvCache:
    """One shard's keys and values. Each layer's are [slot, key or value, kv_head, head_dim]."""

    def __init__(
        self,
        shapes: dict[int, KvShape],
        pages: int,
        window_pages: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.shapes = shapes
        self.layers: dict[int, Tensor] = {}
        # Layers of the same shape share a tensor, so that one copy moves an entry in all of them.
        self._stacks: list[tuple[KvShape, Tensor]] = []
        layers_of = defaultdict(list)
        for layer, shape in shapes.items():
            layers_of[shape].append(layer)
        for shape, layers in layers_of.items():
            page_count = window_pages if shape.window else pages
            slots = padded_batch.FIRST_PAGE_SLOT + page_count * PAGE_SIZE
            sizes = slots, 2, shape.kv_heads, shape.head_dim
            for some in _stacks_of(layers, math.prod(sizes), device):
                # No slot is read before it is written, so on a CPU pages take memory only if used.
                stack = torch.empty(len(some), *sizes, dtype=dtype, device=device)
                stack[:, padded_batch.ZERO_SLOT] = 0
                self._stacks.append((shape, stack))
                self.layers.update(zip(some, stack, strict=True))

    def move(
        self, pages: Sequence[int], moves: Sequence[tuple[int, int]], window_pages: Sequence[int]
    ) -> None:
        """Copies cache entries as if each (source, target) were applied in turn."""
        entries = padded_batch.traced(moves)
        for shape, stack in self._stacks:
            slots = padded_batch.slots_of(window_pages if shape.window else pages, entries)
            sources, targets = upload(slots, stack.device)
            stack.index_copy_(1, targets, stack.index_select(1, sources))


def _stacks_of(layers: list[int], layer_elements: int, device: torch.device) -> list[list[int]]:
    """Groups the layers into as few tensors as the device can index."""
    if device.type != "mps":
        return [layers]
    if not (count := _MAX_MPS_ELEMENTS // layer_elements):
        raise OptionError("a layer's KV cache is too large for MPS to index; lower kv_cache_tokens")
    return [layers[first : first + count] for first in range(0, len(layers), count)]


class Attention(Protocol):
    """Attention for every layer of one pass."""

    @property
    def metadata(self) -> AttentionMetadata[Tensor] | RaggedMetadata[Tensor]: ...

    @property
    def logit_slots(self) -> Tensor: ...

    def write(self, k: Tensor, v: Tensor, layer: int) -> None:
        """k and v are [row, kv_head * head_dim]."""

    def attend(
        self,
        q: Tensor,
        layer: int,
        scale: float,
        sinks: Tensor | None = None,
        *,
        logit_rows_only: bool = False,
        is_causal: bool = True,
    ) -> Tensor:
        """q and the result are [row, head * head_dim]."""


class PagedAttention:
    """Implements Attention, with scaled_dot_product_attention under a dense mask."""

    def __init__(self, cache: PagedKvCache, padded: PaddedBatch[Tensor]) -> None:
        self.metadata = AttentionMetadata(*padded.indices.split(padded.shape.metadata_lengths))
        self._cache = cache
        self._shape = padded.shape
        self._mask = padded.mask
        # Layers share a bias if they have the same window, query rows, causality and group size.
        self._biases: dict[tuple[int | None, bool, bool, int], Tensor] = {}

    @property
    def logit_slots(self) -> Tensor:
        return torch.index_select(self.metadata.slots, 0, self.metadata.logit_rows)

    def write(self, k: Tensor, v: Tensor, layer: int) -> None:
        entries, metadata = self._cache.layers[layer], self.metadata
        slots = metadata.window_slots if self._cache.shapes[layer].window else metadata.slots
        entries.index_copy_(0, slots, torch.cat((k, v), 1).view(-1, *entries.shape[1:]))

    def attend(
        self,
        q: Tensor,
        layer: int,
        scale: float,
        sinks: Tensor | None = None,
        *,
        logit_rows_only: bool = False,
        is_causal: bool = True,
    ) -> Tensor:
        entries, metadata = self._cache.layers[layer], self.metadata
        kv_heads, head_dim, window = self._cache.shapes[layer]
        sequences = self._shape.sequences
        to_grid, from_grid = metadata.query_rows, metadata.grid_indices
        if logit_rows_only:
            to_grid, from_grid = metadata.logit_query_rows, metadata.logit_grid_indices
        queries = len(to_grid) // sequences

        # The query heads that share a KV head are folded into the query axis, so that each key is
        # read once. The grid becomes [sequence, kv_head, query * group_size, head_dim].
        grid = q if sequences == 1 else q.index_select(0, to_grid)
        grid = grid.view(sequences, queries, kv_heads, -1, head_dim).transpose(1, 2).flatten(2, 3)
        group_size = grid.shape[2] // queries

        key_slots = (metadata.window_key_slots if window else metadata.key_slots).view(
            sequences, -1
        )
        if sinks is not None:
            # A sink is one more key and value, both zero, with a bias of its own.
            key_slots = functional.pad(key_slots, (0, 1), value=padded_batch.ZERO_SLOT)
        keys, bias_key = key_slots.shape[1], (window, logit_rows_only, is_causal, group_size)
        chunk_size = max(1, _MAX_GATHERED_KEYS // keys)
        parts = []
        for first in range(0, sequences, chunk_size):
            chunk = slice(first, first + chunk_size)
            gathered = entries.index_select(0, key_slots[chunk].flatten())
            # Each is [sequence, kv_head, key, head_dim].
            key, value = gathered.view(-1, keys, 2, kv_heads, head_dim).permute(2, 0, 3, 1, 4)
            bias = self._biases.get(bias_key)
            if bias is None:
                bias = self._bias(chunk, *bias_key, q.dtype)
            if chunk_size >= sequences:  # Keeping every chunk's bias would undo the memory bound.
                self._biases[bias_key] = bias
            if sinks is not None:
                column = sinks.view(1, kv_heads, -1, 1).repeat(len(bias), 1, queries, 1)
                bias = torch.cat((bias.expand(-1, kv_heads, -1, -1), column), 3)
            parts.append(_dot_product_attention(grid[chunk], key, value, bias, scale))
        out: Tensor = torch.cat(parts) if len(parts) > 1 else parts[0]
        out = out.unflatten(2, (queries, -1)).transpose(1, 2).reshape(sequences * queries, -1)
        return out if sequences == 1 else out.index_select(0, from_grid)

    def _bias(
        self,
        chunk: slice,
        window: int | None,
        logit_rows_only: bool,
        is_causal: bool,
        group_size: int,
        dtype: torch.dtype,
    ) -> Tensor:
        """The mask as 0 or -inf to add to the scores: [sequence, 1, query * group_size, key]."""
        metadata, sequences, keys = self.metadata, self._shape.sequences, self._shape.keys
        masks = self._mask[..., keys:] if window else self._mask[..., :keys]
        if not is_causal:  # A segment's last row sees all of the segment.
            masks = masks.any(1, keepdim=True).expand_as(masks)
        if logit_rows_only:
            rows = metadata.logit_rows[metadata.logit_query_rows].view(sequences, -1)[chunk]
            mask = masks.flatten(0, 1)[metadata.grid_indices[rows]]
        else:
            rows, mask = metadata.query_rows.view(sequences, -1)[chunk], masks[chunk]
        if window:
            key_positions = metadata.window_key_positions.view(sequences, 1, -1)[chunk]
            mask = mask & (key_positions > metadata.positions[rows][..., None] - window)
        bias = torch.where(mask, 0.0, -torch.inf).to(dtype)
        return bias[:, None, :, None].expand(-1, -1, -1, group_size, -1).flatten(2, 3)


def _dot_product_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> Tensor:
    """Avoids cuDNN, which builds a plan for each shape on each thread, so no warm-up would help."""
    backends = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(backends) if q.is_cuda else nullcontext():
        return functional.scaled_dot_product_attention(q, k, v, bias, scale=scale)
