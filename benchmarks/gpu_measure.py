"""One stage of the benchmark that gpu.py runs, on the models that gpu_models.py has written.

A pass's time runs from the call until its tokens are on the host. Its bytes are those that it must
read: every weight but the embedding table, and the KV cache.
"""

import argparse
import gc
import logging
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from gpu_models import SHAPES, config_of
from gpu_results import ResultFolder

from foredraft import LLM, SamplingParams
from foredraft._api.prompt_record import PromptRecord
from foredraft._backends.backend import Placement, active_sizes, open_backend
from foredraft._bench.clients import Answer, LocalClient
from foredraft._bench.compare import summarise
from foredraft._bench.passes import PassTimer
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.hf_config import parse_config
from foredraft._checkpoint.source import open_source
from foredraft._core.records import Segment
from foredraft._models.config import ModelConfig
from foredraft._types.options import Quantization

ROWS = (1, 8, 16, 32, 64)
# For each stage that times foredraft's passes, the weights' format and whether kernels run.
PASS_STAGES: dict[str, tuple[Quantization | None, bool]] = {
    "bf16": (None, True),
    "int8": ("int8", True),
    "int4": ("int4", True),
    "reference": (None, False),
}


class Workload(NamedTuple):
    context: int  # The tokens that are cached before a timed pass.
    prefill_rows: int
    repeats: int
    prompts: int
    prompt_tokens: int
    answer_tokens: int
    copy_bytes: int  # Far more than a GPU's L2 cache holds.


FULL_WORKLOAD = Workload(512, 2048, 20, 3, 200, 256, 1 << 30)
TINY_WORKLOAD = Workload(32, 64, 3, 1, 8, 24, 1 << 20)


class Bandwidth(NamedTuple):
    """In bytes a second."""

    peak: float | None  # None unless PyTorch knows the memory's clock rate and bus width.
    measured: float  # The faster of a large read and a large copy.


class WarningRecorder(logging.Handler):
    """A kernel that gives way to the reference only warns, and its figures would mislead."""

    def __init__(self, results: ResultFolder) -> None:
        super().__init__(logging.WARNING)
        self._results = results

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        self._results.add("warning", f"Warning: {message}", message=message)


