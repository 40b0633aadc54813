"""The report's extra measurements: forward pass times by rows, and SSD's hit rates."""

import json
import statistics
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from foredraft._api.llm import LLM
from foredraft._api.prompt_files import PromptRecord
from foredraft._backends.backend import Placement, open_backend
from foredraft._bench.clients import LocalClient
from foredraft._bench.compare import compare
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._core.cache import CachePools, SequenceCache
from foredraft._core.interfaces import Model
from foredraft._core.records import PREFILL_ROWS, SampleRequest, Sampling
from foredraft._drafters.ssd.theory import speed_up
from foredraft._runtime.config import EngineConfig
from foredraft._runtime.drafts import DraftConfig
from foredraft._types.options import MAX_DRAFT_TOKENS, EngineOptions, SamplingParams, Speculation

CONTEXT = 128  # The tokens in the KV cache while a pass is timed.
DRAFT_TOKENS = 4
CACHE_SIZES = (4, 8, 16, 32)  # The speculation cache's sizes, in outcomes.
ROWS = (1, 2, 4, DRAFT_TOKENS + 1, 8, 12, 16, 24, 32)

_PROMPTS, _MAX_TOKENS = 4, 64  # These limit each run of SSD, so that the report stays quick.

PassTimes = dict[int, float]  # The seconds that a forward pass takes, by its number of rows.


class TraceEvent(NamedTuple):
    track: str
    name: str
    start: float  # This and the length are in milliseconds.
    length: float


@dataclass(frozen=True)
class SsdMeasurement:
    """The result of running SSD with a speculation cache of `outcomes` entries."""

    outcomes: int
    rounds: int
    hit_rate: float
    tokens_per_round: float
    timeline: list[TraceEvent]


@dataclass(frozen=True)
class Probes:
    config: EngineConfig
    target: PassTimes
    draft: PassTimes  # Empty unless the draft model is on this host.
    measurements: list[SsdMeasurement]  # Empty without a draft model, since a head cannot run SSD.

    def projected_speed_up(self, measurement: SsdMeasurement) -> float:
        """Projects the speed-up over plain decoding, by Theorem 7 of the SSD paper.

        It assumes that the drafter has hardware of its own, and runs there as fast as it does here.
        """
        verify = self.target[DRAFT_TOKENS + 1]
        guess = self.draft[DRAFT_TOKENS + 1]  # One pass finds the likely outcomes.
        ahead = guess + DRAFT_TOKENS * self.draft[measurement.outcomes]
        backup = DRAFT_TOKENS * self.draft[1]
        # The backup drafts with the same model, so a miss yields as many tokens as a hit.
        tokens = measurement.tokens_per_round
        gain = speed_up(measurement.hit_rate, tokens, tokens, ahead / verify, backup / verify)
        return gain * self.target[1] / verify


def probe(
    config: EngineConfig,
    options: EngineOptions,
    prompts: Sequence[PromptRecord],
    params: SamplingParams,
    *,
    raw: bool,
) -> Probes:
    with ExitStack() as stack:

        def costs(checkpoint: Checkpoint, placement: Placement) -> PassTimes:
            # While this model stays open, the engines below share its weights.
            model = open_backend(placement, config.threads).load(checkpoint, CONTEXT + max(ROWS))
            stack.callback(model.halt)
            context = min(CONTEXT, model.max_context - max(ROWS))
            return PassTimer(model, context).costs(ROWS) if context >= 0 else {}

        target, draft, measurements = costs(config.target, config.placement), {}, []
        if isinstance(config.draft, DraftConfig):
            draft = costs(config.draft.checkpoint, config.draft.placement)
        if isinstance(config.draft, str | DraftConfig):
            shortest = sorted(prompts, key=lambda each: len(str(each.content)))[:_PROMPTS]
            brief = replace(params, max_tokens=min(params.max_tokens or _MAX_TOKENS, _MAX_TOKENS))
            measured = (
                _measure_ssd(config, options, size, shortest, brief, raw) for size in CACHE_SIZES
            )
            measurements = list(filter(None, measured))
    return Probes(config, target, draft, measurements)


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


def _measure_ssd(
    config: EngineConfig,
    options: EngineOptions,
    outcomes: int,
    prompts: Sequence[PromptRecord],
    params: SamplingParams,
    raw: bool,
) -> SsdMeasurement | None:
    speculation = Speculation("ssd", draft_tokens=DRAFT_TOKENS, outcomes=outcomes, backup="draft")
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        settings = vars(replace(options, trace=str(trace)))
        with LLM(config.target.name, speculation=speculation, **settings) as llm:
            *_, [summary] = compare({"ssd": LocalClient(llm, raw)}, prompts, params)
        timeline = _read_events(json.loads(trace.read_text()))
    if summary.hit_rate is None or summary.tokens_per_round is None:
        return None
    rounds = sum(answer.stats.rounds for answer in summary.answers)
    return SsdMeasurement(outcomes, rounds, summary.hit_rate, summary.tokens_per_round, timeline)


def _read_events(events: list[dict[str, Any]]) -> list[TraceEvent]:
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    return [
        TraceEvent(tracks[event["tid"]], event["name"], event["ts"] / 1000, event["dur"] / 1000)
        for event in events
        if event["ph"] == "X"
    ]
