"""Where the time of a round goes under `auto`, early and late in an answer.

python benchmarks/rounds.py HuggingFaceTB/SmolLM2-1.7B-Instruct --quantize int8
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from foredraft import LLM, SamplingParams

PROMPT = "Write a long story about a lighthouse keeper who finds a map."


def rounds_of(events: list[dict[str, Any]]) -> list[dict[str, float]]:
    """The milliseconds in each part of each round. "The rest" includes the time between rounds."""
    rounds, draft_passes, previous_end = [], 0.0, 0.0
    for event in events:
        if event["name"] in ("draft pass", "draft passes"):
            draft_passes += event["dur"] / 1e3
        elif event["name"] in ("verify", "pass"):
            end = (event["ts"] + event["dur"]) / 1e3
            parts = {
                "target pass": event["args"]["forward_seconds"] * 1e3,
                "draft passes": draft_passes,
                "sampling": event["args"]["sampling_seconds"] * 1e3,
            }
            if event["name"] == "verify":
                rounds.append(parts | {"the rest": end - previous_end - sum(parts.values())})
            draft_passes, previous_end = 0.0, end
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--tokens", type=int, default=1200)
    args = parser.parse_args()

    params = SamplingParams(
        temperature=args.temperature, seed=0, max_tokens=args.tokens, min_tokens=args.tokens
    )
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        with LLM(args.model, quantize=args.quantize, trace=trace) as llm:
            for _ in llm.stream_chat([{"role": "user", "content": PROMPT}], params):
                pass
        rounds = rounds_of(json.loads(trace.read_text()))
    third = len(rounds) // 3
    for index, name in enumerate(("first", "second", "last")):
        sums: Counter[str] = Counter()
        for each in rounds[index * third : (index + 1) * third]:
            sums.update(each)
        parts = [f"{p} {ms / third:.2f} ms ({ms / sums.total():.1%})" for p, ms in sums.items()]
        print(f"{name} third: {', '.join(parts)}")


if __name__ == "__main__":
    main()
