"""How a worker spends its time when the planner sizes the drafts."""

from types import SimpleNamespace

import numpy as np
import pytest
from support.engines import count_rows, draft_model_of, drafter_of, essence, lockstep_llm

from foredraft import LLM, SamplingParams, Speculation
from foredraft._core.cache import CachePools
from foredraft._core.costs import CostModel
from foredraft._core.records import ROOT, Prices
from foredraft._drafters.ssd import ahead, wire
from foredraft._drafters.ssd.outcomes import CacheSizer
from foredraft._drafters.ssd.window import DraftWindow
from foredraft._drafters.state import TREE_BRANCHES
from foredraft._runtime import build

pytestmark = pytest.mark.usefixtures("simulated_clock")

PARAMS = SamplingParams(max_tokens=60, ignore_eos=True, temperature=0.5, seed=3, logprobs=1)
GAINS = [1 / rank for rank in range(1, 101)]


def window_of(row_seconds, seconds, second=1.0):
    """A pass takes 1 s, and each further row `row_seconds`. The clock stands still."""
    coefficients = np.zeros_like(CostModel.typical(1).coefficients)
    coefficients[[0, 3]] = 1, row_seconds
    window = DraftWindow(SimpleNamespace(cost=CostModel(coefficients)))
    window.now = lambda: 0.0
    window.open(seconds, second)
    return window


def test_passes_are_as_wide_as_rows_are_cheap():
    def rows(row_seconds):
        window = window_of(row_seconds, 100)
        window.rows_to_run(GAINS, [])
        window.open(100, 1.0)  # The last window ended with this much work left.
        return window.rows_to_run(GAINS, [])

    assert rows(0) == len(GAINS) > rows(0.03) > rows(0.3) >= 1


def test_the_last_pass_shrinks_to_end_in_time():
    assert 5 <= window_of(0.1, 2, second=100).rows_to_run(GAINS, []) <= 11


@pytest.mark.parametrize(("second", "goes_on"), [(0.1, True), (100, False)])
def test_a_pass_that_would_end_late_must_be_worth_the_delay(second, goes_on):
    window = window_of(0, 0.1, second)
    assert window.rows_to_run(GAINS, []) > 0
    assert bool(window.rows_to_run(GAINS, [])) == goes_on


@pytest.fixture(scope="module")
def expected(target):
    with LLM(target, speculation="off") as llm:
        return essence(llm.generate("hello", PARAMS)[0])


@pytest.fixture
def run(target, draft, expected, monkeypatch):
    """Checks the answer. Returns its statistics, the worker's messages, and its passes' rows."""

    def generate(second, model=draft, passes=None, **settings):
        prices = Prices(second, [0.01] * 48, 1)
        monkeypatch.setattr(build.AdaptivePlanner, "prices", lambda *arguments: prices)
        received, speculation = [], Speculation("ssd", backup="draft", **settings)
        link = {"passes": passes, "tamper": lambda message: received.append(message) or [message]}
        with lockstep_llm(target, draft=model, speculation=speculation, link=link) as llm:
            rows = count_rows(draft_model_of(llm).model)
            [completion] = llm.generate("hello", PARAMS)
            assert drafter_of(llm).status().outages == 0
        assert essence(completion) == expected
        return completion.stats, received, rows

    return generate


def entries(received):
    return [each.entries for each in received if isinstance(each, wire.Speculations)]


def test_drafts_are_as_deep_as_the_price_of_waiting_allows(run, target):
    def longest(second):
        _, received, _ = run(second, model=target, passes=0, shape="chain")
        return max(len(each.drafts[0].tokens) for each in received if isinstance(each, wire.Drafts))

    assert longest(1) > 5
    assert longest(1e6) == 1


@pytest.mark.parametrize(("second", "waits"), [(0.01, True), (1e6, False)])
def test_a_hit_waits_only_if_a_deeper_draft_is_worth_it(run, second, waits):
    stats, received, _ = run(second)
    asked = sum(isinstance(each, wire.Drafts) for each in received)
    assert stats.outcome_hits > 0
    assert (asked > stats.outcome_misses) == waits


@pytest.mark.parametrize("shape", ["auto", "chain"])
def test_spare_rows_go_to_lesser_choices_unless_chains_are_asked_for(run, shape):
    drafts = [draft for each in entries(run(150, shape=shape)[1]) for _, draft in each if draft]
    most_children = max(draft.parents.count(ROOT) for draft in drafts)
    assert most_children > TREE_BRANCHES if shape == "auto" else most_children == 1
    assert all(len(set(zip(d.parents, d.tokens, strict=True))) == len(d.tokens) for d in drafts)


def test_drafts_are_pushed_as_they_grow(run):
    sizes = {}
    for cache in run(150)[1]:
        for outcome, draft in getattr(cache, "entries", []):
            if draft:
                sizes.setdefault((cache.round, outcome), set()).add(len(draft.tokens))
    assert any(len(each) > 1 for each in sizes.values())


@pytest.mark.parametrize("fan_out", ["adaptive", "uniform"])
def test_a_given_number_of_outcomes_is_kept(run, fan_out):
    assert {len(each) for each in entries(run(150, outcomes=5, fan_out=fan_out)[1])} == {5}


def test_a_round_runs_no_more_nodes_than_the_cache_was_sized_for(run, monkeypatch):
    monkeypatch.setattr(ahead, "MOST_NODES", 6)
    assert 0 < max(map(len, entries(run(150)[1]))) <= 6 + CacheSizer.FEWEST


def test_a_pass_shrinks_to_the_free_log_rows_of_a_recurrent_model(run, monkeypatch):
    monkeypatch.setattr(CachePools, "limit_nodes", lambda self, count: min(count, 3))
    stats, _, rows = run(150)
    assert stats.outcome_hits > 0
    assert sorted(rows)[len(rows) // 2] == 3


def test_a_prediction_reaches_the_worker(target, draft):
    digits = SamplingParams(max_tokens=60, regex="[0-9]{99}", temperature=0.5, seed=3)
    speculation = Speculation("ssd", backup="draft", shape="chain")
    with lockstep_llm(target, draft=draft, speculation=speculation) as llm:
        [plain] = llm.generate("hello", digits)
        predicting = SamplingParams(**vars(digits) | {"prediction": plain.text})
        [predicted] = llm.generate("hello", predicting)
    assert essence(predicted) == essence(plain)
    assert predicted.stats.rounds < 0.7 * plain.stats.rounds
