"""Times a model's forward passes by their number of rows."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

from foredraft._backends.backend import Placement, open_backend
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._core.cache import CachePools, SequenceCache
from foredraft._core.interfaces import Model
from foredraft._core.records import PREFILL_ROWS, SampleRequest, Sampling
from foredraft._runtime.config import EngineConfig
from foredraft._runtime.drafts import DraftConfig
from foredraft._types.options import MAX_DRAFT_TOKENS

ROWS = (1, 2, 4, 5, 8, 12, 16, 24, 32)  # These include every size that SSD's projection needs.
_CONTEXT = 128  # The tokens in the KV cache while a pass is timed.

PassTimes = dict[int, float]  # The seconds that a forward pass takes, by its number of rows.


@dataclass(frozen=True)
class PassCosts:
    target: PassTimes  # Empty if the model's context is shorter than the largest pass.
    draft: PassTimes  # Empty unless a draft model is on this host.


def measure_passes(config: EngineConfig) -> PassCosts:
    target, draft = _time_model(config.target, config.placement, config.threads), {}
    if isinstance(config.draft, DraftConfig):
        draft = _time_model(config.draft.checkpoint, config.draft.placement, config.threads)
    return PassCosts(target, draft)


def _time_model(checkpoint: Checkpoint, placement: Placement, threads: int) -> PassTimes:
    model = open_backend(placement, threads).load(checkpoint, _CONTEXT + max(ROWS))
    try:
        context = min(_CONTEXT, model.max_context - max(ROWS))
        return PassTimer(model, context).costs(ROWS) if context >= 0 else {}
    finally:
        model.halt()


class PassTimer:
    """Times passes that follow `context` cached tokens. It uses the whole cache."""

    def __init__(self, model: Model, context: int) -> None:
        self._model = model
        self._cache = SequenceCache(CachePools(model), 0)
        self.prefill_seconds = 0.0
        for start in range(0, context, PREFILL_ROWS):
            rows = min(PREFILL_ROWS, context - start)
            self.prefill_seconds += self._time_pass(rows, 0, 0)
            self._cache.end_pass(start + rows, None)

    def costs(self, sizes: Sequence[int], repeats: int = 7) -> PassTimes:
        """Times a pass of each size. The sizes take turns, so drift in speed affects all alike."""
        samples = [[self._time_round(rows) for rows in sizes] for _ in range(repeats)]
        return dict(zip(sizes, map(statistics.median, zip(*samples, strict=True)), strict=True))

    def _time_round(self, rows: int) -> float:
        """All rows but the first are a drafted chain, as far as a draft can be that long."""
        nodes = min(rows - 1, MAX_DRAFT_TOKENS)
        return self._time_pass(rows - nodes, nodes, rows)

    def _time_pass(self, known: int, nodes: int, num_logits: int) -> float:
        model, start = self._model, self._cache.length
        end = start + known + nodes
        # Spreading the ids makes the rows choose different experts, as a text's would.
        tokens = [position * 7919 % model.vocabulary for position in range(start, end)]
        greedy = Sampling(vocabulary=model.vocabulary, prompt_length=1)
        self._cache.reserve(start + known, nodes)
        parents = range(end - nodes - 1, end - 1)
        began = perf_counter()
        logits = model.run([self._cache.segment(start, tokens, list(parents), num_logits)])
        logits.top_k([SampleRequest(row, greedy, start + row) for row in range(num_logits)], 1)
        return perf_counter() - began
