"""A paced benchmark, which stands in for a target and a drafter on separate accelerators.

The models and the worker are real, but every pass is stretched to a fixed time, as if rows were
free. Its figures say how the methods compare on such hardware, and nothing of this machine's speed.

python benchmarks/paced.py methods prompts.jsonl
python benchmarks/paced.py backups prompts.jsonl --batch-size 4 --scale 1.5
"""

import argparse
import multiprocessing
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from proxy import Proxy

from foredraft import LLM, SamplingParams, Speculation, Stats
from foredraft._api.prompt_files import read_prompts, select
from foredraft._backends.backend import Placement
from foredraft._bench.compare import total
from foredraft._core.interfaces import Logits, Model
from foredraft._core.records import Batch
from foredraft._drafters.guard import GuardedDrafter
from foredraft._drafters.local import LocalDrafter
from foredraft._drafters.sources.model import DraftModelSource
from foredraft._drafters.ssd.listener import Listener
from foredraft._drafters.ssd.theory import speed_up
from foredraft._runtime.worker import build_worker
from foredraft._types.options import Backup

TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET_SECONDS, DRAFT_SECONDS = 0.4, 0.04
DRAFT_TOKENS, OUTCOMES = 5, 32

_processes = multiprocessing.get_context("spawn")


class Pacer:
    """Stretches passes, in any process, and counts those that overran.

    A `late` pass waits first and works last, when the other model has finished with the cores.
    """

    def __init__(self, seconds: float, *, late: bool) -> None:
        self.seconds = seconds
        self._late = late
        self._counts = _processes.Array("d", 3)

    def apply(self, model: Model) -> None:
        run = model.run

        work_seconds = self.seconds

        def paced(batch: Batch) -> Logits:
            nonlocal work_seconds
            if any(not segment.start or len(segment.tokens) > 2 * OUTCOMES for segment in batch):
                return run(batch)  # Prefill is not paced.
            due = time.perf_counter() + self.seconds
            if self._late:
                time.sleep(max(0, self.seconds - 2 * work_seconds))
            began = time.perf_counter()
            logits = run(batch)
            ended = time.perf_counter()
            work_seconds = max(ended - began, 0.9 * work_seconds)
            for index, amount in enumerate((1, ended > due, max(0, ended - due))):
                self._counts[index] += amount
            time.sleep(max(0, due - ended))
            return logits

        model.run = paced  # type: ignore[method-assign]

    def __str__(self) -> str:
        passes, overruns, excess = self._counts[:]
        return (
            f"{overruns:.0f} of {passes:.0f} overran {self.seconds:.3f} s, by {excess:.2f} s in all"
        )


def serve(pacer: Pacer, pipe: Connection) -> None:
    with Listener("tcp://127.0.0.1:0", None) as listener:
        server = build_worker(listener, DRAFT, Placement(quantize="int8"), None, None, None).server
        pacer.apply(server.model.model)
        pipe.send(listener.address)
        server.serve_forever()


@contextmanager
def worker(pacer: Pacer) -> Iterator[str]:
    ours, theirs = _processes.Pipe()
    process = _processes.Process(target=serve, args=(pacer, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours.recv()
    finally:
        process.kill()


def ssd(address: str, backup: Backup, batch_size: int) -> dict[str, Any]:
    outcomes = OUTCOMES // batch_size  # The batch shares the cache, so draft passes stay one size.
    speculation = Speculation("ssd", draft_tokens=DRAFT_TOKENS, outcomes=outcomes, backup=backup)
    return {"draft": address, "speculation": speculation}


def chain(length: int) -> dict[str, Any]:
    return {"draft": DRAFT, "speculation": Speculation("chain", draft_tokens=length or None)}


def speed(stats: Stats) -> float:
    return (stats.accepted + stats.rounds) / stats.decode_seconds


def predicted_speed(stats: Stats, target: Pacer) -> float:
    """Theorem 7 at the measured rates. Drafting ahead takes K + 1 passes, and the backup K."""
    step = DRAFT_SECONDS / TARGET_SECONDS
    tokens = stats.tokens_per_round or 0  # Already the mean over hits and misses.
    times = (DRAFT_TOKENS + 1) * step, DRAFT_TOKENS * step
    return speed_up(stats.hit_rate or 0, tokens, tokens, *times) / target.seconds


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["methods", "backups"])
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--question-ids", default="")
    parser.add_argument("--chains", type=int, nargs="*", default=[0, 5], help="0: as planned")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--scale", type=float, default=1, help="stretches both paces further")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    conversations = [r.messages for r in select(read_prompts(args.prompts), args.question_ids)]
    # In a batch, answers of one length keep its size from dwindling.
    params = SamplingParams(max_tokens=args.max_tokens, ignore_eos=args.experiment == "backups")
    target = Pacer(TARGET_SECONDS * args.scale, late=True)
    draft = Pacer(DRAFT_SECONDS * args.scale, late=False)

    with ExitStack() as stack:
        address = stack.enter_context(worker(draft))
        if args.experiment == "methods":
            port = int(address.rpartition(":")[2])
            proxy = stack.enter_context(closing(Proxy(port, round_trip=target.seconds / 4)))
            settings = {f"chain {length or 'as planned'}": chain(length) for length in args.chains}
            settings |= {
                "ssd": ssd(address, "draft", args.batch_size),
                "ssd, delayed": ssd(proxy.address, "draft", args.batch_size),
            }
        else:
            backups: list[Backup] = ["draft", "lookup", "auto"]
            settings = {
                f"backup {backup}": ssd(address, backup, args.batch_size) for backup in backups
            }

        llms = {}
        for name, options in settings.items():
            llms[name] = stack.enter_context(LLM(TARGET, quantize="int8", **options))
            engine = llms[name]._service._engine_thread._engine
            target.apply(engine.model)
            assert isinstance(engine.drafter, GuardedDrafter)
            if isinstance(engine.drafter.inner, LocalDrafter) and isinstance(
                source := engine.drafter.inner.sources.model, DraftModelSource
            ):
                draft.apply(source.model.model)

        results: dict[str, list[Stats]] = {name: [] for name in llms}
        for start in range(0, len(conversations), args.batch_size):
            texts = set()
            for name, llm in llms.items():
                answers = llm.chat(conversations[start : start + args.batch_size], params)
                results[name] += [answer.stats for answer in answers]
                texts.add(tuple(answer.text for answer in answers))
            assert len(texts) == 1, "the methods gave different texts"

    print(
        f"Paced, in batches of {args.batch_size}. Target passes: {target}. Draft passes: {draft}."
    )
    for name, each in results.items():
        stats = total(each)
        line = f"{name:20} {speed(stats):5.2f} tokens/s, {stats.tokens_per_round:.2f} a round"
        if stats.hit_rate is not None:
            line += f", hit rate {stats.hit_rate:.3f}"
        if name == "ssd":
            line += f"; Theorem 7 gives {predicted_speed(stats, target):.2f}"
        print(line)


if __name__ == "__main__":
    main()
