"""Which tokens get rows, and which get a draft pass, with scripted candidates."""

import itertools
import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from foredraft._core.records import ROOT, Draft
from foredraft._drafters.builder import FrontierNode, TreeBuilder, worth_a_pass
from foredraft._drafters.calibration import Candidate
from foredraft._drafters.ssd import wire
from foredraft._drafters.state import TreeConfig


class Script:
    """A cursor whose candidates are chances[path], as tokens 0, 1 and so on."""

    def __init__(self, chances, path=()):
        self.chances, self.path = chances, path

    def child(self, token):
        return Script(self.chances, (*self.path, token))

    def candidates(self, config, depth):
        return [Candidate(*pair) for pair in enumerate(self.chances.get(self.path, ()))]


def drafts(scripts, budgets, prices, rule="shared-noise"):
    roots = [Script(script) for script in scripts]
    return TreeBuilder(roots, budgets, prices, TreeConfig(rule)).drafts


def test_a_sibling_beats_a_less_likely_grandchild():
    script = {(): [0.6, 0.3], (0,): [0.9], (0, 0): [0.4]}
    assert drafts([script], [9], [0.1, 0.1, 0.1, 0.25]) == [Draft((0, 0, 1), (ROOT, 0, ROOT))]


def test_rows_go_to_the_sequence_that_is_surest_within_its_budget():
    sure, doubtful = ({(0,) * depth: [chance] for depth in range(9)} for chance in (0.95, 0.5))
    for budget, sizes in ((9, [0, 4]), (3, [1, 3])):
        assert [len(d.tokens) for d in drafts([doubtful, sure], [9, budget], [0.1] * 4)] == sizes


@pytest.mark.parametrize("order", [sorted, list, lambda prices: sorted(prices, reverse=True)])
@given(st.randoms(use_true_random=False))
def test_no_other_tree_has_more_surplus(order, rng):
    script = {path: [rng.random() / 2, rng.random() / 2] for path in [(), (0,), (1,)]}
    prices = order(rng.random() / 4 for _ in range(6))

    def surplus(paths):
        chances = [math.prod(script[p[:k]][p[k]] for k in range(len(p))) for p in paths]
        return sum(chances) - sum(prices[: len(paths)])

    nodes = [(*path, token) for path in script for token in (0, 1)]
    trees = [
        paths
        for size in range(7)
        for paths in itertools.combinations(nodes, size)
        if all(len(path) == 1 or path[:-1] in paths for path in paths)
    ]
    [draft] = drafts([script], [6], prices)
    grown = [tuple(draft.path_to(node)) for node in range(len(draft.tokens))]
    assert surplus(grown) >= max(map(surplus, trees)) - 1e-12


FALLING = [0.5, 0.3, 0.2, 0.1]


def chain(*chances):
    return {(0,) * depth: [chance] for depth, chance in enumerate(chances)}


@pytest.mark.parametrize(("later", "size"), [(0.95, 4), (0.7, 0)])
def test_a_row_that_loses_is_taken_only_if_later_rows_pay_for_it(later, size):
    [draft] = drafts([chain(0.4, later, later, later)], [9], FALLING)
    assert len(draft.tokens) == size


def test_sequences_share_the_cost_of_the_first_rows():
    assert [len(each.tokens) for each in drafts([chain(0.38)], [9], FALLING)] == [0]
    assert [len(each.tokens) for each in drafts([chain(0.38)] * 3, [9] * 3, FALLING)] == [1, 1, 1]


@pytest.mark.parametrize(("first", "is_drafted"), [(0.4, False), (0.51, True)])
def test_under_the_ratio_rule_what_follows_a_token_does_not_decide_its_row(first, is_drafted):
    for later in (0.01, 0.99):
        [draft] = drafts([chain(first, later, later, later)], [9], FALLING, "ratio")
        assert bool(draft.tokens) == is_drafted


@given(st.lists(st.floats(0, 2), max_size=8), st.lists(st.floats(0.7, 0.999), max_size=8))
def test_a_worker_drafts_the_same_from_capped_prices(prices, chances):
    script, capped = chain(*chances), wire.capped_prices(prices)
    assert max(capped, default=0) <= 1

    def surplus(known_prices):
        [draft] = drafts([script], [9], known_prices)
        size = len(draft.tokens)
        return sum(math.prod(chances[: row + 1]) - prices[row] for row in range(size))

    assert surplus(capped) == pytest.approx(surplus(prices), abs=1e-9)


class ModelScript(Script):
    """A Script of a draft model, which has run on every path that has chances."""

    def __init__(self, chances, agreement, path=()):
        super().__init__(chances, path)
        self.agreement = agreement
        model = SimpleNamespace(needs_pass=lambda path: path not in chances)
        sources = SimpleNamespace(agreement=SimpleNamespace(value=agreement))
        self.state = SimpleNamespace(model=model, sources=sources)

    def child(self, token):
        return ModelScript(self.chances, self.agreement, (*self.path, token))


@pytest.mark.parametrize(
    ("agreement", "rule", "paths"),
    [(0.9, "shared-noise", [(0,)]), (0.3, "shared-noise", []), (0.9, "ratio", [])],
)
def test_the_model_runs_past_a_losing_row_if_it_is_often_right(agreement, rule, paths):
    builder = TreeBuilder([ModelScript(chain(0.45), agreement)], [9], FALLING, TreeConfig(rule))
    assert builder.drafts == [Draft()]
    assert [node.path for node in builder.frontier() if node.gain > 0] == paths


def test_a_pass_needs_nodes_that_pay_for_their_rows_and_the_pass():
    nodes = [FrontierNode(None, None, gain) for gain in (0.3, 0.05, 0.2)]
    assert worth_a_pass(nodes, pass_price=0.29, row_price=0.1) == [nodes[0], nodes[2]]
    assert worth_a_pass(nodes, pass_price=0.31, row_price=0.1) == []
