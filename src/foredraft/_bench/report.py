"""Renders a benchmark as one HTML page, which needs no other file and runs no script."""

import base64
import platform
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib import resources
from importlib.metadata import version

import jinja2
import psutil

from foredraft._backends.backend import Placement, hardware_name, weight_bytes
from foredraft._bench import charts, concurrency, prefill, ssd
from foredraft._bench.advice import TIMING_NOISE, losing_levels, losing_prefill
from foredraft._bench.compare import Summary, prompt_speed_ups
from foredraft._bench.measurements import Comparison, Measurements
from foredraft._bench.printing import figure
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._runtime.config import EngineConfig
from foredraft._system import machine
from foredraft._text.chat.messages import normalise


@dataclass(frozen=True)
class ReportData:
    model: str
    command: Sequence[str]
    serve_command: Sequence[str]  # It has the recommended method's options.
    comparison: Comparison
    measured: Measurements

    def answers_to(self, prompt: int) -> dict[str, list[str]]:
        """Maps each distinct answer to a prompt to the names of the clients that gave it."""
        names_by_text: dict[str, list[str]] = {}
        for summary in self.comparison.summaries:
            names_by_text.setdefault(summary.answers[prompt].text, []).append(summary.name)
        return names_by_text


def render(data: ReportData) -> str:
    comparison, measured = data.comparison, data.measured
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"figure": figure, "seconds": _seconds, "megabytes": _megabytes}
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        data=data,
        comparison=comparison,
        measured=measured,
        baseline=comparison.baseline,
        advice=measured.advice,
        serve_words=list(map(shlex.quote, data.serve_command)),
        noise=TIMING_NOISE,
        losing_levels=losing_levels,
        losing_prefill=losing_prefill,
        spreads={each.name: _spread(each, comparison.baseline) for each in comparison.summaries},
        weights=_weights(measured),
        charts={name: base64.b64encode(svg).decode() for name, svg in _charts(data).items()},
        concurrency=concurrency,
        prefill=prefill,
        ssd=ssd,
        machine=_machine_and_settings(data),
        conversation=partial(normalise, knows_developer=True),
    )


def _seconds(value: float | None) -> str:
    return figure(value, "{:.3f} s" if value and value < 0.1 else "{:.2f} s")


def _megabytes(count: int) -> str:
    return f"{count / 1e6:,.0f} MB" if count >= 1e7 else f"{count / 1e6:.1f} MB"


def _spread(summary: Summary, baseline: Summary) -> str:
    gains = list(filter(None, prompt_speed_ups(summary, baseline)))
    return f"{min(gains):.2f} to {max(gains):.2f}" if gains and summary is not baseline else "-"


def _charts(data: ReportData) -> dict[str, bytes]:
    summaries, measured = data.comparison.summaries, data.measured
    colours = {each.name: f"C{index}" for index, each in enumerate(summaries)}
    drawn = {
        "answers": charts.answer_times(summaries, colours),
        "prefill": charts.prefill_speeds(measured.prefill, colours),
        "concurrency": charts.throughputs(measured.concurrency, colours),
    }
    categories = [each.category for each in data.comparison.prompts]
    if len(set(categories)) > 1 and len(summaries) > 1:
        drawn["tasks"] = charts.task_speed_ups(summaries, categories, colours)
    if measured.passes.target:
        drawn["costs"] = charts.pass_costs(measured.passes)
    if any(answer.stats.accepted for each in summaries for answer in each.answers):
        drawn["lengths"] = charts.round_lengths(summaries, colours)
    if measured.ssd and (runs := measured.ssd.measurements):
        drawn["hits"] = charts.hit_rates(runs)
        drawn["timeline"] = charts.timeline(runs[(len(runs) - 1) // 2].timeline)
    return drawn


def _weights(measured: Measurements) -> dict[tuple[str, int], list[str]]:
    """Maps each loaded model's description and bytes to the methods that use it."""
    users: dict[tuple[str, int], list[str]] = {}
    for name, config in measured.configs.items():
        for role, (checkpoint, placement) in _local_models(config).items():
            stored = placement.quantize or placement.dtype or "as stored"
            description = f"{role}: {checkpoint.name} on {placement}, {stored}"
            users.setdefault((description, weight_bytes(checkpoint, placement)), []).append(name)
    return users


def _local_models(config: EngineConfig) -> dict[str, tuple[Checkpoint, Placement]]:
    models = {"Target": (config.target, config.placement)}
    if draft := config.local_draft:
        models["Draft"] = draft.checkpoint, draft.placement
    return models


def _machine_and_settings(data: ReportData) -> dict[str, str]:
    configs, params = data.measured.configs, data.comparison.params
    memory = psutil.virtual_memory().total / 1e9
    return {
        "Processor": f"{machine.processor_name()}, {machine.usable_cores()} usable cores",
        "Memory": f"{memory:.0f} GB",
        "Software": f"foredraft {version('foredraft')}, Python {platform.python_version()}, "
        f"{platform.system()} {platform.release()}",
        **{f"Method {name}": _describe_engine(config) for name, config in configs.items()},
        "Sampling": f"temperature {params.temperature:g}, at most {params.max_tokens} tokens, "
        f"seeds from {params.seed}",
        "Command": shlex.join(data.command),
        "Date": time.strftime("%Y-%m-%d %H:%M %Z"),
    }


def _describe_engine(config: EngineConfig) -> str:
    parts = [f"speculation {config.method}", hardware_name(config.placement)]
    if config.placement.kv_quantize:
        parts.append(f"an {config.placement.kv_quantize} KV cache")
    if isinstance(config.draft, str):
        parts.append(f"the worker at {config.draft}")
    return ", ".join(parts)
