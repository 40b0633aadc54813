"""The torch back end against transformers' assisted generation, both in bf16 on the CPU.

python benchmarks/assisted.py question.jsonl --question-ids 82,102
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from foredraft import LLM, SamplingParams, Stats
from foredraft._api.prompt_files import read_prompts, select
from foredraft._api.prompt_record import PromptRecord
from foredraft._bench.clients import Answer, BenchClient, LocalClient
from foredraft._bench.compare import compare

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Assisted:
    """It is also the streamer, which is given the prompt and then each round's tokens."""

    def __init__(self) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(TARGET)
        self._target: Any = AutoModelForCausalLM.from_pretrained(TARGET, dtype=torch.bfloat16)
        self._draft = AutoModelForCausalLM.from_pretrained(DRAFT, dtype=torch.bfloat16)
        self._rounds: list[tuple[float, list[int]]] = []

    def put(self, tokens: torch.Tensor) -> None:
        self._rounds.append((time.perf_counter(), tokens.flatten().tolist()))

    def end(self) -> None:
        pass

    def answer(self, prompt: PromptRecord, params: SamplingParams) -> Answer:
        self._rounds.clear()
        inputs = self._tokenizer.apply_chat_template(
            prompt.messages, add_generation_prompt=True, return_tensors="pt"
        )
        self._target.generate(
            **inputs, assistant_model=self._draft, max_new_tokens=params.max_tokens, streamer=self
        )
        times, tokens = zip(*self._rounds, strict=True)
        stats = Stats(prefill_seconds=times[1] - times[0], decode_seconds=times[-1] - times[1])
        text = self._tokenizer.decode(
            [t for run in tokens[1:] for t in run], skip_special_tokens=True
        )
        return Answer(text, 1 + sum(map(len, tokens[2:])), stats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--question-ids", default="")
    args = parser.parse_args()
    shared: dict[str, Any] = {"device": "cpu", "backend": "torch", "prefix_cache_tokens": 0}
    with LLM(TARGET, **shared) as mixed, LLM(TARGET, draft_backend="torch", **shared) as pure:
        clients: dict[str, BenchClient] = {
            "transformers, assisted": Assisted(),
            "auto, native draft": LocalClient(mixed, raw=False),
            "auto, torch draft": LocalClient(pure, raw=False),
        }
        records = select(read_prompts(args.prompts), args.question_ids)
        *_, summaries = compare(clients, records, SamplingParams(max_tokens=128))
    for each in summaries:
        print(
            f"{each.name:24} {each.tokens_per_second:5.2f} tokens/s {each.speed_up:5.2f}x, "
            f"{each.tokens_per_round or 0:.2f} a round, first in {each.first_token_seconds:.1f} s, "
            f"{each.equal_texts}/{each.prompts} equal"
        )


if __name__ == "__main__":
    main()
