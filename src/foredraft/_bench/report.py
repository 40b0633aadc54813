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

from foredraft._api.prompt_files import PromptRecord
from foredraft._backends.backend import Placement, hardware_name
from foredraft._bench import charts, probes
from foredraft._bench.compare import Summary, spread_of
from foredraft._bench.printing import figure
from foredraft._bench.probes import Probes
from foredraft._system import machine
from foredraft._text.chat.messages import normalise
from foredraft._types.options import SamplingParams

_TIMING_NOISE = 0.03  # A method is recommended only if it beats auto by more than this share.


@dataclass(frozen=True)
class ReportData:
    model: str
    command: Sequence[str]
    params: SamplingParams
    prompts: Sequence[PromptRecord]
    summaries: Sequence[Summary]
    best: Summary | None
    advice: Sequence[str]  # The serve command with the best method's options.
    probed: str  # The method whose options the probes used.
    probes: Probes

    def answers_to(self, prompt: int) -> dict[str, list[str]]:
        """Maps each distinct answer to a prompt to the names of the clients that gave it."""
        names_by_text: dict[str, list[str]] = {}
        for summary in self.summaries:
            names_by_text.setdefault(summary.answers[prompt].text, []).append(summary.name)
        return names_by_text


def render(data: ReportData) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["figure"] = figure
    template = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        data=data,
        spreads={each.name: _spread(each) for each in data.summaries},
        charts={name: base64.b64encode(svg).decode() for name, svg in _charts(data).items()},
        constants=probes,
        projections=_projections(data.probes),
        machine=_machine_and_settings(data),
        best=data.best,
        setting=shlex.join(data.advice),
        conversation=partial(normalise, knows_developer=True),
    )


def recommended(summaries: Sequence[Summary]) -> Summary | None:
    def score(summary: Summary) -> float:
        return (summary.tokens_per_second or 0) * (1 + _TIMING_NOISE * (summary.name == "auto"))

    return max(filter(score, summaries), key=score, default=None)


def _spread(summary: Summary) -> str:
    return "{:.1f} to {:.1f}".format(*ends) if (ends := spread_of(summary.answers)) else "-"


def _charts(data: ReportData) -> dict[str, bytes]:
    summaries, probed = data.summaries, data.probes
    drawn = {"speeds": charts.speeds(summaries, [each.category for each in data.prompts])}
    pass_times = {"target": probed.target, "draft": probed.draft}
    if costs := {name: times for name, times in pass_times.items() if times}:
        drawn["costs"] = charts.pass_costs(costs)
    if any(answer.stats.accepted for each in summaries for answer in each.answers):
        drawn["lengths"] = charts.round_lengths(summaries)
    if probed.measurements:
        drawn["hits"] = charts.hit_rates(probed.measurements)
        drawn["timeline"] = charts.timeline(_typical(probed).timeline)
    return drawn


def _typical(probed: Probes) -> probes.SsdMeasurement:
    return probed.measurements[(len(probed.measurements) - 1) // 2]


def _projections(probed: Probes) -> list[tuple[probes.SsdMeasurement, float, float]]:
    """Returns each measurement with its projected speed-up and tokens a second."""
    measurements = probed.measurements if probed.draft and probed.target else []
    gains = [(each, probed.projected_speed_up(each)) for each in measurements]
    return [(each, gain, gain / probed.target[1]) for each, gain in gains]


def _machine_and_settings(data: ReportData) -> dict[str, str]:
    config, params = data.probes.config, data.params
    draft = config.draft or "none"
    if not isinstance(draft, str):
        draft = _describe_model(draft.checkpoint.name, draft.placement)
    memory = psutil.virtual_memory().total / 1e9
    return {
        "Processor": f"{machine.processor_name()}, {machine.usable_cores()} usable cores",
        "Memory": f"{memory:.0f} GB",
        "Passes and hit rates": f"with the settings of {data.probed}",
        "Arithmetic": hardware_name(config.placement),
        "Software": f"foredraft {version('foredraft')}, Python {platform.python_version()}, "
        f"{platform.system()} {platform.release()}",
        "Target": _describe_model(config.target.name, config.placement),
        "Draft": draft,
        "Sampling": f"temperature {params.temperature:g}, at most {params.max_tokens} tokens, "
        f"seeds from {params.seed}",
        "Command": shlex.join(data.command),
        "Date": time.strftime("%Y-%m-%d %H:%M %Z"),
    }


def _describe_model(name: str, placement: Placement) -> str:
    cache = f", with an {placement.kv_quantize} KV cache" if placement.kv_quantize else ""
    return f"{name} on {placement}, {placement.quantize or 'as stored'}{cache}"
