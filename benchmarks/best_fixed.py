"""`auto` against methods of fixed length, overall and on each task, by the median of several runs.

python benchmarks/best_fixed.py prompts.jsonl chain:3 chain:5 tree:5
"""

import argparse
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from hard_cases import TARGET

from foredraft import LLM, SamplingParams, Speculation
from foredraft._api.prompt_files import read_prompts, select
from foredraft._bench.clients import LocalClient
from foredraft._bench.compare import Summary, compare


def speeds(summary: Summary) -> dict[str, float]:
    figures = {"overall": summary.tokens_per_second, **summary.tokens_per_second_by_category}
    return {task: speed or 0.0 for task, speed in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("fixed", nargs="+", metavar="METHOD:LENGTH")
    parser.add_argument("--question-ids", default="")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()

    conversation = (
        "writing",
        "reasoning",
        "coding",
        "stem",
    )  # Together, one of Spec-Bench's tasks.
    prompts = [
        replace(record, category="conversation") if record.category in conversation else record
        for record in select(read_prompts(args.prompts), args.question_ids)
    ]
    methods = {"auto": Speculation()}
    for name in args.fixed:
        method, length = name.split(":")
        methods[name] = Speculation(method, draft_tokens=int(length))
    # With a prefix cache, later runs would be drafted from the first run's answers.
    open_llm = partial(LLM, TARGET, quantize="int8", prefix_cache_tokens=0)
    with ExitStack() as stack:
        clients = {
            name: LocalClient(stack.enter_context(open_llm(speculation=speculation)), raw=False)
            for name, speculation in methods.items()
        }
        runs = []
        for _ in range(args.runs):
            *_, summaries = compare(clients, prompts, SamplingParams(max_tokens=128))
            assert all(summary.equal_texts == len(prompts) for summary in summaries)
            runs.append({summary.name: speeds(summary) for summary in summaries})
            print({name: round(each["overall"], 2) for name, each in runs[-1].items()}, flush=True)
    for task in runs[0]["auto"]:
        ratios = {
            name: median(run["auto"][task] / run[name][task] for run in runs) for name in args.fixed
        }
        print(f"{task}: auto over", ", ".join(f"{name} {x:.2f}" for name, x in ratios.items()))


if __name__ == "__main__":
    main()
