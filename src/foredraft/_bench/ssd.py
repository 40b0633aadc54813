"""Measures SSD's hit rate by cache size, and projects its speed with a drafter of its own."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from foredraft._api.prompt_record import PromptRecord
from foredraft._bench.clients import LocalClient
from foredraft._bench.compare import Summary, compare, mean_tokens_after_first
from foredraft._bench.methods import BenchMethod
from foredraft._bench.passes import PassCosts
from foredraft._drafters.ssd.theory import speed_up
from foredraft._types.options import SamplingParams, Speculation

DRAFT_TOKENS = 4
CACHE_SIZES = (4, 8, 16, 32)  # The speculation cache's sizes, in outcomes.

_PROMPTS, _MAX_TOKENS = 4, 64  # These limit each run, so that the report stays quick.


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
class SsdProjection:
    measurement: SsdMeasurement
    tokens_per_second: float
    answer_seconds: float  # At the baseline's lengths.
    answer_speed_up: float


def ran_ssd(method: BenchMethod, summary: Summary) -> bool:
    """Whether the method is `ssd`, or is `auto` and chose SSD, which alone has a hit rate."""
    return method.speculation.method == "ssd" or summary.hit_rate is not None


def measure_ssd(
    method: BenchMethod, prompts: Sequence[PromptRecord], params: SamplingParams, *, raw: bool
) -> list[SsdMeasurement]:
    """Returns nothing for a cache size whose answers were too short to have a hit rate."""
    shortest = sorted(prompts, key=lambda each: len(str(each.content)))[:_PROMPTS]
    brief = replace(params, max_tokens=min(params.max_tokens or _MAX_TOKENS, _MAX_TOKENS))
    measured = (_measure_size(method, size, shortest, brief, raw) for size in CACHE_SIZES)
    return list(filter(None, measured))


def project(
    measurement: SsdMeasurement, passes: PassCosts, ssd: Summary, baseline: Summary
) -> SsdProjection:
    """Projects a whole answer's time if the drafter had its own hardware, as fast as this.

    Theorem 7 of the SSD paper gives the tokens in the time of one verification, and so the speed.
    The time to the first token is the one that `ssd` had in the comparison.
    """
    verify = passes.target[DRAFT_TOKENS + 1]
    guess = passes.draft[DRAFT_TOKENS + 1]  # One pass finds the likely outcomes.
    ahead = guess + DRAFT_TOKENS * passes.draft[measurement.outcomes]
    backup = DRAFT_TOKENS * passes.draft[1]
    # The backup drafts with the same model, so a miss yields as many tokens as a hit.
    tokens = measurement.tokens_per_round
    speed = speed_up(measurement.hit_rate, tokens, tokens, ahead / verify, backup / verify) / verify
    seconds = ssd.first_token_seconds + mean_tokens_after_first(baseline.answers) / speed
    return SsdProjection(measurement, speed, seconds, baseline.answer_seconds / seconds)


def _measure_size(
    method: BenchMethod,
    outcomes: int,
    prompts: Sequence[PromptRecord],
    params: SamplingParams,
    raw: bool,
) -> SsdMeasurement | None:
    speculation = Speculation("ssd", draft_tokens=DRAFT_TOKENS, outcomes=outcomes, backup="draft")
    params = method.sampling(params)
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        with replace(method, speculation=speculation).open_uncached(str(trace)) as llm:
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
