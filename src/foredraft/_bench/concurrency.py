"""Measures throughput and latency with several requests at once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from statistics import mean
from time import perf_counter

from foredraft._api.llm import LLM
from foredraft._bench.clients import Answer
from foredraft._bench.compare import rotated
from foredraft._types.options import SamplingParams
from foredraft._types.results import Completion

LEVELS = (1, 2, 4, 8)  # The numbers of simultaneous requests.
# These limits keep the report quick. PROMPTS divides each level or is a multiple of it, so every
# level has the same mix of prompts.
PROMPTS, PROMPT_TOKENS, ANSWER_TOKENS = 4, 128, 32
_KEPT_START = 16  # A prompt that is cut keeps this many of its first tokens, which hold any BOS.


@dataclass(frozen=True)
class LoadResult:
    tokens_per_second: float  # All the generated tokens over all the time, including prefill.
    first_token_seconds: float  # This and the next are means over the requests.
    answer_seconds: float


@dataclass(frozen=True)
class LoadLevel:
    requests: int
    results: dict[str, LoadResult]


def measure_concurrency(
    engines: Mapping[str, LLM], params: Mapping[str, SamplingParams], baseline: Sequence[Answer]
) -> list[LoadLevel]:
    """Repeats the shortest of the baseline's prompts in batches, on which the engines take turns.

    Each answer's length is fixed, so that every engine generates the same number of tokens. It is
    no longer than the baseline's was, since text after an answer's end is unlike any other.
    """
    shortest = sorted(baseline, key=lambda answer: len(answer.prompt_token_ids))[:PROMPTS]
    mix = list(islice(cycle(shortest), PROMPTS))
    levels, turn = [], 0
    for level in LEVELS:
        requests = list(enumerate(islice(cycle(mix), max(level, PROMPTS))))
        completions: dict[str, list[Completion]] = {name: [] for name in engines}
        seconds = dict.fromkeys(engines, 0.0)
        for start in range(0, len(requests), level):
            batch = requests[start : start + level]
            prompts = [_shortened(answer.prompt_token_ids) for _, answer in batch]
            for name in rotated(list(engines), turn):
                settings = [_fixed_length(params[name], index, answer) for index, answer in batch]
                began = perf_counter()
                completions[name] += engines[name].generate(prompts, settings)
                seconds[name] += perf_counter() - began
            turn += 1
        results = {name: _result(completions[name], seconds[name]) for name in engines}
        levels.append(LoadLevel(level, results))
    return levels


def _shortened(prompt: Sequence[int]) -> list[int]:
    """Cuts the middle out of a long prompt, because its end opens the assistant's turn."""
    return [*prompt[:_KEPT_START], *prompt[_KEPT_START:][_KEPT_START - PROMPT_TOKENS :]]


def _fixed_length(params: SamplingParams, index: int, answer: Answer) -> SamplingParams:
    tokens, seed = min(answer.tokens, ANSWER_TOKENS), (params.seed or 0) + index
    return replace(params, max_tokens=tokens, ignore_eos=True, seed=seed)


def _result(completions: Sequence[Completion], seconds: float) -> LoadResult:
    stats = [each.stats for each in completions]
    return LoadResult(
        tokens_per_second=sum(len(each.token_ids) for each in completions) / seconds,
        first_token_seconds=mean(each.prefill_seconds for each in stats),
        answer_seconds=mean(each.prefill_seconds + each.decode_seconds for each in stats),
    )
