"""Perplexity as llama-perplexity measures it: over the second half of each 512-token chunk.

python benchmarks/perplexity.py MODEL text.txt --quantize int8 --chunks 6
"""

import argparse
import math
import statistics
from pathlib import Path

from foredraft import LLM, SamplingParams
from foredraft._checkpoint.source import open_source
from foredraft._text.tokenizer import Tokenizer

CHUNK = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--kv-quantize", choices=["int8"])
    parser.add_argument("--chunks", type=int, default=6)
    args = parser.parse_args()

    tokens = Tokenizer(open_source(args.model)).encode(args.text.read_text())
    chunks = [tokens[index * CHUNK : (index + 1) * CHUNK] for index in range(args.chunks)]
    with LLM(
        args.model, quantize=args.quantize, kv_quantize=args.kv_quantize, speculation="off"
    ) as llm:
        scored = llm.generate(chunks, SamplingParams(max_tokens=1, prompt_logprobs=0))
    # llama-perplexity prints the same running figures, so the two can be compared chunk by chunk.
    logprobs: list[float] = []
    for number, completion in enumerate(scored, 1):
        second_half = (completion.prompt_logprobs or [])[CHUNK // 2 + 1 :]
        logprobs += [each.logprob for each in second_half if each]
        print(f"[{number}]{math.exp(-statistics.mean(logprobs)):.4f}", end=",")
    print(f"\nperplexity {math.exp(-statistics.mean(logprobs)):.4f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
