"""Turns a batch of segments into the arrays that the reference's forward pass reads.

A CUDA graph replays fixed shapes, so on a GPU each size is rounded up to a power of two (a bucket)
and the arrays are padded. On a CPU they have the batch's exact sizes.

An *entry* is a token's index in its sequence's KV cache. A *slot* is where that entry is stored in
the cache tensor: FIRST_PAGE_SLOT + pages[entry // PAGE_SIZE] * PAGE_SIZE + entry % PAGE_SIZE.

Layers with a sliding window have pages of their own, and so slots of their own. They read only a
sequence's last entries, from the first one that any of its rows can see.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from foredraft._core.cache_groups import PAGE_SIZE
from foredraft._core.records import Batch, Segment

# Two slots come before the pages. Padded keys read the zero slot, and padded rows write their keys
# and values to the scratch slot. Padding must never read another sequence's slot: the mask gives
# that slot no weight, but zero times an overflowed value is NaN.
ZERO_SLOT, SCRATCH_SLOT, FIRST_PAGE_SLOT = 0, 1, 2

# A larger pass runs eagerly. Its kernels take far longer than their launches, so a CUDA graph would
# hold memory and save little time.
MAX_GRAPH_ROWS = 512
_MIN_ROWS = 16  # On a GPU, a pass of 16 rows takes about as long as a pass of one.
_MIN_KEYS = 256
# A pass of up to this many rows computes as many logit rows, so that there are fewer buckets.
_MAX_ROWS_WITH_ALL_LOGITS = 64

Array = TypeVar("Array")
_IntArray = NDArray[np.int64]


class BatchShape(NamedTuple):
    """The sizes of a pass. Two passes of the same shape run the same kernels."""

    rows: int  # Tokens in the whole batch.
    num_logits: int  # Rows whose logits are computed. At least one, so that no tensor is empty.
    sequences: int
    queries: int  # The most rows that any one sequence has.
    keys: int  # The most cache entries that any one sequence has, counting its new rows.
    reach: int = 0  # The most entries that any sequence's windows span. It is 0 without a window.

    @classmethod
    def of(cls, batch: Batch, window: int | None = None) -> "BatchShape":
        reach = 0
        if window:
            reach = max(window, *(_end_of(each) - first_in_window(each, window) for each in batch))
        return cls(
            sum(len(segment.tokens) for segment in batch),
            max(1, sum(segment.num_logits for segment in batch)),
            len(batch),
            max(len(segment.tokens) for segment in batch),
            max(map(_end_of, batch)),
            reach,
        )

    def bucket(self) -> "BatchShape":
        """The padded shape that serves this one."""
        rows = next_power_of_two(self.rows, _MIN_ROWS)
        return BatchShape(
            rows,
            logit_bucket(rows, self.num_logits),
            next_power_of_two(self.sequences, 1),
            next_power_of_two(self.queries, _MIN_ROWS),
            next_power_of_two(self.keys, _MIN_KEYS),
            # The reach is a little over the window, which is itself often a power of two.
            (self.reach // _MIN_KEYS + 1) * _MIN_KEYS if self.reach else 0,
        )

    @property
    def window_keys(self) -> int:
        """How many keys a windowed layer reads for each sequence."""
        return min(self.keys, self.reach)

    @property
    def logit_queries(self) -> int:
        """A bound on the logit rows that any one sequence has."""
        return min(self.queries, self.num_logits)

    @property
    def metadata_lengths(self) -> list[int]:
        """The length of each field of AttentionMetadata, in order."""
        grids = self.queries, self.logit_queries, self.keys, self.window_keys, self.window_keys
        return [*[self.rows] * 5, *[self.num_logits] * 2, *(self.sequences * n for n in grids)]


class AttentionMetadata(NamedTuple, Generic[Array]):
    """The integer inputs of a pass. Every field is stored flat.

    Matmuls take the rows of all sequences end to end. Attention takes the same rows as a grid of
    [sequence, query]. `query_rows` maps the grid to the rows, and `grid_indices` maps them back.
    Layers that run only on the logit rows have a second grid, of those.
    """

    tokens: Array  # [row]
    positions: Array  # [row]
    slots: Array  # [row]: the slot that receives the row's key and value.
    window_slots: Array  # [row]
    grid_indices: Array  # [row]: the row's index in the flattened grid.
    logit_rows: Array  # [num_logits]: the rows whose logits are computed.
    logit_grid_indices: Array  # [num_logits]
    query_rows: Array  # [sequence, query]: the row that each query comes from.
    logit_query_rows: Array  # [sequence, logit query]: an index into `logit_rows`.
    key_slots: Array  # [sequence, key]: the slot that each key is read from.
    window_key_slots: Array  # [sequence, window key]
    window_key_positions: Array  # [sequence, window key]


class PaddedBatch(NamedTuple, Generic[Array]):
    """A batch as two arrays: NumPy arrays on the host, and tensors once it is uploaded."""

    shape: BatchShape
    indices: Array  # The fields of AttentionMetadata end to end, so that one copy uploads them.
    # [sequence, query, the keys and then the window keys]: true for the query and its ancestors.
    mask: Array


def pad_batch(
    batch: Batch, shape: BatchShape, window: int | None = None
) -> PaddedBatch[NDArray[np.generic]]:
    """Fills arrays of `shape`, which must be at least as large as BatchShape.of(batch, window)."""
    flat = np.zeros(sum(shape.metadata_lengths), np.int64)
    metadata = AttentionMetadata(*np.split(flat, list(accumulate(shape.metadata_lengths))[:-1]))
    metadata.slots[:] = metadata.window_slots[:] = SCRATCH_SLOT
    metadata.key_slots[:] = metadata.window_key_slots[:] = ZERO_SLOT
    masks = np.zeros((shape.sequences, shape.queries, shape.keys + shape.window_keys), bool)
    mask, window_mask = np.split(masks, [shape.keys], axis=2)
    # A padded query needs one key, or its softmax would be NaN.
    mask[:, :, :1] = window_mask[:, :, :1] = True
    rows = logits = slice(0, 0)
    for sequence, segment in enumerate(batch):
        count, start, end = len(segment.tokens), segment.start, _end_of(segment)
        rows, logits = _span(rows.stop, count), _span(logits.stop, segment.num_logits)
        queries = _span(sequence * shape.queries, count)
        logit_queries = _span(sequence * shape.logit_queries, segment.num_logits)
        slots, positions = slots_of(segment.pages, np.arange(end)), _positions(segment)
        metadata.tokens[rows] = segment.tokens
        metadata.positions[rows] = positions[start:]
        metadata.slots[rows] = slots[start:]
        metadata.grid_indices[rows] = _indices(queries)
        metadata.query_rows[queries] = _indices(rows)
        metadata.logit_rows[logits] = np.arange(rows.stop - segment.num_logits, rows.stop)
        metadata.logit_grid_indices[logits] = _indices(logit_queries)
        metadata.logit_query_rows[logit_queries] = _indices(logits)
        metadata.key_slots[_span(sequence * shape.keys, end)] = slots
        _mark_ancestors(segment, mask[sequence])
        if window:
            first = first_in_window(segment, window)
            keys = _span(sequence * shape.window_keys, end - first)
            slots = slots_of(segment.window_pages, np.arange(first, end))
            metadata.window_slots[rows] = slots[start - first :]
            metadata.window_key_slots[keys] = slots
            metadata.window_key_positions[keys] = positions[first:]
            window_mask[sequence, :count, : end - first] = mask[sequence, :count, first:end]
    return PaddedBatch(shape, flat, masks)


def slots_of(pages: Sequence[int], entries: _IntArray) -> _IntArray:
    page, offset = np.divmod(entries, PAGE_SIZE)
    return FIRST_PAGE_SLOT + np.asarray(pages, np.int64)[page] * PAGE_SIZE + offset


def traced(moves: Sequence[tuple[int, int]]) -> _IntArray:
    """Returns [sources, targets] for one copy that has the effect of making the moves in turn."""
    origins: dict[int, int] = {}
    for source, target in moves:
        origins[target] = origins.get(source, source)
    return np.array([list(origins.values()), list(origins)], np.int64)


def tree_start_of(segment: Segment) -> int:
    """The entry of the tree's first node, or the segment's end if it has no tree."""
    return _end_of(segment) - len(segment.parents)


def first_in_window(segment: Segment, window: int) -> int:
    """The first entry that any of the segment's rows sees through a sliding window."""
    tree_start, first = tree_start_of(segment), segment.start
    for entry in (segment.start, *range(max(segment.start, tree_start), _end_of(segment))):
        steps = window - 1
        while steps and entry >= tree_start:
            entry, steps = segment.parents[entry - tree_start], steps - 1
        first = min(first, entry - steps)
    return max(first, 0)


