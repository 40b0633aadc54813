"""Drafts with a head that gives every level in one pass: DFlash, DSpark, DFlash2 or Medusa.

The pass leaves a top-k for each level, which is the same under every parent. If the head has pair
scores, they adjust it for each parent, on the host. So a tree of any shape needs no second pass.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from itertools import islice
from time import perf_counter

from msgspec import structs

from foredraft._core.costs import PassShape
from foredraft._core.interfaces import HeadResult, collect
from foredraft._core.records import Mask, SampleRequest, Segment, TopK, allows
from foredraft._drafters.sources.base import (
    Features,
    SequenceInfo,
    SourceQuery,
    Suggestion,
    TokenPath,
    Work,
)
from foredraft._drafters.sources.heads.base import HeadRunner, HeadSource, HeadState
from foredraft._drafters.sources.heads.levels import Level, PairTables
from foredraft._drafters.top_k import DEFAULT_TOP_K, queue_rankings
from foredraft._models.heads.base import HeadConfig
from foredraft._models.heads.dflash import DFlashConfig
from foredraft._types.options import Acceptance


class BlockState(HeadState):
    levels: Sequence[Level] = ()

    def suggest(self, query: SourceQuery) -> list[Suggestion]:
        self._score(query.path, query.allowed)
        return super().suggest(query)

    def next_tokens(self, path: TokenPath) -> Mapping[int, float] | None:
        self._score(path, None)
        return super().next_tokens(path)

    def commit(self, tokens: Sequence[int]) -> None:
        super().commit(tokens)
        if tokens:
            self.levels = ()

    def needs_pass(self, path: TokenPath) -> bool:
        return self.is_live and not (path or self.levels)

    def revision(self, path: TokenPath) -> int:
        return len(self.levels)

    def _features(self, path: TokenPath, confidence: float) -> Features:
        """A deep row cannot know that its parents were accepted, so its depth is evidence too."""
        return *super()._features(path, confidence), len(path) / len(self.levels)

    def _score(self, path: TokenPath, allowed: Mask | None) -> None:
        node = self.node(path)
        if len(path) < len(self.levels) and not node.is_scored:
            node.top_k = _within(self.levels[len(path)].after(node.token), allowed)


def _within(top_k: TopK, mask: Mask | None) -> TopK:
    """The pass could not apply a mask that depends on the tokens of earlier levels."""
    allowed = (at for at, token in enumerate(top_k.tokens) if mask is None or allows(mask, token))
    kept = list(islice(allowed, DEFAULT_TOP_K))
    eligible = sum(at < top_k.eligible for at in kept) or len(kept)
    return TopK([top_k.tokens[at] for at in kept], [top_k.scores[at] for at in kept], eligible)


class BlockSource(HeadSource[BlockState]):
    """A subclass gives the rows that its kind of head runs for a draft."""

    prior = (*HeadSource.prior, 0.0)

    def __init__(
        self,
        runner: HeadRunner,
        config: HeadConfig,
        rule: Acceptance,
        levels: int,
        pairs: PairTables | None = None,
    ) -> None:
        super().__init__(runner, config, rule)
        self.levels_per_pass = levels
        self._pairs = pairs

    def start(self, tokens: Sequence[int], info: SequenceInfo) -> BlockState:
        return BlockState(*self._parts(tokens, info))

    def run(self, paths: Mapping[BlockState, Sequence[TokenPath]]) -> Work:
        while self._write_context(list(paths)):
            yield
        ready = [
            state for state in paths if state.can_draft and not (state.levels or state.backlog)
        ]
        size = max(1, self.model.logit_rows // self.levels_per_pass)
        for first in range(0, len(ready), size):
            self._draft(ready[first : first + size])
            yield

    def _write_context(self, states: list[BlockState]) -> bool:
        """Reads about one chunk of features. Returns whether there were any to read."""
        began, segments, features, reads = perf_counter(), [], [], []
        for state in states:
            if state.cache and (begun := state.cache.begin_reading(state.tree.tokens)):
                segment, read = begun
                segments.append(segment)
                features.append(state.features(read))
                reads.append((state.cache, read))
                if sum(len(read) for _, read in reads) >= self.model.pools.prefill_rows:
                    break
        if segments:
            self.model.model.write_context(segments, features)
            for cache, read in reads:
                cache.end_pass(read)
            self.model.record_pass(PassShape.of(segments), began, is_typical=False)
        return bool(segments)

    def _draft(self, states: list[BlockState]) -> None:
        began = perf_counter()
        segments = {state: segment for state in states if (segment := self._segment(state))}
        if not segments:
            return
        features = [state.last_feature() for state in segments if not state.cache]
        self.model.prepare_pass()
        result = self.model.model.run(list(segments.values()), features)
        self._read_levels(list(segments), result)
        # The sit-out rule counts one row for each node that it runs, and a block is one such run.
        keys = sum(segment.start for segment in segments.values())
        self.model.record_pass(PassShape(len(segments), keys, keys, len(segments)), began)

    @abstractmethod
    def _segment(self, state: BlockState) -> Segment | None:
        """One sequence's rows in a draft pass, or None if its cache has no room for them."""

    def _read_levels(self, states: list[BlockState], result: HeadResult) -> None:
        """The logits are one array with a row for each level, or an array for each level."""
        rows = self.levels_per_pass // len(result.logits)
        count = self._pairs.top_k if self._pairs else DEFAULT_TOP_K
        owners = [state for state in states for _ in range(rows)]  # Of each array's rows.
        queued = []
        for array, logits in enumerate(result.logits):
            requests = [
                (state.tree, self._sample_request(state, row, array * rows + row % rows))
                for row, state in enumerate(owners)
            ]
            queued.append(queue_rankings(logits, requests, count))
        # This wait comes after the queueing, so that it is the only one.
        gates = None if result.states is None else self.model.model.to_host(result.states)
        top_ks = collect(queued)
        for index, state in enumerate(states):
            state.levels = [
                Level(array[row], self._pairs, None if gates is None else gates[row])
                for array in top_ks
                for row in range(index * rows, (index + 1) * rows)
            ]

    def _sample_request(self, state: BlockState, row: int, depth: int) -> SampleRequest:
        request = state.tree.sample_request(state.tree.root, row)
        if self._pairs:  # Pair scores may lift any candidate, so every one needs its noise.
            sampling = structs.replace(request.sampling, top_k=0, top_p=1.0, min_p=0.0)
            request = request._replace(sampling=sampling)
        return (
            request._replace(position=request.position + depth, allowed=None) if depth else request
        )


class MaskedBlockSource(BlockSource):
    """Runs the newest token and then mask tokens, against the head's own KV cache."""

    def __init__(
        self, runner: HeadRunner, config: DFlashConfig, rule: Acceptance, pairs: PairTables | None
    ) -> None:
        super().__init__(runner, config, rule, config.levels, pairs)
        self._mask_tokens = [config.mask_token] * (config.block_size - 1)

    def _segment(self, state: BlockState) -> Segment | None:
        assert state.cache
        tokens, last = [state.tree.root.token, *self._mask_tokens], state.cache.num_entries - 1
        segment = state.cache.add_nodes(tokens, range(last, last + len(tokens)))
        return segment._replace(num_logits=self.levels_per_pass) if segment else None


class DirectSource(BlockSource):
    """Runs one row, from the target's last feature alone. It reads and writes no KV cache."""

    def _segment(self, state: BlockState) -> Segment | None:
        return Segment([0], 0, [state.tree.root.token])
