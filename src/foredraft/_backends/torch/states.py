"""The state slots and log rows of recurrent layers, and how a pass follows each StatePlan.

A log row holds an entry's inputs to the recurrence. So a pass puts the logged entries in front of
its own rows, and runs them all in the same way.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from foredraft._backends.torch.padded_batch import tree_start_of
from foredraft._backends.torch.recurrences import Recurrence, Tree
from foredraft._backends.torch.shard import Shard, log_width, state_shape
from foredraft._backends.torch.transfers import upload
from foredraft._core.cache_groups import CacheGroups
from foredraft._core.records import NO_PAGE, ROOT, Batch, Segment


class StateCache:
    """One shard's slots and log rows, by the recurrence's name."""

    def __init__(self, shard: Shard, groups: CacheGroups, device: torch.device) -> None:
        self.slots: dict[str, Tensor] = {}
        self.logs: dict[str, Tensor] = {}
        empty = partial(torch.empty, dtype=torch.float32, device=device)
        for name, shape in shard.recurrences.items():
            self.slots[name] = empty(groups.state_slots, *state_shape(shape))
            self.logs[name] = empty(groups.log_rows, log_width(shape))


class BatchStates:
    """Runs every recurrence of one pass, a sequence at a time."""

    def __init__(self, cache: StateCache, batch: Batch, device: torch.device) -> None:
        self._cache = cache
        self._rows = [len(segment.tokens) for segment in batch]
        self._segments = [SegmentStates(segment, device) for segment in batch if cache.slots]

    def run(self, name: str, recurrence: Recurrence, inputs: Tensor) -> Tensor:
        slots, log = self._cache.slots[name], self._cache.logs[name]
        segments = zip(self._segments, inputs.split(self._rows), strict=True)
        return torch.cat([each.run(recurrence, rows, slots, log) for each, rows in segments])


class SegmentStates:
    """A segment's entries are counted from its source state. The trunk comes before the tree."""

    def __init__(self, segment: Segment, device: torch.device) -> None:
        plan, logged = segment.state, segment.start - segment.state.length
        self._source = plan.source
        self._saves = {length - plan.length: slot for length, slot in plan.saves}
        self._trunk = tree_start_of(segment) - plan.length
        log = upload(np.array(plan.log, np.int64), device)
        self._read_rows, self._written_rows = log[:logged], log[logged:]
        self._tree: Tree | None = None
        if segment.parents:
            parents = [parent - tree_start_of(segment) for parent in segment.parents]
            nodes, self._tree = _paths_to_last(len(self._written_rows), parents, device)
            self._nodes = nodes + self._trunk

    def run(self, recurrence: Recurrence, rows: Tensor, slots: Tensor, log: Tensor) -> Tensor:
        inputs = torch.cat((log[self._read_rows], rows)) if len(self._read_rows) else rows
        state = recurrence.zero_state() if self._source == NO_PAGE else slots[self._source]
        outputs, first = [], 0
        for end in sorted({*self._saves, self._trunk} - {0}):
            output, state = recurrence.chain(state, inputs[first:end])
            outputs.append(output)
            if end in self._saves:
                slots[self._saves[end]] = state
            first = end
        if self._tree:
            outputs.append(recurrence.tree(state, inputs[self._nodes], self._tree))
            log.index_copy_(0, self._written_rows, rows[-len(self._written_rows) :])
        return torch.cat(outputs)[-len(rows) :]


def _paths_to_last(count: int, parents: Sequence[int], device: torch.device) -> tuple[Tensor, Tree]:
    """Returns the last `count` nodes and their ancestors, and the tree that they form.

    A draft model's tree grows over many passes, and most of it is of no use to any one of them.
    """
    ancestors = np.eye(len(parents), dtype=np.float32)
    for node, parent in enumerate(parents):
        if parent != ROOT:
            ancestors[node] += ancestors[parent]
    nodes = np.flatnonzero(ancestors[-count:].any(0))
    kept_parents = np.array(parents, np.int64)[nodes]
    renumbered = np.where(kept_parents == ROOT, ROOT, np.searchsorted(nodes, kept_parents))
    tree = Tree(upload(renumbered, device), upload(ancestors[np.ix_(nodes, nodes)], device))
    return upload(nodes, device), tree
