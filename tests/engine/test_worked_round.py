"""The numbers of the round that docs/architecture.md works through."""

import pytest
from support.checkpoints import EOS, ids, reciting_checkpoint
from support.engines import engine_of, scripted_llm

from foredraft import SamplingParams, Speculation
from foredraft._core.costs import CostModel
from foredraft._core.records import ROOT, Draft
from foredraft._drafters.builder import TreeBuilder
from foredraft._drafters.calibration import Candidate
from foredraft._drafters.state import TreeConfig
from foredraft._engine.planner import price

SKY, IS, BLUE, BECAUSE, OF, THE, STOP, A, IT = ids("sibcot.aI")
CANDIDATES = {
    (): {BLUE: 0.7, A: 0.15},
    (BLUE,): {BECAUSE: 0.6, STOP: 0.25},
    (BLUE, BECAUSE): {OF: 0.5, THE: 0.3},
}
DRAFT = Draft((BLUE, BECAUSE, OF, STOP, A), (ROOT, 0, 1, 0, ROOT))
PRICES = price(CostModel.typical(0.05), [40], 0, speed_up=2, longest_draft=48)


class Cursor:
    def __init__(self, path=()):
        self.path = path

    def child(self, token):
        return Cursor((*self.path, token))

    def candidates(self, config, depth):
        return [Candidate(*pair) for pair in CANDIDATES.get(self.path, {}).items()]


def test_the_prices():
    assert PRICES.second == pytest.approx(40, abs=0.5)
    assert PRICES.rows[:6] == pytest.approx([0.017, 0.029, 0.037, 0.063, 0.082, 0.132], abs=5e-4)


def test_the_tree():
    assert TreeBuilder([Cursor()], [48], PRICES.rows, TreeConfig()).drafts == [DRAFT]


def test_the_rows_and_the_cache_entries(tmp_path):
    reciter = reciting_checkpoint(tmp_path, [SKY, IS, BLUE, STOP, IT, EOS])

    def draft_for(request):
        return DRAFT if len(request.tokens) == 40 else Draft()

    with scripted_llm(reciter, draft_for, speculation=Speculation(draft_tokens=5)) as llm:
        model, segments, moves = engine_of(llm).model, [], []
        run, move = model.run, model.move
        model.run = lambda batch: segments.append(batch[0]) or run(batch)
        model.move = lambda pages, some, _: moves.extend(some) or move(pages, some)
        [answer] = llm.generate([[SKY] * 39], SamplingParams(max_tokens=20))
    _, verified, following = segments
    assert verified[1:5] == (39, [IS, *DRAFT.tokens], [39, 40, 41, 40, 39], 6)
    assert moves == [(43, 41)]
    assert (following.start, following.tokens) == (42, [IT])
    assert answer.token_ids == [IS, BLUE, STOP, IT, EOS]
