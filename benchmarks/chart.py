"""Draws the README's chart from a file of `foredraft bench --json` for each model.

python benchmarks/chart.py docs/speed.svg 'SmolLM2-1.7B, Q8_0=smollm2.jsonl' ...
"""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from foredraft._bench.charts import chart

# The label and the colour of each contender, by its name in the results.
CONTENDERS = {
    "llama.cpp": ("llama.cpp", "#c4cad0"),
    "ik_llama.cpp": ("ik_llama.cpp", "#858f98"),
    "off": ("foredraft, no drafts", "#9ad4bc"),
    "auto": ("foredraft", "#2a9d6f"),
}


def read_speeds(path: Path) -> dict[str, float]:
    results = map(json.loads, path.read_text().splitlines())
    return {each["name"]: each["tokens_per_second"] for each in results}


@chart
def bars(axes: Axes, speeds: dict[str, dict[str, float]]) -> None:
    """Draws a group of bars for each model. A contender that a model's results lack has none."""
    centres = np.arange(len(speeds)) * (len(CONTENDERS) + 1)
    for index, (name, (label, colour)) in enumerate(CONTENDERS.items()):
        places = centres + index - (len(CONTENDERS) - 1) / 2
        heights = [model.get(name, np.nan) for model in speeds.values()]
        drawn = axes.bar(places, heights, width=0.92, color=colour, label=label)
        axes.bar_label(drawn, fmt="%.1f", padding=2)
    axes.set_xticks(centres, list(speeds))
    axes.set_ylabel("tokens a second")
    axes.margins(y=0.1)
    axes.figure.legend(loc="outside upper center", ncols=len(CONTENDERS), frameon=False)
    axes.figure.set_size_inches(8, 3)  # type: ignore[union-attr]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("results", nargs="+", metavar="LABEL=FILE")
    args = parser.parse_args()
    pairs = (each.rpartition("=")[::2] for each in args.results)
    args.out.write_bytes(bars({label: read_speeds(Path(file)) for label, file in pairs}))


if __name__ == "__main__":
    main()
