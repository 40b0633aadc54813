"""Draws the report's charts as SVG."""

import io
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Concatenate, ParamSpec

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from foredraft._bench.compare import Summary, answer_speed_up
from foredraft._bench.concurrency import LoadLevel
from foredraft._bench.passes import PassCosts
from foredraft._bench.prefill import PrefillTimes
from foredraft._bench.ssd import SsdMeasurement, TraceEvent

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "foredraft",
    "text.parse_math": False,  # A name may hold dollar signs.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_GREY, _DARK_GREY = "#b8b8b8", "#444444"
_SPAN_COLOURS = {
    "verify (hit)": "#2a9d6f",
    "verify (miss)": "#d1495b",
    "get drafts": _GREY,
    "guess outcomes": "#8e6bbf",
    "draft ahead": "#3d7cc9",
    "draft ahead (interrupted)": "#a3c2e8",
    "draft just in time": "#e9a23b",
}
_LONGEST_LABEL, _LONGEST_ACCEPTED, _TIMELINE_ROUNDS = 44, 10, 6
_LONGEST_TICK = 18  # A longer label beside an axis would leave no room for the bars.
_MOST_TASKS = 24
# In inches. At this width the text is legible on a phone, and a desktop has room for two charts.
_WIDTH, _HEIGHT = 4.4, 2.8

Colours = Mapping[str, str]  # A method has the same colour in every chart.

_DrawParams = ParamSpec("_DrawParams")


def chart(draw: Callable[Concatenate[Axes, _DrawParams], None]) -> Callable[_DrawParams, bytes]:
    """Turns a function that draws on axes into one that returns an SVG file."""

    @wraps(draw)
    def render(*args: _DrawParams.args, **kwargs: _DrawParams.kwargs) -> bytes:
        with mpl.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
            # A missing glyph does no harm, because the browser draws the text in its own fonts.
            warnings.filterwarnings("ignore", "Glyph")
            figure, svg = Figure((_WIDTH, _HEIGHT), layout="constrained"), io.BytesIO()
            draw(figure.subplots(), *args, **kwargs)
            figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
        return svg.getvalue()

    return render


@chart
def answer_times(axes: Axes, summaries: Sequence[Summary], colours: Colours) -> None:
    """Draws each client's whole answer as a bar, whose grey part is the first token."""
    for row, summary in enumerate(summaries):
        first = summary.first_token_seconds
        axes.barh(row, first, 0.6, color=_GREY)
        if whole := summary.equal_length_answer_seconds:
            axes.barh(row, whole - first, 0.6, first, color=colours[summary.name])
    _label_rows(axes, [summary.name for summary in summaries], 0.4)
    axes.set_xlabel("seconds for a whole answer")
    _legend(axes, {"until the first token": _GREY})


@chart
def task_speed_ups(
    axes: Axes, summaries: Sequence[Summary], categories: Sequence[str], colours: Colours
) -> None:
    """Draws a bar for each task and client but the baseline. `categories` has each prompt's."""
    baseline, *others = summaries
    tasks = [task for task, _ in Counter(categories).most_common(_MOST_TASKS)]
    height = 0.8 / len(others)
    for row, task in enumerate(tasks):
        prompts = [index for index, category in enumerate(categories) if category == task]
        for index, summary in enumerate(others):
            answers = [summary.answers[prompt] for prompt in prompts]
            if gain := answer_speed_up(answers, [baseline.answers[prompt] for prompt in prompts]):
                y = row + (index + 0.5) * height - 0.4
                axes.barh(y, gain, height, color=colours[summary.name])
    axes.axvline(1, color="#222222", linewidth=0.8)
    _label_rows(axes, tasks, 0.12 * (len(others) + 1))
    axes.set_xlabel("speed-up of a whole answer")
    _legend(axes, {summary.name: colours[summary.name] for summary in others})


@chart
def prefill_speeds(axes: Axes, times: Sequence[PrefillTimes], colours: Colours) -> None:
    speeds = {
        name: [each.length / each.seconds[name] for each in times] for name in times[0].seconds
    }
    _lines(axes, [f"{each.length:,}" for each in times], speeds, colours)
    axes.set(xlabel="tokens in the prompt", ylabel="prompt tokens a second")


@chart
def throughputs(axes: Axes, levels: Sequence[LoadLevel], colours: Colours) -> None:
    speeds = {
        name: [each.results[name].tokens_per_second for each in levels]
        for name in levels[0].results
    }
    _lines(axes, [str(each.requests) for each in levels], speeds, colours)
    axes.set(xlabel="requests at once", ylabel="total tokens a second")


