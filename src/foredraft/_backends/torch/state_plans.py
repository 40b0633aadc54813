"""Encodes a batch's StatePlans as one array of integers, which the recurrent kernels follow.

A *step* takes a state over one entry, whose inputs are in a row of the batch or in a log row. A
*path* is a run of steps that starts from a slot. Each sequence has a path for its trunk, which is
all that comes before its tree, and a path to each new leaf, from the last slot that the trunk
saves. So the trunks' paths can all run at once, and after them the leaves' paths can.

A node that lies on several paths has a step in each, and only one of them writes anything.

    header   the batch's rows, the steps, 0, the trunks' paths, all the paths
    paths    for each: its slot, its first step, and the step after its last
    steps    each field of `_Steps` in turn, with a number for each step
"""

from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foredraft._backends.torch.padded_batch import tree_start_of
from foredraft._core.records import Batch, Segment

_NONE = -1


class _Path(NamedTuple):
    slot: int  # NO_PAGE stands for a state of zeros.
    first: int
    end: int


class _Steps(NamedTuple):
    """A step that lacks a row, a log row or a slot has -1 there."""

    input_rows: list[int]
    input_log_rows: list[int]
    output_rows: list[int]
    output_log_rows: list[int]
    output_slots: list[int]
    # The step of the entry before, or -2 - source if the entry follows its sequence's source slot.
    # A convolution looks back through these, so it needs no paths.
    previous: list[int]

    def add(self, rows: list[int], log_rows: list[int], previous: int) -> range:
        """Adds steps that write nothing yet: first over the log rows, and then over the rows."""
        first = len(self.previous)
        added = range(first, first + len(log_rows) + len(rows))
        self.input_rows.extend([_NONE] * len(log_rows) + rows)
        self.input_log_rows.extend(log_rows + [_NONE] * len(rows))
        for outputs in (self.output_rows, self.output_log_rows, self.output_slots):
            outputs.extend([_NONE] * len(added))
        self.previous.extend([previous, *added][:-1])
        return added


def encode_states(batch: Batch) -> NDArray[np.int32]:
    steps, rows = _Steps([], [], [], [], [], []), 0
    trunks: list[_Path] = []
    leaves: list[_Path] = []
    for segment in batch:
        trunk = _add_trunk(steps, segment, rows)
        if trunk:
            trunks.append(_Path(segment.state.source, trunk.start, trunk.stop))
        if segment.parents:
            leaves += _add_leaves(steps, segment, rows, trunk)
        rows += len(segment.tokens)
    # Programs take the paths in turn, so this order keeps two prompts from going to one program.
    trunks.sort(key=lambda path: path.first - path.end)
    header = rows, len(steps.previous), 0, len(trunks), len(trunks) + len(leaves)
    return np.fromiter(chain(header, *trunks, *leaves, *steps), np.int32)


def _add_trunk(steps: _Steps, segment: Segment, first_row: int) -> range:
    plan, tree_start = segment.state, tree_start_of(segment)
    rows = list(range(first_row, first_row + tree_start - segment.start))
    log_rows = list(plan.log[: min(segment.start, tree_start) - plan.length])
    trunk = steps.add(rows, log_rows, -2 - plan.source)
    steps.output_rows[trunk.stop - len(rows) :] = rows
    for length, slot in plan.saves:
        steps.output_slots[trunk[length - plan.length - 1]] = slot
    return trunk


def _add_leaves(steps: _Steps, segment: Segment, first_row: int, trunk: range) -> list[_Path]:
    """A draft model's tree grows over many passes. Only its new nodes' ancestors get steps."""
    plan, start, tree_start = segment.state, segment.start, tree_start_of(segment)
    saved, slot = plan.saves[-1] if plan.saves else (plan.length, plan.source)
    previous = trunk[saved - plan.length - 1] if plan.saves else -2 - plan.source
    # Rows of the trunk have no log rows, so those of the new nodes are counted from the end.
    end = start + len(segment.tokens)
    unwritten = {entry: plan.log[entry - end] for entry in range(max(start, tree_start), end)}
    paths = []
    while unwritten:
        entry, nodes = next(reversed(unwritten)), []  # Its children would come after it.
        while entry >= tree_start:
            nodes.append(entry)
            entry = segment.parents[entry - tree_start]
        entries = [*range(saved, tree_start), *reversed(nodes)]
        rows = [first_row + entry - start for entry in entries if entry >= start]
        log_rows = [plan.log[entry - plan.length] for entry in entries if entry < start]
        added = steps.add(rows, log_rows, previous)
        for step, entry in zip(added, entries, strict=True):
            if entry in unwritten:
                steps.output_rows[step] = steps.input_rows[step]
                steps.output_log_rows[step] = unwritten.pop(entry)
        paths.append(_Path(slot, added.start, added.stop))
    return paths
