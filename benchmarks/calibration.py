"""Fits the starting values of the drafters' calibration, and measures the draft model's agreement.

python benchmarks/calibration.py TARGET DRAFT prompts.jsonl
python benchmarks/calibration.py TARGET none prompts.jsonl

With no draft it fits the model-free sources, and a record's `answer` is used as its prediction.
Each fit lists a source's own weights, and then the three for the second opinions.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from foredraft import LLM, Completion, SamplingParams, TokenLogprob
from foredraft._api.prompt_files import read_prompts
from foredraft._backends.native.model import NativeBackend
from foredraft._backends.placement import Placement
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.source import open_source
from foredraft._core.interfaces import Queued
from foredraft._core.records import Draft, SampleRequest, Sampling, TopK, Verification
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
        """Newton's method. A standard normal prior keeps the weights of rare features finite."""
        x, y = (np.array(column, float) for column in zip(*self.examples, strict=True))
        weights = np.zeros(x.shape[1])
        for _ in range(20):
            p = 1 / (1 + np.exp(-x @ weights))
            hessian = (x.T * p * (1 - p)) @ x + np.eye(len(weights))
            weights += np.linalg.solve(hessian, x.T @ (y - p) - weights)
        return [round(float(weight), 2) for weight in weights]


class RecordedLogits:
    """Row i has the best tokens at an answer's position i."""

    def __init__(self, logprobs: Sequence[TokenLogprob]) -> None:
        self._logprobs = logprobs

    def queue_top_k(
        self, requests: Sequence[SampleRequest], count: int, *, noisy: bool
    ) -> Queued[TopK]:
        tops = [self._logprobs[request.row].top for request in requests]
        results = [TopK(list(top)[:count], list(top.values())[:count], count) for top in tops]
        return lambda: results


def record_examples(sources: SourceSet) -> Callable[[], str]:
    """Returns a function that fits each source to the examples that it has had by then."""
    regressions = [BatchLogistic() for _ in sources.sources]
    sources.calibration.regressions[:] = regressions
    return lambda: ", ".join(
        f"{type(each).__name__} {regression.fit()}"
        for each, regression in zip(sources.sources, regressions, strict=True)
        if regression.examples
    )


def replay_model_free(answers: Sequence[Completion], predictions: Sequence[list[int]]) -> str:
    sources = SourceSet(None, model_free=True, remembers=True)
    fits = record_examples(sources)
    for answer, prediction in zip(answers, predictions, strict=True):
        sampling = Sampling(vocabulary=2**30, prompt_length=len(answer.prompt_token_ids))
        state = DraftState(
            sources, answer.prompt_token_ids, SequenceInfo(sampling, None, prediction)
        )
        logits: Any = RecordedLogits(answer.logprobs or [])
        for row, token in enumerate(answer.token_ids):
            verification = Verification(0, Draft(), [SampleRequest(row, sampling, 0)], [])
            sources.observe([(state, verification)], logits)
            state.commit([token], TreeConfig())
        state.free()
    return fits()


def replay(draft: DraftModel, texts: Sequence[tuple[list[int], list[int], Sampling]]) -> str:
    """Follows each prompt's answer as a drafter would, with every position scored."""
    source = DraftModelSource(draft)
    sources, agreed = SourceSet(source, model_free=True), []
    fits = record_examples(sources)
    for prompt, answer, sampling in texts:
        state = DraftState(sources, prompt, SequenceInfo(sampling))
        assert state.model
        assert sources.model
        finish(sources.model.run({state.model: [tuple(answer[:-1])]}))
        for token in answer:
            agreed.append(state.model.suggest(SourceQuery(()))[0].token == token)
            state.commit([token], TreeConfig(branches=TREE_BRANCHES))
        state.free()
    return f"first choice right {np.mean(agreed):.3f}, {fits()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("draft")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()

    records = read_prompts(args.prompts)
    conversations = [record.messages for record in records]
    params = [
        SamplingParams(
            temperature=args.temperature, seed=seed, max_tokens=args.max_tokens, logprobs=8
        )
        for seed in range(len(conversations))
    ]
    with LLM(args.target, quantize="int8", speculation="off") as llm:
        answers = llm.chat(conversations, params)
        predictions = [llm._service.encode_prediction(record.answer) for record in records]
    if args.draft == "none":
        print(replay_model_free(answers, predictions))
        return
    checkpoint = read_checkpoint(open_source(args.draft))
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
        draft = DraftModel(
            NativeBackend.start(2, Placement(quantize=quantize)).load(checkpoint, 8192)
        )
        print(f"{quantize}: {replay(draft, texts)}")


if __name__ == "__main__":
    main()
