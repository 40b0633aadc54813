"""Times the rewriting of a 60-line file with five small edits, with and without a prediction.

python benchmarks/prediction.py --repeats 5
"""

import argparse
import difflib
import statistics
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from foredraft import LLM, Completion, SamplingParams

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

FILE = '''\
"""Keeps the stock of a small shop."""

import csv
from dataclasses import dataclass

TAX_RATE = 0.2
LOW_STOCK = 5
CURRENCY = "EUR"


@dataclass
class Item:
    name: str
    price: float
    quantity: int = 0

    def value(self):
        return self.price * self.quantity


class Inventory:
    def __init__(self):
        self.items = {}

    def add(self, name, price, quantity=1):
        if price < 0:
            raise ValueError("bad price")
        item = self.items.setdefault(name, Item(name, price))
        item.quantity += quantity
        return item

    def sell(self, name, quantity=1):
        item = self.items[name]
        if item.quantity < quantity:
            raise ValueError(f"only {item.quantity} of {name} left")
        item.quantity -= quantity
        return round(item.price * quantity * (1 + TAX_RATE), 2)

    def running_low(self):
        return [item for item in self.items.values() if item.quantity < LOW_STOCK]

    def total(self):
        return sum(item.value() for item in self.items.values())


def load(path):
    inventory = Inventory()
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            inventory.add(row["name"], float(row["price"]), int(row["quantity"]))
    return inventory


def report(inventory):
    lines = []
    for name in sorted(inventory.items):
        item = inventory.items[name]
        lines.append(f"{name:<20}{item.quantity:>5}{item.value():>10.2f}")
    lines.append(f"Total: {inventory.total():.2f} {CURRENCY}")
    return "\\n".join(lines)
'''
REQUEST = f"""\
```python
{FILE}```

Make these five edits to the file above:
1. Change TAX_RATE to 0.25.
2. Change the message "bad price" to "the price must not be negative".
3. Rename the method running_low to items_to_reorder.
4. Add encoding="utf-8" to the call of open.
5. Rename the function report to format_report.

Reply with the whole edited file, and nothing else."""
# Two useless predictions. In the first, short matches keep turning up and lead nowhere.
OTHER_CODE = '''\
"""Finds the shortest paths in a graph."""

import heapq
from collections import defaultdict


class Graph:
    def __init__(self):
        self.edges = defaultdict(list)

    def connect(self, start, end, length=1):
        if length < 0:
            raise ValueError("a length cannot be negative")
        self.edges[start].append((end, length))

    def distances(self, source):
        found, queue = {}, [(0, source)]
        while queue:
            distance, node = heapq.heappop(queue)
            if node not in found:
                found[node] = distance
                for neighbour, length in self.edges[node]:
                    heapq.heappush(queue, (distance + length, neighbour))
        return found
'''
PROSE = 4 * (
    "The river rises in the hills and reaches the sea two days' walk to the south. In spring it "
    "floods the meadows, and the farmers move their sheep to higher ground until the water falls. "
)
PREDICTIONS = {"no prediction": None, "the file": FILE, "other code": OTHER_CODE, "prose": PROSE}
ENGINES: dict[str, dict[str, Any]] = {
    "off": {"speculation": "off"},
    "auto": {},
    "auto, no draft": {"draft": None},
}


def speed(answer: Completion) -> float:
    return (len(answer.token_ids) - 1) / answer.stats.decode_seconds


def show_edits(text: str) -> None:
    """A model that merely copied the file would make the prediction look better than it is."""
    old, new = FILE.splitlines(), [line for line in text.splitlines() if not line.startswith("```")]
    changes = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    edits = [change for change in changes if change[0] != "equal"]
    print(f"The file has {len(old)} lines, and the answer edits it in {len(edits)} places:")
    for _, old_start, old_end, new_start, new_end in edits:
        for sign, lines in (("-", old[old_start:old_end]), ("+", new[new_start:new_end])):
            print("".join(f"  {sign} {line}\n" for line in lines), end="")


def ratio(answers: list[Completion], baselines: list[Completion]) -> str:
    """The median and the range of the ratios within each turn."""
    ratios = [speed(a) / speed(b) for a, b in zip(answers, baselines, strict=True)]
    return f"{statistics.median(ratios):.3f} ({min(ratios):.2f} to {max(ratios):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default=TARGET)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    messages = [{"role": "user", "content": REQUEST}]
    params = SamplingParams(temperature=0, max_tokens=800)
    cases = [("off", "no prediction")]
    cases += [(engine, name) for engine in ENGINES if engine != "off" for name in PREDICTIONS]
    answers: dict[tuple[str, str], list[Completion]] = {case: [] for case in cases}
    # With a prefix cache, an engine would draft from its own earlier answer to the same request.
    shared: dict[str, Any] = {"quantize": "int8", "threads": args.threads, "prefix_cache_tokens": 0}
    with ExitStack() as stack:
        llms = {
            name: stack.enter_context(LLM(args.target, max_context=2048, **shared, **options))
            for name, options in ENGINES.items()
        }
        for llm in llms.values():
            llm.chat(
                [{"role": "user", "content": "Why is the sky blue?"}],
                replace(params, max_tokens=48),
            )
        for repeat in range(args.repeats):
            # An engine learns from each answer, so the order changes from turn to turn.
            for engine, name in cases[:: -1 if repeat % 2 else 1]:
                predicting = replace(params, prediction=PREDICTIONS[name])
                answers[engine, name] += llms[engine].chat(messages, predicting)

    plain = answers[cases[0]]
    show_edits(plain[0].text)
    print("\n| Engine | Prediction | Tokens/s | A round | Over off | Over no prediction | Used |")
    print("| --- " * 7 + "|")
    for (engine, name), each in answers.items():
        stats = each[-1].stats
        predicted = stats.accepted_prediction_tokens + stats.rejected_prediction_tokens
        cells = [
            f"{statistics.median(map(speed, each)):.1f}",
            f"{statistics.median(answer.stats.tokens_per_round or 0 for answer in each):.2f}",
            ratio(each, plain),
            ratio(each, answers[engine, "no prediction"]),
            f"{stats.accepted_prediction_tokens} of {predicted}",
        ]
        print(f"| {engine} | {name} | {' | '.join(cells)} |")
    if any(answer.token_ids != plain[0].token_ids for each in answers.values() for answer in each):
        raise SystemExit("The answers differ.")
    print(f"\nAll answers are the same {len(plain[0].token_ids)} tokens.")


if __name__ == "__main__":
    main()
