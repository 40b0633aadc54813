"""Times the first token by the prompt's length."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from foredraft._api.llm import LLM
from foredraft._bench.compare import rotated
from foredraft._types.options import SamplingParams

LENGTHS = (64, 256, 1024, 4096)
LONGEST_WAIT = 20  # A length is left out if its first token would take more seconds than this.

_REPEATS = 3
_ENOUGH_SECONDS = 4  # A length is not repeated once it has taken this long.
# The answer has several tokens, so that a drafter has reason to read the prompt.
_ANSWER_TOKENS = 4
_PARAMS = SamplingParams(temperature=0, max_tokens=_ANSWER_TOKENS, ignore_eos=True)


@dataclass(frozen=True)
class PrefillTimes:
    length: int
    seconds: dict[str, float]  # Each method's median time to the first token.


def prompt_lengths(max_context: int) -> list[int]:
    """Returns the lengths to time. One that does not fit becomes the longest that does."""
    longest = max(max_context - _ANSWER_TOKENS, 1)
    return sorted({min(length, longest) for length in LENGTHS})


def measure_prefill(
    engines: Mapping[str, LLM], tokens: Sequence[int], lengths: Sequence[int]
) -> list[PrefillTimes]:
    """The engines take turns on prompts that are drawn at random from `tokens`."""
    results: list[PrefillTimes] = []
    for length in lengths:
        if results and _expected_seconds(results[-1], length) > LONGEST_WAIT:
            break
        prompt = random.Random(length).choices(tokens, k=length)
        samples: dict[str, list[float]] = {name: [] for name in engines}
        for repeat in range(_REPEATS):
            for name in rotated(list(engines), len(results) + repeat):
                [completion] = engines[name].generate([prompt], _PARAMS)
                samples[name].append(completion.stats.prefill_seconds)
            if sum(map(sum, samples.values())) > _ENOUGH_SECONDS:
                break
        results.append(PrefillTimes(length, {name: median(samples[name]) for name in engines}))
    return results


def _expected_seconds(shorter: PrefillTimes, length: int) -> float:
    return max(shorter.seconds.values()) * length / shorter.length
