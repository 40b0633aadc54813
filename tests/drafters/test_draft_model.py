from itertools import product

import pytest
from support.engines import load_model

from foredraft._core.records import Sampling
from foredraft._drafters.draft_model import DraftModel
from foredraft._drafters.sources.base import finish

SAMPLING = Sampling(vocabulary=256, prompt_length=3, temperature=1, seed=1)


@pytest.mark.parametrize(
    "paths",
    [list(product(range(3), repeat=3)), [tuple(range(30))], [()]],
    ids=["wide", "deep", "roots"],
)
def test_a_pass_keeps_to_its_rows_and_scores_the_same(draft, monkeypatch, paths):
    def score(logit_rows):
        model, rows = load_model(draft, cache_tokens=8192), []
        run = model.run
        monkeypatch.setattr(
            model,
            "run",
            lambda batch: (rows.append(sum(s.num_logits for s in batch)), run(batch))[1],
        )
        drafter = DraftModel(model, logit_rows=logit_rows)
        trees = [drafter.new_tree([first, 1, 2], SAMPLING) for first in range(10)]
        nodes = {tree: list(map(tree.root.descendant, paths)) for tree in trees}
        finish(drafter.score(nodes))
        return [node.top_k for some in nodes.values() for node in some], rows

    (bounded, few), (unbounded, many) = score(8), score(10_000)
    assert max(few) <= 8 < max(many)
    assert sum(few) == sum(many)
    assert bounded == unbounded
    assert None not in bounded
