"""Turns a batch of segments into what the kernels read: page tables, and lists of ancestors.

Nothing is padded to the longest sequence. For a CUDA graph the rows are rounded up to a bucket, but
the lengths are data, so one graph serves a context of any length.

Attention cuts a sequence's *positions* into splits of SPLIT_SIZE. A row's softmax over one split is
a partial result, and its partials are merged from the first split to the last. A work item computes
one partial for each of a few consecutive rows. It may cover several splits only if it starts at
split 0, since merging those first is what the fixed order does anyway. So the host is free to
choose the items, and a row's bits do not depend on that choice.

In a tree, a node's ancestor at position p need not be entry p. The splits where that happens get
one item for each row, which lists the slots of that row's ancestors by position. A bitmask over the
entries would sum the same keys in another order than plain decoding does.
"""

from bisect import bisect
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from foredraft._backends.torch.padded_batch import (
    FIRST_PAGE_SLOT,
    MAX_GRAPH_ROWS,
    SCRATCH_SLOT,
    Array,
    logit_bucket,
    next_power_of_two,
    tree_start_of,
)
from foredraft._backends.torch.state_plans import encode_states
from foredraft._core.cache_groups import PAGE_SIZE
from foredraft._core.records import Batch, Segment

SPLIT_SIZE = 256

_MAX_PARTIALS = 4096  # For the shared splits of one pass. This bounds attention's workspace.
_MAX_SPLIT_ROWS = 128  # A longer segment has enough rows to fill a GPU with one item for each tile.
_MIN_TABLE_WORDS, _MIN_STATE_WORDS = 8192, 1024
_ALIGNMENT = 4  # Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.


def usual_partials(rows: int) -> int:
    """A bound on a pass's partials, unless a tree is deeper than a split.

    Beyond the shared splits, a row has one for itself and two for a path that crosses a split's
    end. All graphs get the same number, so that they can reuse one block of their memory pool.
    """
    return _MAX_PARTIALS + 3 * max(rows, MAX_GRAPH_ROWS)


class RaggedShape(NamedTuple):
    """The sizes of a pass. Two passes of the same shape launch the same kernels."""

    rows: int
    num_logits: int  # At least one, so that no tensor is empty.
    partials: int
    state_words: int
    table_words: int

    def bucket(self, min_rows: int = 1) -> "RaggedShape":
        """The padded shape that serves this one."""
        rows = _row_bucket(max(self.rows, min_rows))
        return RaggedShape(
            rows,
            logit_bucket(rows, self.num_logits),
            max(self.partials, usual_partials(rows)),
            self.state_words and next_power_of_two(self.state_words, _MIN_STATE_WORDS),
            next_power_of_two(self.table_words, _MIN_TABLE_WORDS),
        )

    @property
    def metadata_lengths(self) -> list[int]:
        """The length of each field of RaggedMetadata, in order."""
        variable = self.state_words, self.table_words
        return [*[self.rows] * 9, *[self.num_logits] * 2, *[1] * 4, *variable]


class RaggedMetadata(NamedTuple, Generic[Array]):
    """The integer inputs of a pass."""

    tokens: Array  # [row]
    positions: Array  # [row]
    slots: Array  # [row]: the slot that receives the row's key and value.
    window_slots: Array  # [row]
    rows: Array  # [row]: the row itself.
    logit_indices: Array  # [row]: its index in `logit_rows`, or -1.
    first_partials: Array  # [row]: where its partials start in the workspace.
    partial_counts: Array  # [row]
    leading_splits: Array  # [row]: how many splits its first partial covers.
    logit_rows: Array  # [num_logits]: the rows whose logits are computed.
    logit_slots: Array  # [num_logits]
    row_count: Array  # [1]: the rows that are not padding.
    logit_count: Array  # [1]
    item_count: Array  # [1]
    window_offset: Array  # [1]: how far a windowed layer's pages and paths lie after the others'.
    states: Array  # For recurrent layers, from `encode_states`.
    tables: Array  # The work items, and then the pages and paths that they point to.


class WorkItem(NamedTuple):
    """The attention kernel reads these fields by their order."""

    first_row: int
    rows: int
    partial: int  # Which of each row's partials it computes.
    begin: int  # The positions of its keys.
    end: int
    lowest_position: int  # Among its rows. That row's window starts first.
    pages: int  # Where its sequence's page table is in `tables`.
    path_start: int  # From this position on, the keys' slots are listed, at `path` in `tables`.
    path: int


