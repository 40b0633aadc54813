"""Running servers' total speed with many clients, and their first token on a second turn.

python benchmarks/serving.py clients URL PEER_URL... --prompts prompts.jsonl
python benchmarks/serving.py turns URL OTHER_URL
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from time import perf_counter

from hard_cases import TARGET, long_question

from foredraft import SamplingParams
from foredraft._api.prompt_files import read_prompts, select
from foredraft._api.prompt_record import PromptRecord
from foredraft._bench.clients import PeerClient

PARAMS = SamplingParams(max_tokens=128, temperature=0, seed=0)


def total_speed(peer: PeerClient, prompts: list[PromptRecord], clients: int) -> str:
    """Prefill and decoding overlap, so the time is the whole workload's."""
    began = perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        tokens = sum(pool.map(lambda prompt: peer.answer(prompt, PARAMS).tokens, prompts))
    seconds = perf_counter() - began
    return f"{tokens} tokens in {seconds:.1f} s, {tokens / seconds:.2f} a second"


def second_turn(peer: PeerClient, other: PeerClient) -> str:
    """`other` has never seen the conversation."""
    messages = long_question(1850)
    reply = peer.answer(PromptRecord("", messages), PARAMS).text
    messages += [
        {"role": "assistant", "content": reply},
        {"role": "user", "content": "Thank you. Which of these types can be changed in place?"},
    ]
    brief = SamplingParams(max_tokens=16, temperature=0, seed=0)
    warm, cold = (each.answer(PromptRecord("", messages), brief) for each in (peer, other))
    assert warm.text == cold.text
    times = warm.stats.prefill_seconds, cold.stats.prefill_seconds
    return (
        f"first token {times[0]:.2f} s warm, {times[1]:.2f} s cold: {times[1] / times[0]:.1f} times"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["clients", "turns"])
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--prompts", type=Path)
    parser.add_argument("--question-ids", default="")
    parser.add_argument("--clients", type=int, default=8)
    args = parser.parse_args()

    with ExitStack() as stack:
        peers = [
            stack.enter_context(closing(PeerClient(url, TARGET, {}, raw=False)))
            for url in args.urls
        ]
        if args.case == "turns":
            print(second_turn(*peers))
            return
        prompts = select(read_prompts(args.prompts), args.question_ids)
        for url, peer in zip(args.urls, peers, strict=True):
            print(f"{url}: {total_speed(peer, prompts, args.clients)}", flush=True)


if __name__ == "__main__":
    main()
