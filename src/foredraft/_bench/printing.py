"""Prints the results of a comparison on standard output."""

import json

from rich import box
from rich.console import Console
from rich.table import Column, Table

from foredraft._bench.compare import Summary


def print_lines(summaries: list[Summary]) -> None:
    print(*(json.dumps(summary.figures()) for summary in summaries), sep="\n")


def figure(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def print_table(summaries: list[Summary]) -> None:
    rows = list(map(_cells, summaries))
    has_hits = any(summary.hit_rate is not None for summary in summaries)
    headings = [heading for heading in rows[0] if has_hits or heading != "hits"]
    figures = [Column(heading, justify="right", no_wrap=True) for heading in headings]
    table = Table(Column("", overflow="fold"), *figures, box=box.SIMPLE, padding=0, show_edge=False)
    for summary, cells in zip(summaries, rows, strict=True):
        table.add_row(summary.name, *(cells[heading] for heading in headings))
    Console(markup=False, emoji=False).print(table)


def _cells(summary: Summary) -> dict[str, str]:
    """The keys are the headings, whose line breaks let the table fit in 80 columns."""
    return {
        "tokens/s": figure(summary.tokens_per_second, "{:.1f}"),
        "speed-up": figure(summary.speed_up, "{:.2f}x"),
        "first\ntoken": figure(summary.first_token_seconds, "{:.2f} s"),
        "whole\nanswer": figure(summary.equal_length_answer_seconds, "{:.2f} s"),
        "answer\nspeed-up": figure(summary.answer_speed_up, "{:.2f}x"),
        "tokens\na round": figure(summary.tokens_per_round, "{:.2f}"),
        "accepted": figure(summary.acceptance_rate, "{:.0%}"),
        "hits": figure(summary.hit_rate, "{:.0%}"),
        "same\ntext": f"{summary.equal_texts}/{summary.prompts}",
    }