class RaggedBatch(NamedTuple, Generic[Array]):
    """A batch as one array: a NumPy array on the host, and a tensor once it is uploaded."""

    shape: RaggedShape
    indices: Array

    def metadata(self) -> RaggedMetadata[Array]:
        fields, start = [], 0
        for length in self.shape.metadata_lengths:
            fields.append(self.indices[start : start + length])  # type: ignore[index]
            start += _aligned(length)
        return RaggedMetadata(*fields)


class _Ancestry(NamedTuple):
    """A row's ancestor at a position is that entry, up to `path_start`. `path` has the rest."""

    path_start: int
    path: Sequence[int] = ()

    @property
    def position(self) -> int:
        return self.path_start + len(self.path) - 1


class _Tile(NamedTuple):
    """Consecutive rows of one segment, which read the keys that they share together."""

    sequence: int
    first_row: int
    ancestries: Sequence[_Ancestry]
    shared_end: int  # Each row sees any position before this one at that same entry, or not at all.
    may_split: bool

    @property
    def shared_splits(self) -> int:
        return -(-self.shared_end // SPLIT_SIZE)


class RaggedEncoder:
    """Encodes one batch. Rows see later rows of their segment unless it `is_causal`."""

    def __init__(
        self, batch: Batch, tile_rows: int, *, has_window: bool, has_states: bool, is_causal: bool
    ) -> None:
        self._batch = batch
        self._states = encode_states(batch) if has_states else np.zeros(0, np.int32)
        self._ancestries = [_ancestries_of(segment) for segment in batch]
        self._page_tables = [[segment.pages for segment in batch]]
        if has_window:
            self._page_tables.append([segment.window_pages for segment in batch])
        self._tables: list[list[int]] = [[] for _ in self._page_tables]
        self._page_offsets = [self._add_pages(sequence) for sequence in range(len(batch))]
        self._items: list[WorkItem] = []
        self._partial_counts: list[int] = []
        self._leading_splits: list[int] = []
        tiles = list(self._tiles(tile_rows, is_causal))
        most = _most_partials(tiles)
        for tile in tiles:
            self._add_items(tile, most if tile.may_split else 1)

    @property
    def shape(self) -> RaggedShape:
        return RaggedShape(
            len(self._partial_counts),
            max(1, sum(segment.num_logits for segment in self._batch)),
            sum(self._partial_counts),
            len(self._states),
            len(self._items) * len(WorkItem._fields) + sum(map(len, self._tables)),
        )

    def encode(self, shape: RaggedShape) -> RaggedBatch[NDArray[np.int32]]:
        """`shape` must be at least as large as this batch's own."""
        words = sum(map(_aligned, shape.metadata_lengths))
        encoded = RaggedBatch(shape, np.zeros(words, np.int32))
        metadata, batch = encoded.metadata(), self._batch
        metadata.slots[:] = metadata.window_slots[:] = metadata.logit_slots[:] = SCRATCH_SLOT
        metadata.rows[:] = np.arange(shape.rows)
        metadata.logit_indices[:] = -1

        _fill(metadata.tokens, [token for segment in batch for token in segment.tokens])
        _fill(metadata.positions, [each.position for rows in self._ancestries for each in rows])
        for slots, pages in zip(
            (metadata.slots, metadata.window_slots), self._page_tables, strict=False
        ):
            _fill(slots, [s for i in range(len(batch)) for s in _slots(pages[i], _new(batch[i]))])
        _fill(metadata.partial_counts, self._partial_counts)
        _fill(metadata.leading_splits, self._leading_splits)
        metadata.first_partials[1:] = metadata.partial_counts[:-1].cumsum()

        logit_rows: list[int] = []
        rows = 0
        for segment in batch:
            rows += len(segment.tokens)
            logit_rows += range(rows - segment.num_logits, rows)
        _fill(metadata.logit_rows, logit_rows)
        _fill(metadata.logit_slots, metadata.slots[logit_rows])
        metadata.logit_indices[logit_rows] = range(len(logit_rows))

        metadata.row_count[0], metadata.logit_count[0] = rows, len(logit_rows)
        metadata.item_count[0], metadata.window_offset[0] = len(self._items), len(self._tables[0])
        _fill(metadata.states, self._states)
        _fill(metadata.tables, [word for part in (*self._items, *self._tables) for word in part])
        return encoded

    def _tiles(self, tile_rows: int, is_causal: bool) -> Iterator[_Tile]:
        first_row = 0
        for sequence, ancestries in enumerate(self._ancestries):
            may_split = len(ancestries) <= _MAX_SPLIT_ROWS
            for first in range(0, len(ancestries), tile_rows):
                rows = ancestries[first : first + tile_rows]
                if path_starts := [each.path_start for each in rows if each.path]:
                    shared_end = min(path_starts) // SPLIT_SIZE * SPLIT_SIZE
                else:
                    shared_end = (rows if is_causal else ancestries)[-1].path_start
                yield _Tile(sequence, first_row + first, rows, shared_end, may_split)
            first_row += len(ancestries)

    def _add_items(self, tile: _Tile, most_partials: int) -> None:
        pages, rows = self._page_offsets[tile.sequence], len(tile.ancestries)
        shared = min(tile.shared_splits, most_partials)
        leading = tile.shared_splits - shared + 1
        lowest, begin = min(each.position for each in tile.ancestries), 0
        for partial in range(shared):
            end = min((leading + partial) * SPLIT_SIZE, tile.shared_end)
            self._items.append(
                WorkItem(tile.first_row, rows, partial, begin, end, lowest, pages, end, 0)
            )
            begin = end
        for row, ancestry in enumerate(tile.ancestries, tile.first_row):
            position, path = ancestry.position, self._add_path(tile.sequence, ancestry.path)
            begins = range(tile.shared_end, position + 1, SPLIT_SIZE)
            for partial, begin in enumerate(begins, shared):
                end = min(begin + SPLIT_SIZE, position + 1)
                self._items.append(
                    WorkItem(
                        row, 1, partial, begin, end, position, pages, ancestry.path_start, path
                    )
                )
            self._partial_counts.append(shared + len(begins))
            self._leading_splits.append(leading)

    def _add_pages(self, sequence: int) -> int:
        """Returns where the page table starts, counted from the end of the work items."""
        start, count = len(self._tables[0]), -(-_new(self._batch[sequence]).stop // PAGE_SIZE)
        for table, pages in zip(self._tables, self._page_tables, strict=True):
            table += pages[sequence][:count]
        return start

    def _add_path(self, sequence: int, entries: Sequence[int]) -> int:
        start = len(self._tables[0])
        if entries:
            for table, pages in zip(self._tables, self._page_tables, strict=True):
                table += _slots(pages[sequence], entries)
        return start


def _ancestries_of(segment: Segment) -> list[_Ancestry]:
    tree_start = tree_start_of(segment)
    nodes: list[_Ancestry] = []
    for entry, parent in enumerate(segment.parents, tree_start):
        start, path = nodes[parent - tree_start] if parent >= tree_start else (parent + 1, ())
        is_in_place = entry == start and not path
        nodes.append(_Ancestry(start + 1) if is_in_place else _Ancestry(start, (*path, entry)))
    trunk = [_Ancestry(entry + 1) for entry in range(segment.start, tree_start)]
    return trunk + nodes[max(segment.start - tree_start, 0) :]


def _most_partials(tiles: Sequence[_Tile]) -> int:
    """The highest limit on one row's shared partials under which all fit in the workspace."""
    sizes = [(len(tile.ancestries), tile.shared_splits) for tile in tiles if tile.may_split]
    limits = range(2, max((splits for _, splits in sizes), default=0) + 1)
    return 1 + bisect(
        limits, _MAX_PARTIALS, key=lambda most: sum(rows * min(n, most) for rows, n in sizes)
    )


def _new(segment: Segment) -> range:
    return range(segment.start, segment.start + len(segment.tokens))


def _slots(pages: Sequence[int], entries: Sequence[int]) -> list[int]:
    """`slots_of` for a few entries, where converting a long page table would cost more."""
    return [FIRST_PAGE_SLOT + pages[e // PAGE_SIZE] * PAGE_SIZE + e % PAGE_SIZE for e in entries]


def _fill(array: NDArray[np.int32], values: Sequence[int] | NDArray[np.int32]) -> None:
    array[: len(values)] = values


def _row_bucket(rows: int) -> int:
    step = 16 if rows <= 64 else 32
    return next_power_of_two(rows, 1) if rows <= 16 else -(-rows // step) * step


def _aligned(words: int) -> int:
    return -(-words // _ALIGNMENT) * _ALIGNMENT
