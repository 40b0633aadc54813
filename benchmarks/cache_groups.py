"""What recurrent states and sliding windows cost.

python benchmarks/cache_groups.py MODEL rollback turns window
"""

import argparse
import random
import statistics
from time import perf_counter

from foredraft import LLM, SamplingParams
from foredraft._backends.native.cache import kv_bytes_per_token
from foredraft._backends.native.model import NativeBackend
from foredraft._backends.placement import Placement
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.source import open_source
from foredraft._core.cache import CachePools, SequenceCache
from foredraft._core.records import NO_PAGE, PREFILL_ROWS
from foredraft._system import machine

THREADS = 2


def random_tokens(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(1000, 20000), k=count)


def rollback(name: str, repeats: int = 100) -> None:
    """Times a 4-row pass after two of three nodes were accepted, and after none was.

    Rolling back is the commit, plus the time that the next pass takes to replay those two nodes.
    """
    model = NativeBackend.start(THREADS, Placement()).load(read_checkpoint(open_source(name)), 2048)
    cache = SequenceCache(CachePools(model), 0)

    def time_round(kept: list[int]) -> tuple[float, float]:
        start = cache.length
        cache.reserve(start + 1, 3)
        began = perf_counter()
        model.run([cache.segment(start, random_tokens(4), [start, start, start + 2], 4)])
        ran = perf_counter()
        cache.end_pass(start + 1, None)
        cache.keep(model, kept, len(kept))
        return ran - began, perf_counter() - ran

    pairs = [(time_round([1, 2]), time_round([])) for _ in range(repeats)]
    whole = statistics.median(plain for (plain, _), _ in pairs)
    commit = statistics.median(seconds for (_, seconds), _ in pairs)
    replay = statistics.median(replaying - plain for (plain, _), (replaying, _) in pairs)
    print(
        f"a pass {whole * 1000:.1f} ms, its commit {commit * 1000:.2f} ms, "
        f"replay {replay * 1000:.2f} ms: {(commit + replay) / whole:.1%}"
    )


def turns(name: str) -> None:
    """Times the first token of a second turn, after 2,000 tokens and an answer of 100."""
    history, thought_opener, question = random_tokens(2000), [5, 6], random_tokens(30, 1)

    def first_token(llm: LLM, prompt: list[int]) -> float:
        began = perf_counter()
        llm.generate([prompt], SamplingParams(max_tokens=1))
        return perf_counter() - began

    with (
        LLM(name, draft=None, threads=THREADS) as warm,
        LLM(name, draft=None, threads=THREADS, prefix_cache_tokens=0) as cold,
    ):
        prompt = history + thought_opener
        [first] = warm.generate([prompt], SamplingParams(max_tokens=100, ignore_eos=True))
        for case, second in (
            ("thought kept", prompt + first.token_ids + question),
            ("thought dropped", history + first.token_ids[-50:] + question),
        ):
            soon, late = first_token(warm, second), first_token(cold, second)
            print(f"{case}: {soon:.2f} s against {late:.2f} s, {late / soon:.1f} times sooner")


def window(name: str, length: int = 16000) -> None:
    """Compares the memory that a long text touches with what the model's layers need.

    The process's growth also counts buffers other than the cache, and what the heap retains.
    """
    checkpoint = read_checkpoint(open_source(name))
    model = NativeBackend.start(THREADS, Placement()).load(checkpoint, length)
    text, pools = random_tokens(length), CachePools(model, length)
    cache, before = SequenceCache(pools, length), 0
    pages: set[int] = set()
    window_pages: set[int] = set()
    for start in range(0, length, PREFILL_ROWS):
        chunk = text[start : start + PREFILL_ROWS]
        cache.reserve(length)
        segment = cache.segment(start, chunk, [], 0)
        pages.update(segment.pages)
        window_pages.update(segment.window_pages)
        model.run([segment])
        cache.end_pass(start + len(chunk), text)
        before = before or machine.resident_memory()  # The first pass also allocates activations.
    grown = machine.resident_memory() - before
    shapes = checkpoint.config.kv_shapes.values()
    needed = sum(4 * each.kv_heads * each.head_dim * (each.window or length) for each in shapes)
    per_token = sum(4 * each.kv_heads * each.head_dim for each in shapes)
    used = model.page_size * sum(
        len(touched - {NO_PAGE})
        * kv_bytes_per_token(checkpoint.config, None, has_window=has_window)
        for touched, has_window in ((pages, False), (window_pages, True))
    )
    process = grown + PREFILL_ROWS * per_token
    print(
        f"the layers need {needed / 1e6:.0f} MB, or {per_token * length / 1e6:.0f} MB with no "
        f"page freed; the cache took {used / 1e6:.0f} MB, {used / needed:.2f} times as much; "
        f"the process grew by {process / 1e6:.0f} MB, {process / needed:.2f} times as much"
    )


def main() -> None:
    cases = {"rollback": rollback, "turns": turns, "window": window}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("cases", nargs="+", choices=cases)
    args = parser.parse_args()
    for case in args.cases:
        cases[case](args.model)


if __name__ == "__main__":
    main()
