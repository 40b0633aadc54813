"""A paced benchmark, which stands in for a target and a drafter on separate accelerators.

Every pass of a model takes its pace, or its real time if that is longer, as if rows were free. All
else takes its real time. The figures say how the methods compare on such hardware, and nothing of
this machine's speed.

python benchmarks/paced.py methods prompts.jsonl
python benchmarks/paced.py backups prompts.jsonl --batch-size 4 --scale 1.5

The contenders of `methods` take turns, prompt by prompt:

chain         Speculation("chain"), with the draft model in the engine
auto          Speculation("auto"), with the draft model in the engine: a tree, with lookup
ssd           Speculation("ssd"), with a worker's address. Like auto, it adds lookup
ssd-alone     As ssd, with the worker's lookup switched off, so that it has the sources of chain
ssd-delayed   As ssd, with a round trip of a quarter of a target pass
chain-5       Speculation("chain", draft_tokens=5)
ssd-5         Speculation("ssd", draft_tokens=5, outcomes=32, backup="draft")

The draft model is always real. A worker needs the cores during the target's passes, so under SSD
the target replays the tokens that it gave the first contender, unless --real-target is given.
"""

import argparse
import multiprocessing
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, cast
from unittest import mock

import numpy as np
from proxy import Proxy

from foredraft import LLM, SamplingParams, Speculation, Stats
from foredraft._api.prompt_files import read_prompts, select
from foredraft._backends.backend import Placement
from foredraft._bench.compare import total
from foredraft._core.costs import PassShape
from foredraft._core.interfaces import Logits, Model
from foredraft._core.records import Batch, SampleRequest, TopK
from foredraft._drafters.guard import GuardedDrafter
from foredraft._drafters.local import LocalDrafter
from foredraft._drafters.sources.model import DraftModelSource
from foredraft._drafters.ssd.listener import Listener
from foredraft._drafters.ssd.theory import speed_up
from foredraft._runtime import ssd
from foredraft._runtime.worker import build_worker
from foredraft._types.options import MAX_DRAFT_TOKENS, Backup

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET_SECONDS, DRAFT_SECONDS = 0.4, 0.04
DRAFT_TOKENS, OUTCOMES = 5, 32
METHODS = ["chain", "auto", "ssd", "ssd-alone", "ssd-delayed", "chain-5", "ssd-5"]

_processes = multiprocessing.get_context("spawn")


class Pacer:
    """Stretches every pass, in any process, and counts the decoding passes that overran."""

    def __init__(self, seconds: float, unread_rows: int) -> None:
        """A decoding pass has at most `unread_rows` rows without logits for each sequence."""
        self.seconds = seconds
        self.was_prefill = False  # Of the latest pass in this process.
        self.excess = 0.0  # By how many seconds that pass overran.
        self._unread_rows = unread_rows
        self.counts = _processes.Array("d", 3)  # Passes, overruns, and their excess in seconds.

    def apply(self, model: Model, *, late: bool = False) -> None:
        """A `late` pass waits first and works last, to leave the cores to the other model."""
        run, work_seconds = model.run, self.seconds

        def paced(batch: Batch) -> Logits:
            nonlocal work_seconds
            due = time.perf_counter() + self.seconds
            if late:
                time.sleep(max(0, self.seconds - 2 * work_seconds))
            began = time.perf_counter()
            logits = run(batch)
            ended = time.perf_counter()
            self.was_prefill = any(
                not each.start or len(each.tokens) - each.num_logits > self._unread_rows
                for each in batch
            )
            self.excess = max(0, ended - due)
            if not self.was_prefill:
                work_seconds = max(ended - began, 0.9 * work_seconds)
                for index, amount in enumerate((1, ended > due, self.excess)):
                    self.counts[index] += amount
            time.sleep(max(0, due - time.perf_counter()))
            return logits

        model.run = paced  # type: ignore[method-assign]


class RecordedLogits:
    """Gives the recorded token for each position. Only the rows on the accepted path matter."""

    def __init__(self) -> None:
        self.texts: dict[int, list[int]] = {}  # By seed.

    def top_k(self, requests: Sequence[SampleRequest], count: int) -> list[TopK]:
        texts = ((self.texts[each.sampling.seed], each.position) for each in requests)
        return [TopK([text[min(position, len(text) - 1)]], [0.0], 1) for text, position in texts]


