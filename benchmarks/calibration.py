"""Fits the sharpness that turns a draft model's scores into chances, and measures its agreement.

python benchmarks/calibration.py TARGET DRAFT prompts.jsonl
"""

import argparse
from pathlib import Path

import numpy as np

from foredraft import LLM, Completion, SamplingParams
from foredraft._backends.native.model import NativeBackend
from foredraft._core.records import Sampling
from foredraft._drafters.draft_model import DraftModel
from foredraft._drafters.tree import Node
from foredraft._model.checkpoint import read_checkpoint
from foredraft._model.source import open_source
from foredraft._prompts import read_prompts


def replay(draft: DraftModel, answer: Completion, sampling: Sampling) -> list[tuple[Node, int]]:
    """Each position of an answer as the draft model saw it, and the token that came next."""
    tree = draft.plant(answer.prompt_token_ids, sampling, "shared-noise")
    path = tree.path(answer.token_ids[:-1])
    for _ in draft.score({tree: path}):
        pass
    tree.fell()
    return list(zip(path, answer.token_ids, strict=True))


def best_sharpness(positions: list[tuple[Node, int]]) -> float:
    ranked = [(n.ranking, token) for n, token in positions if n.ranking and token in n.chances]
    scores = np.array([ranking.scores for ranking, _ in ranked])
    chosen = np.array([ranking.scores[ranking.tokens.index(token)] for ranking, token in ranked])
    margins = scores - chosen[:, None]
    grid = np.arange(0.5, 3, 0.05)
    return float(grid[np.argmin([np.log(np.exp(s * margins).sum(1)).mean() for s in grid])])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("draft")
    parser.add_argument("prompts", type=Path)
    args = parser.parse_args()

    conversations = [record.messages for record in read_prompts(args.prompts)]
    checkpoint = read_checkpoint(open_source(args.draft))
    with LLM(args.target, quantize="int8", speculation="off") as llm:
        for temperature in (0.0, 1.0):
            params = [
                SamplingParams(temperature=temperature, seed=seed, max_tokens=128)
                for seed in range(len(conversations))
            ]
            answers = llm.chat(conversations, params)
            for quantize in ("int8", "int4"):
                draft = DraftModel(NativeBackend(2).load(checkpoint, quantize, 8192))
                positions = []
                for seed, answer in enumerate(answers):
                    sampling = Sampling(
                        vocabulary=checkpoint.description.vocabulary,
                        prompt_length=len(answer.prompt_token_ids),
                        seed=seed,
                        temperature=temperature,
                    )
                    positions += replay(draft, answer, sampling)
                agreement = np.mean([next(iter(n.chances)) == token for n, token in positions])
                print(
                    f"temperature {temperature}, {quantize}: first choice right {agreement:.3f}, "
                    f"sharpness {best_sharpness(positions):.2f}, {len(positions)} positions"
                )


if __name__ == "__main__":
    main()
