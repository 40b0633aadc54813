"""A rollout runs nodes by rank, and leaves the tree as step-by-step scoring would."""

import math
import random
from itertools import product
from unittest import mock

import pytest
import torch
from msgspec.structs import replace
from support.backends import PLACES
from support.engines import holds_no_pages, load_model

from foredraft._core.costs import CostModel, PassShape
from foredraft._core.limits import GPU_LIMITS
from foredraft._core.records import (
    DraftRequest,
    Prices,
    SampleRequest,
    Sampling,
    TopK,
    Verification,
)
from foredraft._drafters import draft_model, rollout
from foredraft._drafters.builder import FrontierNode
from foredraft._drafters.draft_model import DraftModel
from foredraft._drafters.guard import GuardedDrafter
from foredraft._drafters.local import LocalDrafter
from foredraft._drafters.rollout_plan import RolloutPlanner
from foredraft._drafters.sources.base import RankedPath, SequenceInfo, finish
from foredraft._drafters.sources.model import DraftModelSource
from foredraft._drafters.state import SourceSet, TreeConfig
from foredraft._drafters.vocabulary import TrimmedVocabulary

TEXT = random.Random(0).choices(range(3, 90), k=60)
SAMPLING = Sampling(
    vocabulary=90, prompt_length=50, seed=1, temperature=0.7, top_p=0.95, frequency_penalty=0.5
)
RANKS = [RankedPath((), ranks) for depth in range(4) for ranks in product((0, 1), repeat=depth)]


def source_of(folder, **options):
    model = load_model(folder, place=PLACES["torch"], **options)
    return DraftModelSource(DraftModel(model, limits=GPU_LIMITS))


def drafter_of(source):
    return LocalDrafter(SourceSet(source, model_free=False), TreeConfig(branches=4))


def scored_paths(node, path=()):
    if node.is_scored:
        yield path
        for token, child in node.children.items():
            yield from scored_paths(child, (*path, token))


def assert_scored_as_by_steps(source, state):
    """Returns the paths that were compared."""
    paths = list(scored_paths(state.tree.root))
    fresh = source.start(state.tree.tokens, SequenceInfo(state.tree.sampling))
    finish(source.run({fresh: paths}))
    for path in paths:
        actual, expected = (each.node(path).top_k for each in (state, fresh))
        assert actual.tokens[:4] == expected.tokens[:4]
        assert actual.scores == pytest.approx(expected.scores, abs=2e-3)
    fresh.free()
    return paths


@pytest.mark.parametrize("family", ["llama3", "gemma3", "qwen3_5"])
def test_its_nodes_have_the_top_k_of_steps_even_after_duplicates_and_a_commit(families, family):
    source = source_of(families / family)
    state, other = (source.start(text, SequenceInfo(SAMPLING)) for text in (TEXT, TEXT[:3]))
    probe = source.start(TEXT, SequenceInfo(SAMPLING))
    finish(source.run({probe: [()]}))
    best = probe.node(()).top_k.tokens[0]
    # The model's first choice is also a known path, so the nodes below it are run twice.
    known = [RankedPath((best,)), RankedPath((best,), (0,))]
    source.roll_out({other: RANKS, state: [*RANKS, *known]})
    assert state.num_entries == len(TEXT) + len(RANKS) - 1 + len(known)
    for each in (state, other):
        assert len(assert_scored_as_by_steps(source, each)) == len(RANKS)

    state.commit([best])
    kept = assert_scored_as_by_steps(source, state)
    assert state.num_entries == len(TEXT) + len(kept) == len(TEXT) + 7
    leaf = max(kept, key=len)
    start = (*leaf, state.node(leaf).top_k.tokens[0])
    source.roll_out({state: [RankedPath(start), RankedPath(start, (1,))]})
    assert len(assert_scored_as_by_steps(source, state)) == len(kept) + 2
    for each in (state, other, probe):
        each.free()
    assert holds_no_pages(source.model)


def test_ranks_that_turn_out_masked_are_dropped(draft):
    source = source_of(draft)
    only_seven = replace(SAMPLING, bias=tuple((t, -math.inf) for t in range(90) if t != 7))
    state = source.start(TEXT, SequenceInfo(only_seven))
    source.roll_out({state: RANKS})
    assert assert_scored_as_by_steps(source, state) == [(7,) * depth for depth in range(4)]


def test_logits_that_are_not_finite_give_valid_tokens_and_no_draft(draft):
    source, given = source_of(draft), []
    model, run = source.model.model, source.model.model.run

    def damaged(batch, tokens=None):
        given.extend([] if tokens is None else tokens.tolist())
        logits = run(batch, tokens)
        logits.rows = torch.full_like(logits.rows, math.nan)
        return logits

    model.run = damaged
    [tree] = drafter_of(source).propose([DraftRequest(0, TEXT, SAMPLING, 6)], Prices.fixed(6))
    assert tree.tokens == ()
    assert 0 <= min(given) <= max(given) < model.vocabulary