class Contender:
    def __init__(
        self, llm: LLM, target: Pacer, draft: Pacer, recording: RecordedLogits | None
    ) -> None:
        self.llm = llm
        self.stats: list[Stats] = []
        self.counts = np.zeros((2, 3))  # The two pacers' counts during this one's turns.
        self._pacers = target, draft
        engine = llm._service._engine_thread._engine
        assert isinstance(engine.drafter, GuardedDrafter)
        self.is_synchronous = isinstance(engine.drafter.inner, LocalDrafter)
        self.is_replayed = bool(recording) and not self.is_synchronous
        if isinstance(engine.drafter.inner, LocalDrafter):
            source = engine.drafter.inner.sources.model
            assert isinstance(source, DraftModelSource)
            draft.apply(source.model.model)
        if self.is_replayed:
            engine.model.run = lambda batch: cast(Logits, recording)  # type: ignore[method-assign]
            # A rejected row would otherwise show the drafter the answer.
            engine.drafter.observe = lambda *_: None  # type: ignore[method-assign]
        target.apply(engine.model, late=not (self.is_synchronous or self.is_replayed))
        observe_pass = engine.planner.observe_pass

        def observe_decoding(shape: PassShape, seconds: float) -> None:
            """A real prefill, or an overrun, would teach a planner that rows cost."""
            if not target.was_prefill:
                observe_pass(shape, seconds - target.excess)

        engine.planner.observe_pass = observe_decoding  # type: ignore[method-assign]

    def answer(self, conversations: list[Any], params: list[SamplingParams]) -> list[list[int]]:
        self.counts -= [pacer.counts[:] for pacer in self._pacers]
        answers = self.llm.chat(conversations, params)
        self.counts += [pacer.counts[:] for pacer in self._pacers]
        self.stats += [answer.stats for answer in answers]
        return [answer.prompt_token_ids + answer.token_ids for answer in answers]

    def speed(self, batch_size: int) -> float:
        """Overruns are taken off a synchronous method's time. They count against SSD."""
        stats = total(self.stats)
        excess = self.counts[:, 2].sum() * batch_size if self.is_synchronous else 0
        return float((stats.accepted + stats.rounds) / (stats.decode_seconds - excess))


def serve(pacer: Pacer, threads: int | None, pipe: Connection) -> None:
    with Listener("tcp://127.0.0.1:0", None) as listener:
        place = Placement(quantize="int8")
        server = build_worker(listener, DRAFT, place, threads, None, None).server
        pacer.apply(server.model.model)
        pipe.send(listener.address)
        server.serve_forever()


