"""What a pass found for each of its sequences, before any of it is committed."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from foredraft._core.interfaces import Logits, collect
from foredraft._core.records import ROOT, Draft
from foredraft._engine.acceptance import Accepted
from foredraft._engine.sequence import ScheduledSequence
from foredraft._types.results import TokenLogprob


class StepResult(NamedTuple):
    draft: Draft
    root_row: int  # The logit row of the last known token. Node i has row root_row + 1 + i.
    accepted: Accepted | None  # None for a prefill chunk that is not the last.

    @property
    def outcome(self) -> list[int]:
        if not self.accepted:
            return []
        path, bonus = self.accepted
        return [self.draft.tokens[node] for node in path] + ([] if bonus is None else [bonus])


class StepLogprobs(NamedTuple):
    """Each list is empty unless the request asked for it."""

    prompt: list[TokenLogprob]
    outcome: list[TokenLogprob]


class _Picks(NamedTuple):
    """The (row, token) pairs whose logprobs are wanted, and how many of each row's best."""

    pairs: Sequence[tuple[int, int]] = ()
    alternatives: int = 0


def read_logprobs(
    scheduled: Sequence[ScheduledSequence], results: Sequence[StepResult], logits: Logits
) -> list[StepLogprobs]:
    """Reads those of all the sequences, in one wait for the device."""
    wanted = [
        (_prompt_picks(each, result), _outcome_picks(each, result))
        for each, result in zip(scheduled, results, strict=True)
    ]
    by_count: dict[int, list[tuple[int, int]]] = {}
    for both in wanted:
        for pairs, count in both:
            if pairs:
                by_count.setdefault(count, []).extend(pairs)
    queued = [logits.queue_logprobs(pairs, count) for count, pairs in by_count.items()]
    found = dict(zip(by_count, map(iter, collect(queued)), strict=True))

    def take(picks: _Picks) -> list[TokenLogprob]:
        return list(islice(found[picks.alternatives], len(picks.pairs))) if picks.pairs else []

    return [StepLogprobs(take(prompt), take(outcome)) for prompt, outcome in wanted]


def _prompt_picks(scheduled: ScheduledSequence, result: StepResult) -> _Picks:
    sequence, first_row = scheduled.sequence, result.root_row - scheduled.end
    pairs = [(first_row + at, sequence.tokens[at]) for at in scheduled.unscored_prompt()]
    return _Picks(pairs, sequence.request.prompt_logprobs or 0)


def _outcome_picks(scheduled: ScheduledSequence, result: StepResult) -> _Picks:
    count = scheduled.sequence.request.logprobs
    if count is None or not result.accepted:
        return _Picks()
    rows = [result.root_row + 1 + node for node in (ROOT, *result.accepted.path)]
    pairs = list(zip(rows, result.outcome, strict=False))  # The last row may have no bonus.
    return _Picks(pairs, count)
