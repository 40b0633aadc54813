"""Runs clients in turn on each prompt, and summarises their answers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from statistics import mean
from typing import TypeVar

from foredraft._api.prompt_record import PromptRecord
from foredraft._bench.clients import Answer, BenchClient
from foredraft._types.options import SamplingParams
from foredraft._types.results import Stats

_WARM_UP = PromptRecord("the warm-up", "Count to twenty.")

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Summary:
    """One client's results. The speed-ups and `equal_texts` compare it with the baseline.

    The baseline is the first client.
    """

    name: str
    tokens_per_second: float | None
    speed_up: float | None
    first_token_seconds: float
    answer_seconds: float  # The mean time of its answers, whatever their lengths.
    equal_length_answer_seconds: float | None  # The same, at the baseline's lengths.
    answer_speed_up: float | None  # This compares the times at equal lengths.
    tokens_per_round: float | None
    acceptance_rate: float | None
    hit_rate: float | None
    equal_texts: int
    prompts: int
    tokens: int
    tokens_per_second_by_category: dict[str, float | None]
    answers: tuple[Answer, ...]

    def figures(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "answers"}


def compare(
    clients: Mapping[str, BenchClient], prompts: Iterable[PromptRecord], params: SamplingParams
) -> Iterator[list[Summary]]:
    """After each prompt, yields every client's summary of the prompts so far."""
    for client in clients.values():
        warm_up(client, params)
    names = list(clients)
    answers: dict[str, list[Answer]] = {name: [] for name in names}
    categories = []
    for index, prompt in enumerate(prompts):
        categories.append(prompt.category)
        # With a single seed, every prompt would be sampled with the same noise.
        seeded = replace(params, seed=(params.seed or 0) + index)
        for name in rotated(names, index):
            answers[name].append(clients[name].answer(prompt, seeded))
        yield [summarise(name, answers[name], answers[names[0]], categories) for name in names]


def warm_up(client: BenchClient, params: SamplingParams) -> None:
    client.answer(_WARM_UP, replace(params, max_tokens=8))


def rotated(items: Sequence[_Item], turn: int) -> list[_Item]:
    """Returns the order for one turn. It rotates, so that no item always goes first."""
    start = turn % len(items)
    return [*items[start:], *items[:start]]


def total(stats: Sequence[Stats]) -> Stats:
    return Stats(**{f.name: sum(getattr(each, f.name) for each in stats) for f in fields(Stats)})


def speed_of(answers: Sequence[Answer]) -> float | None:
    """Returns the tokens after each answer's first, divided by the time that they took."""
    seconds = sum(answer.stats.decode_seconds for answer in answers)
    return sum(max(answer.tokens - 1, 0) for answer in answers) / seconds if seconds else None


def equal_length_seconds(answers: Sequence[Answer], baseline: Sequence[Answer]) -> float | None:
    """Returns the mean time of a whole answer, had these been as long as the baseline's.

        time to the first token + the baseline's tokens after the first / speed

    If the lengths are equal, that is the measured time. If they differ, stopping early gains
    nothing. It is None if the answers were too short to have the speed that it needs.
    """
    first_token = mean(answer.stats.prefill_seconds for answer in answers)
    if not (rest := mean_tokens_after_first(baseline)):
        return first_token
    speed = speed_of(answers)
    return first_token + rest / speed if speed else None


def mean_tokens_after_first(answers: Sequence[Answer]) -> float:
    return mean(max(answer.tokens - 1, 0) for answer in answers)


def answer_speed_up(answers: Sequence[Answer], baseline: Sequence[Answer]) -> float | None:
    seconds = equal_length_seconds(answers, baseline)
    baseline_seconds = equal_length_seconds(baseline, baseline)
    return baseline_seconds / seconds if seconds and baseline_seconds else None


def prompt_speed_ups(summary: Summary, baseline: Summary) -> list[float | None]:
    """Returns the speed-up of the whole answer to each prompt."""
    pairs = zip(summary.answers, baseline.answers, strict=True)
    return [answer_speed_up([answer], [other]) for answer, other in pairs]


def summarise(
    name: str, answers: list[Answer], baseline: list[Answer], categories: list[str]
) -> Summary:
    speed, baseline_speed = speed_of(answers), speed_of(baseline)
    stats = total([answer.stats for answer in answers])
    return Summary(
        name=name,
        tokens_per_second=speed,
        speed_up=speed / baseline_speed if speed and baseline_speed else None,
        first_token_seconds=mean(answer.stats.prefill_seconds for answer in answers),
        answer_seconds=(stats.prefill_seconds + stats.decode_seconds) / len(answers),
        equal_length_answer_seconds=equal_length_seconds(answers, baseline),
        answer_speed_up=answer_speed_up(answers, baseline),
        tokens_per_round=stats.tokens_per_round,
        acceptance_rate=stats.acceptance_rate,
        hit_rate=stats.hit_rate,
        equal_texts=sum(a.text == b.text for a, b in zip(answers, baseline, strict=True)),
        prompts=len(answers),
        tokens=sum(answer.tokens for answer in answers),
        tokens_per_second_by_category={
            category: speed_of(
                [a for a, c in zip(answers, categories, strict=True) if c == category]
            )
            for category in dict.fromkeys(categories)
        },
        answers=tuple(answers),
    )
