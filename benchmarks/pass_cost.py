"""The time of one pass by its number of rows.

python benchmarks/pass_cost.py HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize int8
"""

import argparse

from foredraft._backends.native.model import NativeBackend
from foredraft._backends.placement import Placement
from foredraft._bench.passes import PassTimer
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.source import open_source


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--kv-quantize", choices=["int8"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 12, 16])
    parser.add_argument("--repeats", type=int, default=15)
    args = parser.parse_args()

    checkpoint = read_checkpoint(open_source(args.model))
    place = Placement(quantize=args.quantize, kv_quantize=args.kv_quantize)
    model = NativeBackend.start(args.threads, place).load(checkpoint, args.context + max(args.rows))
    timer = PassTimer(model, args.context)
    print(f"prefill {args.context / timer.prefill_seconds:.0f} tokens/s")
    costs = timer.costs(args.rows, args.repeats)
    for rows, seconds in costs.items():
        print(f"{rows:3} rows {seconds * 1000:7.2f} ms {seconds / costs[args.rows[0]]:5.2f}x")


if __name__ == "__main__":
    main()
