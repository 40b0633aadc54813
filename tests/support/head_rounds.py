"""Runs an engine with a head, and records what the head gave in each round."""

from dataclasses import dataclass
from itertools import takewhile
from unittest import mock

import numpy as np
import torch

from foredraft import LLM, Speculation
from foredraft._core.records import Draft
from foredraft._models.heads.base import HeadConfig
from support import heads
from support.engines import drafter_of, engine_of
from support.head_references import DEPTH, true_paths


@dataclass(frozen=True)
class Round:
    row: int  # The position of the last token that the target had read.
    drafted: tuple[int, ...]  # The head's chain.
    logits: np.ndarray  # [depth, vocabulary], without pair scores.
    confidences: list[dict]  # For each depth, the drafter's probabilities of its candidates.

    def accepted(self, text):
        return common_length(self.drafted, text[self.row + 2 :])


def common_length(first, second):
    pairs = zip(first, second, strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def open_with_head(head, target, folder, backend="native"):
    """An MTP head's folder is its target's, and no option names the head."""
    options = (
        {"model": folder} if isinstance(head, heads.Mtp) else {"model": target, "draft": folder}
    )
    return LLM(
        **{name: str(path) for name, path in options.items()},
        speculation=Speculation("chain", draft_tokens=DEPTH),
        backend=backend,
        draft_quantize=None,
        threads=1,
        kv_cache_tokens=1024,
    )


def open_plain(target, backend="native"):
    return LLM(str(target), speculation="off", backend=backend, threads=1, kv_cache_tokens=1024)


def record_rounds(llm, substitute=None):
    """Returns a list that gets each round with a draft of full depth. Run one request at a time.

    `substitute(length)` gives the tokens to verify in place of the head's, after a text so long.
    """
    drafter, head, rounds, rows = drafter_of(llm), engine_of(llm).model.head, [], []
    propose, run = drafter.propose, head.run

    def spy_on_run(batch, features):
        result = run(batch, features)
        rows.extend(np.array(row.tolist()) for logits in result.logits for row in logits.rows)
        return result

    def spy_on_propose(requests, prices):
        rows.clear()
        [request], [draft] = requests, propose(requests, prices)
        if len(draft.tokens) < DEPTH:
            return [draft]
        state, length = drafter._states[request.sequence_id].model, len(request.tokens)
        confidences = [dict(state.next_tokens(draft.tokens[:depth])) for depth in range(DEPTH)]
        rounds.append(Round(length - 2, draft.tokens, np.stack(rows[:DEPTH]), confidences))
        return [Draft.chain(substitute(length)) if substitute else draft]

    head.run, drafter.propose = spy_on_run, spy_on_propose
    return rounds


def drafted_paths(text, rounds):
    """A reference's paths, with the engine's own drafts in the rows where it made them."""
    paths = true_paths([text]).clone()
    for each in rounds:
        paths[0, each.row, 1:] = torch.tensor(each.drafted[:-1])
    return paths


def late_rope():
    """A patch that puts all rows of a head one position later, for negative controls."""
    new_pass = HeadConfig._new_pass

    def late_pass(config, ops, rope_offset=0):
        return new_pass(config, ops, rope_offset + 1)

    return mock.patch.object(HeadConfig, "_new_pass", late_pass)
