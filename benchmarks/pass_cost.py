"""The time of one pass by its number of rows.

python benchmarks/pass_cost.py HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize int8
"""

import argparse
import statistics
import time

from foredraft._backends.native.model import NativeBackend
from foredraft._core.records import PREFILL_ROWS, Segment
from foredraft._model.checkpoint import read_checkpoint
from foredraft._model.source import open_source


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 12, 16])
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()

    checkpoint = read_checkpoint(open_source(args.model))
    model = NativeBackend.start(args.threads, args.quantize).load(
        checkpoint, args.context + max(args.rows)
    )
    pages = list(range(model.page_count))

    def seconds(start: int, rows: int, wanted: int) -> float:
        segment = Segment(pages, start, list(range(start, start + rows)), wanted=wanted)
        began = time.perf_counter()
        model.run([segment])
        return time.perf_counter() - began

    prefill = sum(
        seconds(start, min(PREFILL_ROWS, args.context - start), 0)
        for start in range(0, args.context, PREFILL_ROWS)
    )
    print(f"prefill {args.context / prefill:.0f} tokens/s")
    # The sizes take turns, so that drift in the machine's speed falls on all alike.
    turns = [[seconds(args.context, rows, rows) for rows in args.rows] for _ in range(args.repeats)]
    medians = [statistics.median(times) for times in zip(*turns, strict=True)]
    for rows, median in zip(args.rows, medians, strict=True):
        print(f"{rows:3} rows {median * 1000:7.2f} ms {median / medians[0]:5.2f}x")


if __name__ == "__main__":
    main()
