"""Paged tree attention, split over keys. ragged_batch.py explains its work items and order."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from foredraft._backends.torch.attention import PagedAttention, PagedKvCache
from foredraft._backends.torch.kernel_choice import seeded_normal
from foredraft._backends.torch.kernels.elementwise import grid_and_tile, row_stride
from foredraft._backends.torch.kernels.online_softmax import LOG2_E, merge_kernel, partials_kernel
from foredraft._backends.torch.padded_batch import (
    FIRST_PAGE_SLOT,
    BatchShape,
    PaddedBatch,
    pad_batch,
)
from foredraft._backends.torch.ragged_batch import SPLIT_SIZE, RaggedBatch, RaggedEncoder
from foredraft._backends.torch.transfers import upload
from foredraft._backends.torch.weights import TorchWeights
from foredraft._core.cache_groups import PAGE_SIZE
from foredraft._core.records import Segment
from foredraft._models.attention import AttentionConfig
from foredraft._models.cache_shapes import KvShape
from foredraft._models.config import ModelConfig
from foredraft._models.tensor_spec import tensor_name

_UNLIMITED = 1 << 30
_MERGE_NUMBERS = 512  # For each program.
_PROGRAMS_PER_MULTIPROCESSOR = 4


class TileSizes(NamedTuple):
    """Tile sizes never depend on the batch, because they set the order of sums."""

    queries: int  # Pairs of a row and a head. The heads that share a KV head are in one tile.
    keys: int
    dims: int

    @classmethod
    def of(cls, head_dim: int, group_size: int, element_bytes: int = 2) -> "TileSizes":
        """Tiles shrink as heads grow, to stay within the registers and the shared memory."""
        dims = max(16, triton.next_power_of_2(head_dim))
        queries = max(16, min(64, 4096 // dims), triton.next_power_of_2(group_size))
        return cls(queries, max(16, min(64, 16384 // (dims * element_bytes))), dims)


def tile_rows(model: ModelConfig) -> int:
    """The most rows that a work item may have, in every layer."""
    sizes = [(each.head_dim, each.heads // each.kv_heads) for each in _mixers(model).values()]
    return min((TileSizes.of(dim, group).queries // group for dim, group in sizes), default=1)


def _mixers(model: ModelConfig) -> dict[int, AttentionConfig]:
    mixers = enumerate(layer.mixer for layer in model.layer_configs)
    return {index: mixer for index, mixer in mixers if isinstance(mixer, AttentionConfig)}


class RaggedAttention:
    """Implements Attention."""

    def __init__(self, cache: PagedKvCache, batch: RaggedBatch[Tensor]) -> None:
        self.metadata = batch.metadata()
        self._cache = cache
        self._partials = batch.shape.partials

    @property
    def logit_slots(self) -> Tensor:
        return self.metadata.logit_slots

    def write(self, k: Tensor, v: Tensor, layer: int) -> None:
        entries, metadata = self._cache.layers[layer], self.metadata
        slots = metadata.window_slots if self._cache.shapes[layer].window else metadata.slots
        grid, tile = grid_and_tile(*k.shape)
        _write_kv_kernel[grid](
            k,
            row_stride(k),
            v,
            row_stride(v),
            entries,
            slots,
            *k.shape,
            *tile,
            enable_fp_fusion=False,
        )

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
        metadata, (kv_heads, head_dim, window) = self.metadata, self._cache.shapes[layer]
        heads = q.shape[1] // head_dim
        tile = TileSizes.of(head_dim, heads // kv_heads, q.element_size())
        query_of = metadata.logit_indices if logit_rows_only else metadata.rows
        sums = q.new_empty(self._partials, heads, head_dim, dtype=torch.float32)
        scores = q.new_empty(self._partials, heads, 2, dtype=torch.float32)
        # Each program takes work items in turn, so the grid does not depend on their number.
        partials_kernel[(_programs(q.device),)](
            q,
            row_stride(q),
            self._cache.layers[layer],
            sums,
            scores,
            query_of,
            metadata.positions,
            metadata.first_partials,
            metadata.item_count,
            metadata.window_offset,
            metadata.tables,
            scale * LOG2_E.value,
            window or 0,
            0 if is_causal else _UNLIMITED,
            kv_heads,
            heads // kv_heads,
            head_dim,
            *tile,
            num_warps=8 if tile.dims > 256 else 4,
            num_stages=3,
            enable_fp_fusion=False,
        )
        out = q.new_empty(q.shape)
        block_heads = max(1, _MERGE_NUMBERS // tile.dims)
        merge_kernel[len(q), triton.cdiv(heads, block_heads)](
            sums,
            scores,
            sinks,
            out,
            metadata.logit_rows if logit_rows_only else metadata.rows,
            query_of,
            metadata.positions,
            metadata.first_partials,
            metadata.partial_counts,
            metadata.leading_splits,
            window or 0,
            heads,
            head_dim,
            block_heads,
            tile.dims,
            enable_fp_fusion=False,
        )
        return out


@cache
def _programs(device: torch.device) -> int:
    if device.type != "cuda":
        return 2  # The interpreter runs programs one after another.
    multiprocessors: int = torch.cuda.get_device_properties(device).multi_processor_count
    return _PROGRAMS_PER_MULTIPROCESSOR * multiprocessors


@triton.jit(do_not_specialize=["rows"])
def _write_kv_kernel(
    k: tl.tensor,
    k_stride: int,
    v: tl.tensor,
    v_stride: int,
    entries: tl.tensor,
    slots: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    inside = (row < rows) & (columns < WIDTH)
    entry = entries + tl.load(slots + row, row < rows, 0).to(tl.int64) * 2 * WIDTH + columns
    tl.store(entry, tl.load(k + row * k_stride + columns, inside), inside)
    tl.store(entry + WIDTH, tl.load(v + row * v_stride + columns, inside), inside)


def check(weights: TorchWeights) -> None:
    shard, layers = weights.shard, set()
    for index, mixer in _mixers(shard.model).items():
        # A head that reads its target's cache has no shapes of its own.
        whole = KvShape(mixer.kv_heads, mixer.head_dim, mixer.window)
        shape = shard.kv_shapes.get(index if mixer.kv_source is None else mixer.kv_source, whole)
        width = len(shard.spans(tensor_name("query", index))[0])
        layers.add((width, shape, mixer.sinks))
    for width, shape, has_sinks in layers:
        _check_layer(weights, width, shape, has_sinks)


def _check_layer(weights: TorchWeights, width: int, shape: KvShape, has_sinks: bool) -> None:
    """Runs a tree that crosses into a second split, beside a short prompt."""
    start, pages = SPLIT_SIZE - 2, range(SPLIT_SIZE // PAGE_SIZE, -1, -1)
    parents = [start, start, start + 2, start + 3]
    batch = [
        Segment(pages, start, [0] * 5, parents, window_pages=pages),
        Segment([len(pages)], 0, [0] * 3, window_pages=[len(pages)]),
    ]
    exact = BatchShape.of(batch, shape.window)
    encoder = RaggedEncoder(
        batch, tile_rows(weights.shard.model), has_window=True, has_states=False, is_causal=True
    )
    _, *arrays = pad_batch(batch, exact, shape.window)
    padded = PaddedBatch(exact, *(upload(array, weights.device) for array in arrays))
    ragged = RaggedBatch(
        encoder.shape, upload(encoder.encode(encoder.shape).indices, weights.device)
    )

    random = seeded_normal(weights.device, weights.dtype)
    q, (k, v) = random(exact.rows, width), random(2, exact.rows, shape.kv_heads * shape.head_dim)
    sinks = random(width // shape.head_dim) if has_sinks else None
    cache = PagedKvCache({0: shape}, len(pages) + 1, len(pages) + 1, weights.dtype, weights.device)
    entries = cache.layers[0][FIRST_PAGE_SLOT:]
    earlier, outputs = random(*entries.shape), []
    for attention in (RaggedAttention(cache, ragged), PagedAttention(cache, padded)):
        entries.copy_(earlier)
        attention.write(k, v, 0)
        outputs.append(attention.attend(q, 0, 2 * shape.head_dim**-0.5, sinks))
    torch.testing.assert_close(*outputs, rtol=0.05, atol=0.05)
