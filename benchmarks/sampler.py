"""The native sampler's time for one row of logits, on one thread.

python benchmarks/sampler.py --vocabulary 250000
"""

import argparse
import statistics
import timeit
from functools import partial
from typing import Any

import numpy as np

from foredraft import _native
from foredraft._backends.native.logits import NativeLogits
from foredraft._backends.native.model import instruction_set
from foredraft._core.records import Mask, SampleRequest, Sampling


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocabulary", type=int, default=250_000)
    size = parser.parse_args().vocabulary

    rng = np.random.default_rng(0)
    # A language model gives most of the probability to a few tokens, and has a long tail.
    row = rng.normal(0, 2.5, size).astype(np.float32)
    row[rng.choice(size, 20)] = rng.uniform(14, 22, 20)
    logits = NativeLogits(_native.Device(instruction_set(), 1), row[None])
    mask = np.packbits(rng.random(size) < 0.5)
    cases: dict[str, tuple[dict[str, Any], Mask | None]] = {
        "greedy": ({}, None),
        "temperature 1": ({"temperature": 1}, None),
        "top-p 0.95": ({"temperature": 1, "top_p": 0.95}, None),
        "top-k 40": ({"temperature": 1, "top_k": 40}, None),
        "greedy, half of the tokens masked": ({}, mask),
    }
    print(f"{'microseconds':36} {'a token':>8} {'top 32':>8}")
    for name, (settings, allowed) in cases.items():
        sampling = Sampling(vocabulary=size, prompt_length=1, **settings)
        requests = [SampleRequest(0, sampling, 1, allowed=allowed)]
        times = (
            statistics.median(
                timeit.repeat(partial(logits.top_k, requests, k), number=1, repeat=99)
            )
            for k in (1, 32)
        )
        print(f"{name:36}", *(f"{seconds * 1e6:8.0f}" for seconds in times))


if __name__ == "__main__":
    main()
