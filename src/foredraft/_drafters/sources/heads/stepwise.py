"""Drafts with a head that takes one pass for each level: MTP, EAGLE-3 or Gemma's assistant.

A node's row reads the state that its parent's row gave, so the two cannot share a pass.
"""

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import NamedTuple, cast

from foredraft._core.costs import PassShape
from foredraft._core.interfaces import DeviceHead, DeviceRows
from foredraft._core.records import Segment
from foredraft._drafters.rollout import Rollout
from foredraft._drafters.sources.base import SequenceInfo, TokenPath, Work
from foredraft._drafters.sources.heads.base import HeadRunner, HeadSource, HeadState
from foredraft._drafters.sources.model import RolloutSource
from foredraft._drafters.top_k import rank_nodes
from foredraft._drafters.tree import Node


class _HeadRows(NamedTuple):
    """One sequence's part of a pass."""

    state: "StepwiseState"
    segments: list[Segment]
    features: list[DeviceRows]
    nodes: list[Node]  # One for each logit row.
    read: range = range(0)  # The target's features that the rows add to the head's cache.


class StepwiseState(HeadState):
    def needs_pass(self, path: TokenPath) -> bool:
        return self._is_next(self.node(path))

    def next_rows(self, wanted: Sequence[Node], limit: int) -> _HeadRows | None:
        """The rows for up to `limit` of the nodes, or None if nothing more can run."""
        if self.cache and self.cache.unread:
            return self._reading_rows()
        nodes = [node for node in wanted if self._is_next(node)][:limit]
        if not (nodes and self.can_draft):
            return None
        features = [node.parent.state if node.parent else self.last_feature() for node in nodes]
        if not self.cache:
            # Each row stands at the target's last entry, and writes nothing there.
            pages, windows = self._target.pages, self._target.window_pages
            last = self._target.length - 1
            segments = [Segment(pages, last, [node.token], window_pages=windows) for node in nodes]
            return _HeadRows(self, segments, features, nodes)
        parents = [node.parent.entry for node in nodes if node.parent]
        if not (segment := self.cache.add_nodes([node.token for node in nodes], parents)):
            return None
        for entry, node in enumerate(nodes, segment.start):
            node.entry = entry
        return _HeadRows(self, [segment], features, nodes)

    def _is_next(self, node: Node) -> bool:
        return self.is_live and not node.is_scored and (not node.parent or node.parent.is_scored)

    def _reading_rows(self) -> _HeadRows | None:
        """The row that pairs the last feature with the root gives the root's logits."""
        assert self.cache
        if not (begun := self.cache.begin_reading(self.tree.tokens)):
            return None
        (segment, read), nodes = begun, []
        if self.can_draft and read.stop == self._target.length:
            nodes, segment = [self.tree.root], segment._replace(num_logits=1)
            self.tree.root.entry = segment.start + len(read) - 1
        return _HeadRows(self, [segment], [self.features(read)], nodes, read)


class StepwiseSource(HeadSource[StepwiseState], RolloutSource[HeadRunner, StepwiseState]):
    def start(self, tokens: Sequence[int], info: SequenceInfo) -> StepwiseState:
        return StepwiseState(*self._parts(tokens, info))

    def _score(
        self, nodes: Mapping[StepwiseState, Sequence[Node]], rollout: Rollout | None = None
    ) -> Work:
        while batch := self._next_batch(nodes):
            self._run(batch, rollout)
            yield

    def _next_batch(self, nodes: Mapping[StepwiseState, Sequence[Node]]) -> list[_HeadRows]:
        batch, rows, room = [], 0, self.model.logit_rows
        for state, some in nodes.items():
            if each := state.next_rows(some, room):
                batch.append(each)
                rows, room = rows + max(len(each.read), len(each.nodes)), room - len(each.nodes)
                if rows >= self.model.pools.prefill_rows or room <= 0:
                    break
        return batch

    def _run(self, batch: list[_HeadRows], rollout: Rollout | None) -> None:
        began = perf_counter()
        self.model.prepare_pass()
        segments = [segment for each in batch for segment in each.segments]
        features = [rows for each in batch for rows in each.features]
        scored = [(each.state.tree, node) for each in batch for node in each.nodes]
        if rollout and (tokens := rollout.tokens(scored)) is not None:
            result = cast(DeviceHead, self.model.model).run(segments, features, tokens)
        else:
            result = self.model.model.run(segments, features)
        for each in batch:
            if each.state.cache and each.read:
                each.state.cache.end_pass(each.read)
        for row, (_, node) in enumerate(scored):
            node.state = result.states[row : row + 1]
        # Without logits the layer's second half does not run, so the time predicts no other pass.
        shape, is_typical = PassShape.of(segments), bool(scored)
        if rollout:
            rollout.add_pass(shape, result.logits[0], scored)
            rollout.is_typical &= is_typical
        else:
            rank_nodes(result.logits[0], scored)
            self.model.record_pass(shape, began, is_typical=is_typical)
