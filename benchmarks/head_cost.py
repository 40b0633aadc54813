"""What a round of three drafted tokens costs with the head in a model's own files.

Every round drafts three tokens, right or wrong, so random weights will do. The peer is a
llama-server on the same file, with --spec-type draft-mtp --spec-draft-n-max 3 --spec-draft-p-min 0.

python benchmarks/head_cost.py FILE --peer http://127.0.0.1:8101
"""

import argparse
import json
import tempfile
from itertools import pairwise
from pathlib import Path
from statistics import mean, median

import httpx

from foredraft import LLM, SamplingParams, Speculation

DRAFT_TOKENS = 3
PROMPT = "The lighthouse keeper climbed the stairs, and wrote down what the night had brought. " * 8


def round_seconds(llm: LLM, prompt: str, tokens: int) -> float:
    [answer] = llm.generate([prompt], SamplingParams(max_tokens=tokens, ignore_eos=True))
    return answer.stats.decode_seconds / (len(answer.token_ids) - 1 - answer.stats.accepted)


def peer_round_seconds(url: str, prompt: str, tokens: int) -> float:
    body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "ignore_eos": True}
    response = httpx.post(f"{url}/completion", json=body, timeout=600).raise_for_status()
    timings = response.json()["timings"]
    rounds = timings["predicted_n"] - 1 - timings["draft_n_accepted"]
    # Drafts shrink in the last few rounds, in both engines.
    assert timings["draft_n"] >= DRAFT_TOKENS * (rounds - 4), f"the peer drafted less: {timings}"
    return float(timings["predicted_ms"] / 1e3 / rounds)


def drafting_seconds(trace: Path) -> float:
    """The mean time to draft, with all its passes and their bookkeeping, over the full drafts."""
    spans = [
        each for each in json.loads(trace.read_text()) if each["name"] in ("get drafts", "verify")
    ]
    return mean(
        float(drafting["dur"]) / 1e6
        for drafting, verifying in pairwise(spans)
        if verifying["name"] == "verify" and verifying["args"]["drafted"] == [DRAFT_TOKENS]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--peer")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    plain, drafted, peer = [], [], []
    chain = Speculation("chain", draft_tokens=DRAFT_TOKENS)
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        with (
            LLM(args.model, speculation=Speculation("off"), max_context=4096) as off,
            LLM(args.model, speculation=chain, max_context=4096, trace=trace) as llm,
        ):
            for repeat in range(args.repeats):
                prompt = f"{repeat}. {PROMPT}"
                plain.append(round_seconds(off, prompt, args.tokens))
                drafted.append(round_seconds(llm, prompt, args.tokens))
                if args.peer:
                    peer.append(peer_round_seconds(args.peer, prompt, args.tokens))
        drafting = drafting_seconds(trace)
    print(f"A plain pass: {mean(plain) * 1e3:.1f} ms")
    print(
        f"Three draft steps: {drafting * 1e3:.1f} ms, {drafting / mean(plain):.1%} of a plain pass"
    )
    print(f"A round: {mean(drafted) * 1e3:.1f} ms, {mean(drafted) / mean(plain):.2f} plain passes")
    if peer:
        ratios = [ours / theirs for ours, theirs in zip(drafted, peer, strict=True)]
        print(
            f"The peer's round: {mean(peer) * 1e3:.1f} ms. Ours over it: median "
            f"{median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}"
        )


if __name__ == "__main__":
    main()