@chart
def pass_costs(axes: Axes, costs: PassCosts) -> None:
    colours = {}
    for name, times, colour in ("target", costs.target, _DARK_GREY), ("draft", costs.draft, _GREY):
        if times:
            axes.plot(list(times), [1000 * each for each in times.values()], "o-", color=colour)
            colours[name] = colour
    axes.set(xlabel="rows in the pass", ylabel="milliseconds", ylim=0, xlim=0)
    _legend(axes, colours)


@chart
def round_lengths(axes: Axes, summaries: Sequence[Summary], colours: Colours) -> None:
    drawn, lengths = {}, range(_LONGEST_ACCEPTED + 1)
    for summary in summaries:
        rounds = [
            min(tokens - 1, _LONGEST_ACCEPTED) for a in summary.answers for tokens in a.rounds
        ]
        if any(rounds):
            counts, colour = Counter(rounds), colours[summary.name]
            axes.plot(lengths, [counts[n] / len(rounds) for n in lengths], "o-", color=colour)
            drawn[summary.name] = colour
    axes.set_xticks(lengths, [*map(str, lengths[:-1]), f"{_LONGEST_ACCEPTED}+"])
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.set(xlabel="drafted tokens accepted", ylabel="share of rounds", ylim=0)
    _legend(axes, drawn)


@chart
def hit_rates(axes: Axes, measurements: Sequence[SsdMeasurement]) -> None:
    sizes = [str(each.outcomes) for each in measurements]
    rates = [each.hit_rate for each in measurements]
    errors = [(each.hit_rate * (1 - each.hit_rate) / each.rounds) ** 0.5 for each in measurements]
    axes.errorbar(sizes, rates, errors, fmt="o-", capsize=3, color=_DARK_GREY)
    axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.set(xlabel="outcomes in the speculation cache", ylabel="hit rate", ylim=(0, 1))


@chart
def timeline(axes: Axes, spans: Sequence[TraceEvent]) -> None:
    """Draws a few rounds from the middle of the longest answer."""
    answers: list[list[TraceEvent]] = [[]]
    for span in spans:
        if span.name.startswith("verify"):
            answers[-1].append(span)
        elif span.name == "pass":  # A pass that verifies nothing is the next prompt's prefill.
            answers.append([])
    longest = max(answers, key=len)
    rounds = longest[max(0, (len(longest) - _TIMELINE_ROUNDS) // 2) :][:_TIMELINE_ROUNDS]
    start, end = rounds[0].start, rounds[-1].start + rounds[-1].length
    shown = [s for s in spans if s.name in _SPAN_COLOURS and start - s.length < s.start < end]
    for span in shown:
        row, colour = int(span.track == "verifier"), _SPAN_COLOURS[span.name]
        axes.barh(row, span.length, 0.6, span.start - start, color=colour, edgecolor="white")
    axes.set_yticks([0, 1], ["drafter", "verifier"])
    axes.xaxis.set_major_locator(MaxNLocator(6))
    axes.set(xlabel="milliseconds", xlim=(0, end - start))
    names = {span.name for span in shown}
    _legend(axes, {name: colour for name, colour in _SPAN_COLOURS.items() if name in names})


def _lines(
    axes: Axes, steps: Sequence[str], values: Mapping[str, Sequence[float]], colours: Colours
) -> None:
    for name, line in values.items():
        axes.plot(steps, line, "o-", color=colours[name])
    axes.set_ylim(0, 1.1 * max(map(max, values.values())))
    _legend(axes, {name: colours[name] for name in values})


def _label_rows(axes: Axes, labels: Sequence[str], row_inches: float) -> None:
    """Names the rows of a bar chart from the top down, and makes the chart tall enough."""
    axes.set_yticks(range(len(labels)), [_label(each, _LONGEST_TICK) for each in labels])
    axes.invert_yaxis()
    axes.figure.set_figheight(1.1 + row_inches * len(labels))  # type: ignore[union-attr]


def _legend(axes: Axes, colours: Colours) -> None:
    handles = [Patch(color=colour) for colour in colours.values()]
    # Matplotlib hides a label that starts with an underscore.
    labels = [f" {_label(name, _LONGEST_LABEL)}" for name in colours]
    # A key is as wide as about eight characters.
    columns = max(1, (_LONGEST_LABEL + 24) // (max(map(len, labels), default=0) + 8))
    axes.figure.legend(handles, labels, loc="outside upper center", ncols=columns)


def _label(text: str, longest: int) -> str:
    """Shortens a text in the middle, since methods' names often differ only at their ends."""
    printable = "".join(char if char.isprintable() else " " for char in text)
    half = longest // 2
    return printable if len(text) <= longest else f"{printable[: half - 1]}…{printable[-half:]}"