@contextmanager
def worker(pacer: Pacer, threads: int | None) -> Iterator[str]:
    ours, theirs = _processes.Pipe()
    process = _processes.Process(target=serve, args=(pacer, threads, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()


def fixed_ssd(backup: Backup, batch_size: int) -> Speculation:
    outcomes = OUTCOMES // batch_size  # The batch shares the cache, so draft passes stay one size.
    return Speculation("ssd", draft_tokens=DRAFT_TOKENS, outcomes=outcomes, backup=backup)


def settings_of(
    args: argparse.Namespace, address: str, delayed: str
) -> dict[str, tuple[str, Speculation]]:
    """Each contender's draft and speculation."""
    if args.experiment == "backups":
        backups: list[Backup] = ["draft", "lookup", "auto"]
        return {f"backup {each}": (address, fixed_ssd(each, args.batch_size)) for each in backups}
    settings = {
        "chain": (DRAFT, Speculation("chain")),
        "auto": (DRAFT, Speculation("auto")),
        "chain-5": (DRAFT, Speculation("chain", draft_tokens=DRAFT_TOKENS)),
        "ssd": (address, Speculation("ssd")),
        "ssd-alone": (address, Speculation("ssd")),
        "ssd-delayed": (delayed, Speculation("ssd")),
        "ssd-5": (address, fixed_ssd("draft", args.batch_size)),
    }
    return {name: each for name, each in settings.items() if name in args.contenders}


def predicted_speed(stats: Stats, target: Pacer) -> float:
    """Theorem 7 at the measured rates. Drafting ahead takes K + 1 passes, and the backup K."""
    step = DRAFT_SECONDS / TARGET_SECONDS
    tokens = stats.tokens_per_round or 0  # Already the mean over hits and misses.
    times = (DRAFT_TOKENS + 1) * step, DRAFT_TOKENS * step
    return speed_up(stats.hit_rate or 0, tokens, tokens, *times) / target.seconds


def report(contenders: dict[str, Contender], target: Pacer, batch_size: int) -> None:
    speeds = {name: each.speed(batch_size) for name, each in contenders.items()}
    for name, contender in contenders.items():
        stats = total(contender.stats)
        line = f"{name:14} {speeds[name]:5.2f} tokens/s, {stats.tokens_per_round:.2f} a round"
        for other in ("chain", "auto"):
            if other in speeds and other != name:
                line += f", {speeds[name] / speeds[other]:.3f} of {other}"
        if stats.hit_rate is not None:
            line += f", hit rate {stats.hit_rate:.3f}"
        if name == "ssd-5":
            line += f"; Theorem 7 gives {predicted_speed(stats, target):.2f}"
        print(line)
        models = ["replayed target" if contender.is_replayed else "target", "draft"]
        treatment = "taken off" if contender.is_synchronous else "left in"
        for model, (passes, overruns, excess) in zip(models, contender.counts, strict=True):
            print(
                f"{'':14} {model}: {overruns:.0f} of {passes:.0f} decoding passes overran, "
                f"by {excess:.2f} s in all, which is {treatment}",
                flush=True,
            )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("experiment", choices=["methods", "backups"])
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--question-ids", default="")
    parser.add_argument("--contenders", nargs="+", choices=METHODS, default=METHODS[:4])
    parser.add_argument("--real-target", action="store_true", help="run the target under SSD too")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, help="for each model; all cores if unset")
    parser.add_argument("--scale", type=float, default=1, help="stretches both paces further")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    conversations = [r.messages for r in select(read_prompts(args.prompts), args.question_ids)]
    # In a batch, answers of one length keep its size from dwindling.
    limits = {"max_tokens": args.max_tokens, "ignore_eos": args.experiment == "backups"}
    target = Pacer(TARGET_SECONDS * args.scale, unread_rows=0)
    draft = Pacer(DRAFT_SECONDS * args.scale, unread_rows=MAX_DRAFT_TOKENS)
    recording = RecordedLogits()

    with ExitStack() as stack:
        address = stack.enter_context(worker(draft, args.threads))
        port = int(address.rpartition(":")[2])
        proxy = stack.enter_context(closing(Proxy(port, round_trip=target.seconds / 4)))
        contenders: dict[str, Contender] = {}
        for name, (model, speculation) in settings_of(args, address, proxy.address).items():
            options: dict[str, Any] = {"draft": model, "speculation": speculation}
            no_lookup = mock.patch.object(ssd, "adds_model_free_sources", return_value=False)
            with no_lookup if name == "ssd-alone" else nullcontext():
                llm = LLM(TARGET, quantize="int8", threads=args.threads, **options)
            replays = not args.real_target and any(c.is_synchronous for c in contenders.values())
            contenders[name] = Contender(
                stack.enter_context(llm), target, draft, recording if replays else None
            )

        for start in range(0, len(conversations), args.batch_size):
            batch = conversations[start : start + args.batch_size]
            params = [SamplingParams(seed=seed, **limits) for seed in range(len(batch))]
            first, *others = contenders.values()
            texts = first.answer(batch, params)
            recording.texts = dict(enumerate(texts))
            for other in others:
                assert other.answer(batch, params) == texts, "the methods gave different texts"

    print(
        f"Paced at {target.seconds:.3f} and {draft.seconds:.3f} s, in batches of {args.batch_size}."
    )
    report(contenders, target, args.batch_size)


if __name__ == "__main__":
    main()