def _end_of(segment: Segment) -> int:
    return segment.start + len(segment.tokens)


def _span(first: int, count: int) -> slice:
    return slice(first, first + count)


def _indices(span: slice) -> _IntArray:
    return np.arange(span.start, span.stop, dtype=np.int64)


def _positions(segment: Segment) -> _IntArray:
    """The position of each cache entry. A tree node's position is its parent's plus one."""
    positions = np.arange(_end_of(segment), dtype=np.int64)
    for entry, parent in enumerate(segment.parents, tree_start_of(segment)):
        positions[entry] = positions[parent] + 1
    return positions


def _mark_ancestors(segment: Segment, mask: NDArray[np.bool_]) -> None:
    """Sets mask[query, key] for each query's own entry and every entry on its path to the start."""
    tree_start = tree_start_of(segment)
    for query in range(len(segment.tokens)):
        entry = segment.start + query
        while entry >= tree_start:
            mask[query, entry] = True
            entry = segment.parents[entry - tree_start]
        mask[query, : entry + 1] = True  # Before the tree, each entry follows the previous one.


def logit_bucket(rows: int, num_logits: int) -> int:
    """The padded number of logit rows, for a pass that has been padded to `rows`."""
    return rows if rows <= _MAX_ROWS_WITH_ALL_LOGITS else next_power_of_two(num_logits, _MIN_ROWS)


def next_power_of_two(count: int, minimum: int) -> int:
    return max(minimum, 1 << (count - 1).bit_length())
