"""Replays a target's answers through a draft model with another tokenizer, on a simulated clock.

python benchmarks/cross_tokenizer.py TARGET DRAFT prompts.jsonl answers.jsonl

The answers are recorded if that file does not exist. After that only the draft model runs, so two
versions of the drafter can be compared quickly, and on a busy machine.
"""

import argparse
import json
from itertools import groupby, product
from pathlib import Path
from typing import Any

import numpy as np

from foredraft import LLM, SamplingParams
from foredraft._api.prompt_files import read_prompts
from foredraft._backends.native.model import NativeBackend
from foredraft._backends.placement import Placement
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.source import open_source
from foredraft._core.costs import CostEstimator, CostModel, PassShape
from foredraft._core.ema import Ema
from foredraft._core.records import ROOT, Draft, DraftRequest, Sampling
from foredraft._drafters.draft_model import DraftModel
from foredraft._drafters.local import LocalDrafter
from foredraft._drafters.sources.cross_tokenizer import CrossTokenizerSource, TokenizerPair
from foredraft._drafters.state import TREE_BRANCHES, SourceSet, TreeConfig
from foredraft._engine.planner import price
from foredraft._text.tokenizer import Tokenizer
from foredraft._text.tokenizer_description import TokenizerDescription


def fitted_cost(rows: list[int], times: list[float]) -> CostModel:
    """The cost model of passes that take these times, and are linear in between."""
    counts, typical = range(1, rows[-1] + 1), CostModel.typical(1)
    terms = np.array([typical.terms(PassShape(count, 0, 0)) for count in counts])
    return CostModel(np.linalg.lstsq(terms, np.interp(counts, rows, times), rcond=None)[0])


# In plain passes of the target. They are about those of SmolLM3-3B and SmolLM2-135M on Zen 4.
TARGET_COST = fitted_cost([1, 4, 8, 12, 16, 64], [1, 1.05, 1.15, 1.4, 1.75, 5.95])
DRAFT_COST = fitted_cost([1, 64], [0.057, 0.183])
PYTHON_COST = 0.03  # For each round.
MAX_TOKENS, LONGEST_DRAFT, TOP_P = 128, 48, 0.95


class SimulatedPasses(CostEstimator):
    def __init__(self) -> None:
        self.cost, self.elapsed = DRAFT_COST, 0.0

    def observe(self, shape: PassShape, seconds: float) -> None:
        self.elapsed += self.cost.seconds(shape)


def record(target: str, prompts: Path, path: Path) -> None:
    chats, lines = [each.messages for each in read_prompts(prompts)], []
    with LLM(target, quantize="int8", speculation="off") as llm:
        for think, temperature in product((False, True), (0, 0.7)):
            params = [
                SamplingParams(temperature=temperature, top_p=TOP_P, seed=at, max_tokens=MAX_TOKENS)
                for at in range(len(chats))
            ]
            answers = llm.chat(chats, params, template_options={"enable_thinking": think})
            for seed, answer in enumerate(answers):
                tokens = {"prompt": answer.prompt_token_ids, "answer": answer.token_ids}
                lines.append({"think": think, "temperature": temperature, "seed": seed, **tokens})
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def outcome_length(draft: Draft, rest: list[int]) -> int:
    """The tokens that a round adds, if the answer goes on with `rest`."""
    children = {
        pair: node for node, pair in enumerate(zip(draft.parents, draft.tokens, strict=True))
    }
    node, length = ROOT, 1
    while length < len(rest) and (node, rest[length - 1]) in children:
        node, length = children[node, rest[length - 1]], length + 1
    return length


def replay(source: CrossTokenizerSource, answers: list[dict[str, Any]], vocabulary: int) -> str:
    source.model.passes = passes = SimulatedPasses()
    drafter = LocalDrafter(SourceSet(source, model_free=True), TreeConfig(branches=TREE_BRANCHES))
    recent_tokens, recent_cost = Ema(2, weight=4, memory=24), Ema(1, weight=4, memory=24)
    rounds = []
    for number, each in enumerate(answers):
        text, length = each["prompt"] + each["answer"], len(each["prompt"])
        settings = {name: each[name] for name in ("seed", "temperature")}
        sampling = Sampling(vocabulary=vocabulary, prompt_length=length, top_p=TOP_P, **settings)
        budget = 0  # The first round is the prefill.
        while length < len(text):
            speed_up, passes.elapsed = recent_tokens.value / recent_cost.value, PYTHON_COST
            prices = price(TARGET_COST, [length], 0, speed_up, LONGEST_DRAFT)
            request = DraftRequest(number, text[:length], sampling, budget)
            [draft] = drafter.propose([request], prices)
            tokens = outcome_length(draft, text[length:])
            if length > sampling.prompt_length:
                cost = passes.elapsed + TARGET_COST.seconds(PassShape(1 + len(draft.tokens), 0, 0))
                rounds.append((tokens, cost))
                recent_tokens.add(tokens)
                recent_cost.add(cost)
            length += tokens
            budget = min(LONGEST_DRAFT, sampling.prompt_length + MAX_TOKENS - length - 1)
        drafter.release(number)
    tokens, cost = np.mean(rounds, axis=0)
    return f"{tokens:.2f} tokens a round, {tokens / cost:.2f} times plain decoding"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("draft")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("answers", type=Path)
    args = parser.parse_args()

    if not args.answers.exists():
        record(args.target, args.prompts, args.answers)
    target, draft = open_source(args.target), open_source(args.draft)
    vocabulary, checkpoint = read_checkpoint(target).config.vocabulary, read_checkpoint(draft)
    description = TokenizerDescription.of(Tokenizer(target), vocabulary)
    pair = TokenizerPair.of(description, Tokenizer(draft), checkpoint)
    model = DraftModel(
        NativeBackend.start(1, Placement(quantize="int8")).load(checkpoint, 8192), 4096
    )
    answers = map(json.loads, args.answers.read_text().splitlines())
    for (think, temperature), some in groupby(answers, lambda x: (x["think"], x["temperature"])):
        result = replay(CrossTokenizerSource(model, pair), list(some), vocabulary)
        print(f"thinking {'on' if think else 'off'}, temperature {temperature}: {result}")


if __name__ == "__main__":
    main()
