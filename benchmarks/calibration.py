"""Fits the starting values of the drafters' calibration, and measures the draft model's agreement.

python benchmarks/calibration.py TARGET DRAFT prompts.jsonl
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from foredraft import LLM, SamplingParams
from foredraft._api.prompt_files import read_prompts
from foredraft._backends.native.model import NativeBackend
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.source import open_source
from foredraft._core.records import Sampling
from foredraft._drafters.calibration import OnlineLogistic
from foredraft._drafters.draft_model import DraftModel
from foredraft._drafters.sources.base import Features, SequenceInfo, SourceQuery, finish
from foredraft._drafters.sources.model import DraftModelSource
from foredraft._drafters.state import TREE_BRANCHES, DraftState, SourceSet, TreeConfig


class BatchLogistic(OnlineLogistic):
    """Keeps its examples, to fit them all at once."""

    def __init__(self) -> None:
        self.examples: list[tuple[Features, bool]] = []

    def learn(self, features: Features, was_right: bool) -> None:
        self.examples.append((features, was_right))

    def fit(self) -> list[float]:
        """Maximum likelihood, by Newton's method."""
        x, y = (np.array(column, float) for column in zip(*self.examples, strict=True))
        weights = np.zeros(x.shape[1])
        for _ in range(20):
            p = 1 / (1 + np.exp(-x @ weights))
            # The last source has no second opinion, so its Hessian is singular.
            weights += np.linalg.pinv((x.T * p * (1 - p)) @ x) @ x.T @ (y - p)
        return [round(float(weight), 2) for weight in weights]


def replay(draft: DraftModel, texts: Sequence[tuple[list[int], list[int], Sampling]]) -> str:
    """Follows each prompt's answer as a drafter would, with every position scored."""
    source = DraftModelSource(draft)
    sources, agreed = SourceSet(source, model_free=True), []
    regressions = [BatchLogistic() for _ in sources.sources]
    sources.calibration.regressions[:] = regressions
    for prompt, answer, sampling in texts:
        state = DraftState(sources, prompt, SequenceInfo(sampling))
        assert state.model
        assert sources.model
        finish(sources.model.run({state.model: [tuple(answer[:-1])]}))
        for token in answer:
            agreed.append(state.model.suggest(SourceQuery(()))[0].token == token)
            state.commit([token], TreeConfig(branches=TREE_BRANCHES))
        state.free()
    fits = [
        f"{type(each).__name__} {regression.fit()}"
        for each, regression in zip(sources.sources, regressions, strict=True)
        if regression.examples
    ]
    return f"first choice right {np.mean(agreed):.3f}, {', '.join(fits)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("draft")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--temperature", type=float, default=0)
    args = parser.parse_args()

    conversations = [record.messages for record in read_prompts(args.prompts)]
    checkpoint = read_checkpoint(open_source(args.draft))
    params = [
        SamplingParams(temperature=args.temperature, seed=seed, max_tokens=128)
        for seed in range(len(conversations))
    ]
    with LLM(args.target, quantize="int8", speculation="off") as llm:
        answers = llm.chat(conversations, params)
    texts = [
        (
            answer.prompt_token_ids,
            answer.token_ids,
            Sampling(
                vocabulary=checkpoint.config.vocabulary,
                prompt_length=len(answer.prompt_token_ids),
                seed=seed,
                temperature=args.temperature,
            ),
        )
        for seed, answer in enumerate(answers)
    ]
    for quantize in ("int8", "int4"):
        draft = DraftModel(NativeBackend.start(2, quantize).load(checkpoint, 8192))
        print(f"{quantize}: {replay(draft, texts)}")


if __name__ == "__main__":
    main()