class GpuBenchmark:
    def __init__(self, models: Path, results: ResultFolder, device: str, *, tiny: bool) -> None:
        self._models, self._results, self._is_tiny = models, results, tiny
        self._is_cuda = device == "cuda"
        self._device = "cuda:0" if self._is_cuda else "cpu"
        self._work = TINY_WORKLOAD if tiny else FULL_WORKLOAD

    def time_passes(self, stage: str, role: str) -> None:
        work, (quantize, triton) = self._work, PASS_STAGES[stage]
        placement = Placement("torch", (self._device,), quantize=quantize, triton=triton)
        checkpoint = read_checkpoint(open_source(str(self._models / role)))
        sizes = active_sizes(checkpoint, placement)
        weights = sum(sizes.values()) - sizes["embedding"]
        cache_tokens = max(work.context + max(ROWS), work.prefill_rows)
        model = open_backend(placement, 1).load(checkpoint, cache_tokens)

        timer = PassTimer(model, work.context)
        timer.costs(ROWS, repeats=2)  # A shape's first two passes may compile and capture.
        costs = timer.costs(ROWS, work.repeats)
        for rows, seconds in costs.items():
            read = weights + kv_bytes(checkpoint.config, work.context + rows)
            self._add_pass(stage, role, rows, seconds, read)
        ratio = costs[16] / costs[1]
        line = f"{stage:12} {role:6} 16 rows cost {ratio:.2f} times one"
        self._results.add("ratio", line, stage=stage, model=role, ratio=ratio)

        prompt = [token % model.vocabulary for token in range(work.prefill_rows)]
        prefill = [Segment(range(model.page_count), 0, prompt)]
        seconds = self._median_seconds(lambda: model.run(prefill), repeats=3)
        read = weights + kv_bytes(checkpoint.config, len(prompt))
        self._add_pass(stage, role, len(prompt), seconds, read, kind="prefill")

    def time_transformers(self, role: str) -> None:
        """Times a decoding step as `generate` runs it by default, which is with no CUDA graph."""
        import transformers

        settings, work = config_of(role, tiny=self._is_tiny), self._work
        with torch.device(self._device):
            # Its own random weights take as long to run as ours, and no time to read.
            config = transformers.AutoConfig.for_model(**settings, eos_token_id=None)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            prompt = torch.arange(work.context)[None]
        generate = partial(model.eval().generate, prompt, attention_mask=torch.ones_like(prompt))
        first, whole = (
            self._median_seconds(partial(generate, max_new_tokens=1 + steps), repeats=3)
            for steps in (0, work.repeats)
        )
        seconds = (whole - first) / work.repeats
        shapes = parse_config(settings, "")
        specs = [spec for name, spec in shapes.tensors.items() if name != "embedding"]
        read = 2 * sum(math.prod(spec.shape) for spec in specs) + kv_bytes(shapes, work.context + 1)
        self._add_pass("transformers", role, 1, seconds, read)

    def compare_methods(self) -> None:
        """Each method answers the same prompts with the same seeds, at temperature 1."""
        has_two_gpus = self._is_cuda and torch.cuda.device_count() > 1
        drafters = {"tree": self._device, "ssd": "cuda:1" if has_two_gpus else "cpu"}
        # While this engine is open, the others share its weights and need not read them again.
        with self._open("off", draft=None) as plain:
            baseline = self._answer(plain)
            self._add_method("off", None, baseline, baseline)
            for method, device in drafters.items():
                with self._open(method, draft=self._models / "draft", draft_device=device) as llm:
                    self._add_method(method, device, self._answer(llm), baseline)

    def _open(self, method: str, **options: Any) -> LLM:
        options |= {"speculation": method, "backend": "torch", "device": self._device}
        options |= {"kv_cache_tokens": 4096, "prefix_cache_tokens": 0, "weight_cache": None}
        return LLM(self._models / "target", **options)

    def _answer(self, llm: LLM) -> list[Answer]:
        """A first answer, which is dropped, lets the planner learn the passes' costs."""
        work, client, answers = self._work, LocalClient(llm, raw=True), []
        params = SamplingParams(temperature=1, max_tokens=work.answer_tokens, ignore_eos=True)
        for index in range(1 + work.prompts):
            tokens = range(index * work.prompt_tokens, (index + 1) * work.prompt_tokens)
            prompt = PromptRecord("", " ".join(map(str, tokens)))
            answers.append(client.answer(prompt, replace(params, seed=index)))
        return answers[1:]

    def _add_method(
        self, method: str, drafter: str | None, answers: list[Answer], baseline: list[Answer]
    ) -> None:
        summary = summarise(method, answers, baseline, [""] * len(answers))
        line = f"{method:4} {summary.tokens_per_second:7.1f} tokens/s"
        if drafter:
            rate = summary.acceptance_rate
            acceptance = "no draft was tested" if rate is None else f"{rate:.0%} accepted"
            line += (
                f", {summary.speed_up:.2f}x, draft on {drafter}, {acceptance}, "
                f"{summary.tokens_per_round:.2f} a round, "
                f"{summary.equal_texts} of {summary.prompts} answers have off's tokens"
            )
        self._results.add("method", line, draft_device=drafter, **summary.figures())

    def _add_pass(
        self, stage: str, role: str, rows: int, seconds: float, read: int, kind: str = "pass"
    ) -> None:
        speed, (peak, measured) = read / seconds, self._bandwidth
        self._results.add(
            kind,
            f"{stage:12} {role:6} {kind:7} of {rows:4} rows {seconds * 1000:8.2f} ms "
            f"{read / 1e9:6.2f} GB {speed / 1e9:7.1f} GB/s {speed / measured:4.0%} of measured"
            + (f" {speed / peak:4.0%} of peak" if peak else ""),
            stage=stage,
            model=role,
            rows=rows,
            seconds=seconds,
            bytes=read,
            share_of_measured=speed / measured,
            share_of_peak=speed / peak if peak else None,
        )

    @cached_property
    def _bandwidth(self) -> Bandwidth:
        source = torch.rand(self._work.copy_bytes // 4, device=self._device)
        target, calls = torch.empty_like(source), range(10)  # One wait is spread over ten calls.
        read = self._median_seconds(lambda: [source.sum() for _ in calls], 5)
        copy = self._median_seconds(lambda: [target.copy_(source) for _ in calls], 5)
        measured = len(calls) * source.nbytes / min(read, copy / 2)  # A copy writes each byte too.
        name, peak = "The CPU", None
        if self._is_cuda:
            card = torch.cuda.get_device_properties(self._device)
            kilohertz = getattr(card, "memory_clock_rate", 0)
            bus_bytes = getattr(card, "memory_bus_width", 0) / 8
            name, peak = card.name, 2 * 1000 * kilohertz * bus_bytes or None  # Two each cycle.
        line = f"{name} moves {measured / 1e9:.0f} GB/s"
        line += f", of a peak of {peak / 1e9:.0f}" if peak else ""
        self._results.add("bandwidth", line, device=name, measured=measured, peak=peak)
        return Bandwidth(peak, measured)

    def _median_seconds(self, work: Callable[[], object], repeats: int) -> float:
        """Two more calls come first, to warm up."""
        samples = []
        for _ in range(2 + repeats):
            began = time.perf_counter()
            work()
            if self._is_cuda:
                torch.cuda.synchronize(self._device)
            samples.append(time.perf_counter() - began)
        return statistics.median(samples[2:])


def kv_bytes(model: ModelConfig, tokens: int) -> int:
    """Of keys and values in bf16."""
    return tokens * sum(4 * each.kv_heads * each.head_dim for each in model.kv_shapes.values())


def run_stage(stage: str, benchmark: GpuBenchmark, results: ResultFolder) -> None:
    if stage == "methods":
        benchmark.compare_methods()
    elif stage == "transformers" and not find_spec("transformers"):
        results.add("skipped", "transformers is not installed, so it is not timed", stage=stage)
    else:
        for role in SHAPES:
            if stage == "transformers":
                benchmark.time_transformers(role)
            else:
                benchmark.time_passes(stage, role)
            gc.collect()  # One model's memory is free before the next is loaded.


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=[*PASS_STAGES, "transformers", "methods"])
    parser.add_argument("models", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--tiny", action="store_true")
    args = parser.parse_args(argv)
    results = ResultFolder(args.results)
    logging.getLogger("foredraft").addHandler(WarningRecorder(results))
    run_stage(args.stage, GpuBenchmark(args.models, results, args.device, tiny=args.tiny), results)


if __name__ == "__main__":
    main()
