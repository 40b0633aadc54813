"""`auto` against `off` where speculation tends to lose, and where it should win with no model.

python benchmarks/hard_cases.py prompts.jsonl bad-drafts batch-16 rename context-4000
"""

import argparse
import colorsys
import inspect
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from foredraft import LLM, Completion, SamplingParams
from foredraft._api.prompt_files import read_prompts, select
from foredraft._bench.compare import total
from foredraft._checkpoint.hub import Repository
from foredraft._text.chat.messages import Message

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"

Workload = Callable[[LLM], tuple[list[Completion], float]]  # The answers, and tokens a second.


def decoding_speed(answers: list[Completion]) -> float:
    stats = total([answer.stats for answer in answers])
    return (stats.accepted + stats.rounds) / stats.decode_seconds


def one_at_a_time(conversations: list[list[Message]], params: SamplingParams) -> Workload:
    def run(llm: LLM) -> tuple[list[Completion], float]:
        answers = [llm.chat(messages, params)[0] for messages in conversations]
        return answers, decoding_speed(answers)

    return run


def in_batches(conversations: list[list[Message]], size: int, params: SamplingParams) -> Workload:
    """Keeps `size` requests running. Prefill and decoding overlap, so the time is that of all."""

    def run(llm: LLM) -> tuple[list[Completion], float]:
        began = time.perf_counter()
        with ThreadPoolExecutor(size) as pool:
            answers = list(pool.map(lambda messages: llm.chat(messages, params)[0], conversations))
        return answers, sum(len(a.token_ids) for a in answers) / (time.perf_counter() - began)

    return run


def random_draft(folder: Path) -> Path:
    source, rng = Repository(DRAFT), np.random.default_rng(0)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source.require(name), folder)
    with safe_open(source.require("model.safetensors"), "numpy") as stored:
        shapes = {name: stored.get_slice(name).get_shape() for name in stored.keys()}  # noqa: SIM118
    tensors = {
        name: rng.normal(len(shape) == 1, 0.1, shape).astype(np.float16)
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    return folder


def renaming(llm: LLM) -> tuple[list[Completion], float]:
    """The answer opens in a code block and ends with it, so that it holds no prose."""
    code = inspect.getsource(colorsys.rgb_to_hls) + "\n" + inspect.getsource(colorsys.hls_to_rgb)
    prompt = (
        f"<|im_start|>user\n```python\n{code}```\n\nRepeat the code above exactly, but rename the "
        "variable `maxc` to `high`. Change nothing else.<|im_end|>\n"
        "<|im_start|>assistant\n```python\n"
    )
    answers = llm.generate(prompt, SamplingParams(max_tokens=500, stop="```"))
    assert "maxc" not in answers[0].text, "the model did not rename"
    return answers, decoding_speed(answers)


def long_question(tokens: int) -> list[Message]:
    tokenizer = Tokenizer.from_file(str(Repository(TARGET).require("tokenizer.json")))
    text = tokenizer.decode(tokenizer.encode(topics["types"]).ids[:tokens])
    return [{"role": "user", "content": f"{text}\n\nExplain all this to a beginner."}]


def compare(name: str, drafts: dict[str, str | Path | None], workload: Workload, runs: int) -> None:
    # With a prefix cache, later runs would be drafted from the first run's answers.
    open_llm = partial(LLM, TARGET, quantize="int8", prefix_cache_tokens=0)
    with ExitStack() as stack:
        off = stack.enter_context(open_llm(speculation="off"))
        autos = {
            label: stack.enter_context(open_llm(draft=draft)) for label, draft in drafts.items()
        }
        ratios: dict[str, list[float]] = {label: [] for label in autos}
        for _ in range(runs):
            expected, plain = workload(off)
            for label, llm in autos.items():
                answers, speed = workload(llm)
                assert [a.text for a in answers] == [a.text for a in expected]
                ratios[label].append(speed / plain)
                stats = total([answer.stats for answer in answers])
                print(
                    f"  {label}: {speed:.1f} against {plain:.1f} tokens/s, "
                    f"{stats.tokens_per_round:.2f} a round, {stats.accepted}/{stats.drafted} kept"
                )
    for label, each in ratios.items():
        print(f"{name}, {label}: {statistics.median(each):.2f} times off", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--question-ids", default="")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()

    prompts = [list(r.messages) for r in select(read_prompts(args.prompts), args.question_ids)]
    params = SamplingParams(max_tokens=128)
    for case in args.cases:
        if case == "bad-drafts":
            with tempfile.TemporaryDirectory() as folder:
                workload = one_at_a_time(prompts[::4], SamplingParams(max_tokens=64))
                compare(
                    case,
                    {"random": random_draft(Path(folder)), "large": TARGET},
                    workload,
                    args.runs,
                )
        elif case.startswith("batch-"):
            workload = in_batches(prompts, int(case.removeprefix("batch-")), params)
            compare(case, {"auto": DRAFT}, workload, args.runs)
        elif case == "rename":
            compare(case, {"no draft model": None}, renaming, args.runs)
        else:
            question = long_question(int(case.removeprefix("context-")))
            compare(case, {"auto": DRAFT}, one_at_a_time([question], params), args.runs)


if __name__ == "__main__":
    main()
