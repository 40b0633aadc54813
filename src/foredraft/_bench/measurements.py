"""Takes the measurements that the report adds to a comparison."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from foredraft._api.llm import LLM
from foredraft._api.prompt_record import PromptRecord
from foredraft._bench.advice import Advice, advise
from foredraft._bench.clients import LocalClient
from foredraft._bench.compare import Summary, warm_up
from foredraft._bench.concurrency import LoadLevel, measure_concurrency
from foredraft._bench.memory import MemoryUse, read_memory
from foredraft._bench.methods import BenchMethod
from foredraft._bench.passes import PassCosts, measure_passes
from foredraft._bench.prefill import PrefillTimes, measure_prefill, prompt_lengths
from foredraft._bench.ssd import SsdMeasurement, SsdProjection, measure_ssd, project, ran_ssd
from foredraft._runtime.config import EngineConfig
from foredraft._runtime.drafts import DraftConfig
from foredraft._system import machine
from foredraft._types.options import SamplingParams


@dataclass(frozen=True)
class Comparison:
    methods: Mapping[str, BenchMethod]
    prompts: Sequence[PromptRecord]
    params: SamplingParams
    raw: bool
    summaries: Sequence[Summary]  # The methods', and then the peers'.

    @property
    def baseline(self) -> Summary:
        return self.summaries[0]


@dataclass(frozen=True)
class SsdResults:
    method: str
    measurements: list[SsdMeasurement]
    projections: list[SsdProjection]  # Empty unless the draft model's passes were timed here.


@dataclass(frozen=True)
class Measurements:
    advice: Advice | None
    subject: str  # The recommended method, or else the baseline. Memory and passes are its own.
    prefill: list[PrefillTimes]
    untimed_lengths: list[int]  # The prompt lengths that would have taken too long.
    concurrency: list[LoadLevel]
    memory: MemoryUse
    configs: dict[str, EngineConfig]
    passes: PassCosts
    ssd: SsdResults | None  # None unless a compared method ran SSD.


def measure(comparison: Comparison, announce: Callable[[str], None]) -> Measurements:
    """Close the comparison's engines first. `announce` is told each measurement's name."""
    methods, baseline = comparison.methods, comparison.baseline
    advice = advise(comparison.summaries, methods)
    subject = advice.best.name if advice else baseline.name
    params = {name: method.sampling(comparison.params) for name, method in methods.items()}
    machine.release_freed_memory()
    with ExitStack() as stack:
        opened: dict[str, LLM] = {}
        readings = []
        # The subject opens first, so that no other engine affects its budget or its first reading.
        for name in dict.fromkeys([subject, baseline.name]):
            opened[name] = stack.enter_context(methods[name].open_uncached())
            warm_up(LocalClient(opened[name], comparison.raw), params[name])
            readings.append(read_memory(f"With {' and '.join(opened)} loaded"))
        engines = {name: opened[name] for name in methods if name in opened}

        announce("prefill")
        lengths = prompt_lengths(min(llm.max_context for llm in engines.values()))
        tokens = [token for answer in baseline.answers for token in answer.prompt_token_ids]
        prefill = measure_prefill(engines, tokens, lengths)
        readings.append(read_memory(f"After prompts of {prefill[-1].length:,} tokens"))

        announce("concurrency")
        concurrency = measure_concurrency(engines, params, baseline.answers)
        readings.append(read_memory(f"After {concurrency[-1].requests} requests at once"))
        llm = engines[subject]
        memory = MemoryUse(llm._service.budget, llm.max_context, readings)

    announce("forward passes")
    configs = {name: method.resolve() for name, method in methods.items()}
    passes = measure_passes(configs[subject])
    return Measurements(
        advice=advice,
        subject=subject,
        prefill=prefill,
        untimed_lengths=lengths[len(prefill) :],
        concurrency=concurrency,
        memory=memory,
        configs=configs,
        passes=passes,
        ssd=_ssd_results(comparison, subject, configs, announce),
    )


def _ssd_results(
    comparison: Comparison,
    subject: str,
    configs: Mapping[str, EngineConfig],
    announce: Callable[[str], None],
) -> SsdResults | None:
    """Measures the subject if it ran SSD, and otherwise the first method that did."""
    methods = comparison.methods
    ran = [s for s in comparison.summaries if s.name in methods and ran_ssd(methods[s.name], s)]
    if not ran:
        return None
    announce("SSD's hit rates")
    summary = next((each for each in ran if each.name == subject), ran[0])
    method = methods[summary.name]
    measured = measure_ssd(method, comparison.prompts, comparison.params, raw=comparison.raw)
    config, projections = configs[summary.name], []
    if measured and isinstance(config.draft, DraftConfig):
        # With the drafter elsewhere, the target would have the worker's cores as well.
        threads = method.options.threads or machine.usable_cores()
        passes = measure_passes(replace(config, threads=threads))
        if passes.target and passes.draft:
            projections = [project(each, passes, summary, comparison.baseline) for each in measured]
    return SsdResults(summary.name, measured, projections)
