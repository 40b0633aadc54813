"""Runs a draft model over the trees of any number of sequences. Heads share part of that."""

from collections.abc import Iterable, Mapping, Sequence
from time import perf_counter
from typing import Generic, NamedTuple, TypeVar, cast

from foredraft._core.cache import CachePools
from foredraft._core.costs import CostEstimator, ExpertRouting, PassShape
from foredraft._core.interfaces import DeviceModel, Logits, Model, Network
from foredraft._core.limits import CPU_LIMITS, Limits
from foredraft._core.records import PREFILL_ROWS, MaskAfter, Sampling, Segment
from foredraft._core.timeline import NoTimeline, Timeline
from foredraft._drafters.rollout import Rollout
from foredraft._drafters.sources.base import Work
from foredraft._drafters.top_k import DEFAULT_TOP_K, rank_nodes
from foredraft._drafters.tree import DraftTree, Node
from foredraft._drafters.vocabulary import TrimmedVocabulary

NetworkT = TypeVar("NetworkT", bound=Network)
_NodesByTree = Mapping[DraftTree, Sequence[Node]]


class _TreeSegment(NamedTuple):
    tree: DraftTree
    segment: Segment
    nodes: list[Node]  # One for each of the segment's logit rows.


class DraftRunner(Generic[NetworkT]):
    """Holds a network's page pools, its trimmed vocabulary and the cost of its passes."""

    def __init__(
        self,
        model: NetworkT,
        prefix_cache_tokens: int = 0,
        timeline: Timeline | None = None,
        logit_rows: int = PREFILL_ROWS,
        routing: ExpertRouting | None = None,
        trimmed_vocabulary: int | None = None,
        limits: Limits = CPU_LIMITS,
    ) -> None:
        """No pass has more than `logit_rows` rows of logits."""
        self.model = model
        self.logit_rows = logit_rows
        self.waits_once = limits.draft_waits_once
        # A target on such hardware has prefill chunks this long, even if this model's are not.
        self.longest_backlog = limits.prefill_rows
        self.pools = CachePools(model, prefix_cache_tokens, limits.fitted_to(model))
        # The prior is far too cheap, so that the model is always run at least once.
        self.passes = CostEstimator(prior_seconds=1e-5, routing=routing, prior=limits.cost_prior)
        size, is_late = trimmed_vocabulary, limits.draft_waits_once
        self.trimmed = TrimmedVocabulary(model, size, is_late=is_late) if size else None
        self._timeline = timeline or NoTimeline()

    def add_to_vocabulary(self, tokens: Iterable[int]) -> None:
        if self.trimmed:
            self.trimmed.add(tokens)

    def prepare_pass(self) -> None:
        if self.trimmed:
            self.trimmed.apply()

    def record_pass(self, shape: PassShape, began: float, *, is_typical: bool = True) -> None:
        """Only a typical pass counts toward the cost of later ones."""
        ended = perf_counter()
        if is_typical:
            self.passes.observe(shape, ended - began)
        self._timeline.add("drafter", "draft pass", began, ended, rows=shape.rows)

    def finish_rollout(self, rollout: Rollout) -> None:
        self.add_to_vocabulary(rollout.finish())
        if not (count := len(rollout.shapes)):
            return
        ended = perf_counter()
        rows, keys, pairs, sequences = map(sum, zip(*rollout.shapes, strict=True))
        if rollout.is_typical:  # Only the passes' total time is known, so their mean is observed.
            mean = PassShape(rows / count, keys / count, pairs / count, round(sequences / count))
            self.passes.observe(mean, (ended - rollout.began) / count)
        self._timeline.add("drafter", "draft passes", rollout.began, ended, rows=rows, passes=count)


class DraftModel(DraftRunner[Model]):
    def new_tree(
        self,
        tokens: Sequence[int],
        sampling: Sampling,
        mask_after: MaskAfter | None = None,
        *,
        is_sampled: bool = False,
        start: int = 0,
    ) -> DraftTree:
        return DraftTree(
            self.model,
            self.pools,
            tokens,
            sampling,
            mask_after,
            is_sampled=is_sampled,
            start=start,
            longest_backlog=self.longest_backlog,
        )

    def score(
        self, nodes: _NodesByTree, top_k: int = DEFAULT_TOP_K, rollout: Rollout | None = None
    ) -> Work:
        """Scores the nodes and their ancestors, as far as the model's context and pages allow.

        With a `rollout`, the passes join it and are not awaited.
        """
        pending = dict(nodes)
        while pending := self._unscored(pending):
            batch: list[_TreeSegment] = []
            rows, room = 0, self.logit_rows - 1  # A segment may add a row for its tree's root.
            for tree in list(pending):
                if not (begun := tree.begin_pass(_first_unscored(pending[tree], room))):
                    del pending[tree]
                    continue
                segment, scored = begun
                batch.append(_TreeSegment(tree, segment, scored))
                rows, room = rows + len(segment.tokens), room - len(scored)
                if rows >= self.pools.prefill_rows or room <= 0:
                    break
            if batch:
                self._run(batch, top_k, rollout)
            if self._unscored(pending):
                yield

    def _unscored(self, nodes: _NodesByTree) -> dict[DraftTree, Sequence[Node]]:
        return {
            tree: left
            for tree, some in nodes.items()
            if (left := [node for node in some if not node.is_scored and tree.can_score(node)])
        }

    def _run(self, batch: list[_TreeSegment], top_k: int, rollout: Rollout | None) -> None:
        began = perf_counter()
        segments = [self._within_vocabulary(each.segment) for each in batch]
        scored = [(each.tree, node) for each in batch for node in each.nodes]
        if rollout and (tokens := rollout.tokens(scored)) is not None:
            logits: Logits = cast(DeviceModel, self.model).run(segments, tokens)
        else:
            self.add_to_vocabulary(token for segment in segments for token in segment.tokens)
            self.prepare_pass()
            logits = self.model.run(segments)
        for each in batch:
            each.tree.end_pass()
        if rollout:
            rollout.add_pass(PassShape.of(segments), logits, scored)
        else:
            rank_nodes(logits, scored, top_k)
            self.record_pass(PassShape.of(segments), began)

    def _within_vocabulary(self, segment: Segment) -> Segment:
        """The target may have more ids. Replacing those with 0 can only make a draft worse."""
        limit = self.model.vocabulary
        if max(segment.tokens) < limit:
            return segment
        return segment._replace(tokens=[token if token < limit else 0 for token in segment.tokens])


def _first_unscored(nodes: Sequence[Node], count: int) -> list[Node]:
    """Up to `count` of the nodes and their ancestors below the root, with parents first."""
    chosen: dict[Node, None] = {}
    for node in nodes:
        chosen.update((step, None) for step in node.path() if not step.is_scored)
        if len(chosen) >= count:
            break
    return list(chosen)[:count]
