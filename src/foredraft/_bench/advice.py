"""Chooses the method to recommend, by the time of a whole answer, and finds where it loses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from foredraft._bench.compare import Summary, prompt_speed_ups
from foredraft._bench.concurrency import LoadLevel
from foredraft._bench.methods import BenchMethod
from foredraft._bench.prefill import PrefillTimes

TIMING_NOISE = 0.03  # Times that differ by less than this share count as equal.


@dataclass(frozen=True)
class Advice:
    best: Summary
    fastest: Summary  # This differs from `best` only if auto is within the noise of it.
    candidates: int  # How many methods could have been recommended.
    prompts_won: int  # On how many prompts `best` was faster than the baseline.
    faster_peer: Summary | None


def advise(summaries: Sequence[Summary], methods: Mapping[str, BenchMethod]) -> Advice | None:
    """The first summary is the baseline's, and those that are not in `methods` are peers'.

    A method with its own temperature did other work than the rest, so it is never recommended.
    """
    seconds = {s.name: time for s in summaries if (time := s.equal_length_answer_seconds)}
    timed = [each for each in summaries if each.name in seconds]
    ranked = sorted(timed, key=lambda each: seconds[each.name])
    candidates = [s for s in ranked if s.name in methods and methods[s.name].temperature is None]
    if not candidates:
        return None
    best = fastest = candidates[0]
    for each in candidates:  # The default needs no tuning, so it wins a tie.
        if each.name == "auto" and not _is_clearly_less(seconds[fastest.name], seconds["auto"]):
            best = each
    peers = [each for each in ranked if each.name not in methods]
    faster = [each for each in peers if _is_clearly_less(seconds[each.name], seconds[best.name])]
    won = sum(gain > 1 for gain in prompt_speed_ups(best, summaries[0]) if gain)
    return Advice(best, fastest, len(candidates), won, faster[0] if faster else None)


def losing_levels(best: Summary, baseline: Summary, levels: Sequence[LoadLevel]) -> list[int]:
    """Returns the numbers of simultaneous requests at which the baseline had more throughput."""
    return [
        level.requests
        for level in levels
        if level.requests > 1
        and _is_clearly_less(
            level.results[best.name].tokens_per_second,
            level.results[baseline.name].tokens_per_second,
        )
    ]


def losing_prefill(
    best: Summary, baseline: Summary, times: Sequence[PrefillTimes]
) -> PrefillTimes | None:
    """Returns the shortest prompt on which a later first token outweighs the faster decoding."""

    def whole_answer(summary: Summary, prefill: PrefillTimes) -> float:
        assert summary.equal_length_answer_seconds is not None
        rest = summary.equal_length_answer_seconds - summary.first_token_seconds
        return prefill.seconds[summary.name] + rest

    for each in times:
        is_later = each.seconds[best.name] > each.seconds[baseline.name]
        if is_later and _is_clearly_less(whole_answer(baseline, each), whole_answer(best, each)):
            return each
    return None


def _is_clearly_less(value: float, other: float) -> bool:
    return value * (1 + TIMING_NOISE) < other
