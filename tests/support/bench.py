"""Made-up results of `foredraft bench`, for tests that must not depend on a timing."""

from foredraft import Speculation, Stats
from foredraft._bench.clients import Answer
from foredraft._bench.compare import summarise
from foredraft._bench.methods import BenchMethod
from foredraft._types.options import EngineOptions


def answer(tokens, *, first, rest, text=None, prompt=()):
    """`first` is the seconds until the first token, and `rest` the seconds after it."""
    stats = Stats(prefill_seconds=first, decode_seconds=rest)
    return Answer(text or "a" * tokens, tokens, stats, prompt_token_ids=prompt)


def summary(name, *answers, baseline=None):
    compared = baseline.answers if baseline else answers
    return summarise(name, list(answers), list(compared), ["all"] * len(answers))


def method(temperature=None):
    return BenchMethod("model", Speculation(), EngineOptions(), temperature)