def test_a_full_cache_shortens_the_rollout(draft):
    source = source_of(draft, cache_tokens=64)
    drafter = drafter_of(source)
    requests = [DraftRequest(0, TEXT[:57], SAMPLING, 30), DraftRequest(1, [6], SAMPLING, 30)]
    first, second = drafter.propose(requests, Prices.fixed(30, 2))
    assert 4 < len(first.tokens) < 30
    assert second.tokens == ()
    for number in (0, 1):
        drafter.release(number)
    assert holds_no_pages(source.model)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_pass_that_raises_leaves_no_pages(families, family):
    source = source_of(families / family)
    run = source.model.model.run
    passes = iter([run, run, mock.Mock(side_effect=MemoryError)])
    source.model.model.run = lambda *arguments: next(passes)(*arguments)
    drafter = GuardedDrafter(drafter_of(source))
    [tree] = drafter.propose([DraftRequest(0, TEXT, SAMPLING, 8)], Prices.fixed(8))
    assert (tree.tokens, drafter.status().outages) == ((), 1)
    assert holds_no_pages(source.model)


def test_the_cost_of_one_pass_is_learned_from_whole_rollouts(draft):
    source, clock = source_of(draft), mock.Mock(return_value=0.0)
    run = source.model.model.run

    def timed(*arguments):
        clock.return_value += 0.002
        return run(*arguments)

    source.model.model.run = timed
    with (
        mock.patch.object(rollout, "perf_counter", clock),
        mock.patch.object(draft_model, "perf_counter", clock),
    ):
        for count in (3, 15, 7):
            source.roll_out({source.start(TEXT[:2], SequenceInfo(SAMPLING)): RANKS[:count]})
    assert source.cost.seconds(PassShape(3, 10, 30)) == pytest.approx(0.002, rel=0.05)


def test_a_draft_reads_a_whole_chunk_of_a_gpus_prefill(families):
    """Its own windows have room for shorter chunks only."""
    source = source_of(families / "gemma3", cache_tokens=1024)
    state = source.start(TEXT * 12, SequenceInfo(SAMPLING))
    assert source.model.pools.prefill_rows <= 1024 < source.model.longest_backlog
    assert state.backlog == len(TEXT) * 12


def planned(prices, pass_seconds=0.0, branches=4, rates=(0.7, 0.12, 0.05, 0.02), starts=None):
    state = mock.Mock(num_entries=100, backlog=1)
    cost = CostModel.typical(pass_seconds, prior=GPU_LIMITS.cost_prior)
    first = [FrontierNode(state, path, 1, chance) for path, chance in (starts or {(): 1}).items()]
    planner = RolloutPlanner(rates, prices, TreeConfig(branches=branches), cost)
    return planner.plan(first, {state: len(prices.rows)}, 255)[state]


def depth_of(paths):
    return max(len(path.ranks) for path in paths)


def test_a_chain_of_fixed_size_is_rolled_out_whole_however_unlikely():
    paths = planned(Prices.fixed(64), branches=1, rates=[0.01])
    assert paths == [RankedPath((), (0,) * depth) for depth in range(64)]


def test_a_rollout_shrinks_as_passes_and_rows_cost_more_and_as_the_model_errs():
    cheap_rows, costly_rows = (Prices(3.0, [price] * 48, 1) for price in (0.005, 0.2))
    depths = [depth_of(planned(cheap_rows, seconds)) for seconds in (0.01, 0.15, 1)]
    assert depths[0] > depths[1] > depths[2] == 0
    assert len(planned(costly_rows, 0.01)) < len(planned(cheap_rows, 0.01)) / 3
    assert depth_of(planned(cheap_rows, 0.15, rates=(0.3, 0.1, 0.05, 0.02))) < depths[1]


def test_a_rollout_goes_on_from_the_end_of_a_likely_quotation():
    paths = planned(Prices(3.0, [0.05] * 16, 1), 0.05, starts={(): 1, (8,): 0.99, (8, 9): 0.98})
    assert {path.tokens for path in paths if path.ranks} == {(8, 9)}


@pytest.mark.parametrize("is_freed", [False, True])
def test_late_runners_up_join_a_round_later_unless_their_request_was_private(is_freed):
    held, tree = TrimmedVocabulary(mock.Mock(vocabulary=100), 4, is_late=True), mock.Mock()
    tree.is_freed = False
    held.forget_after(tree)

    def observe(token):
        logits = mock.Mock(queue_top_k=lambda *_, noisy: lambda: [TopK([token], [0.0], 1)])
        held.add_runners_up([Verification(0, None, [SampleRequest(0, SAMPLING, 0)], [])], logits)

    observe(50)
    assert 50 not in held
    tree.is_freed = is_freed
    held.apply()
    observe(60)
    assert (50 in held, 60 in held) == (not is_freed, False)
