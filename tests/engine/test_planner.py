"""The planner, on a simulated clock: a pass takes what a formula says."""

import random
from bisect import bisect_left
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.cases import long_except
from support.checkpoints import make_tokenizer, random_checkpoint
from support.engines import count_rows, draft_model_of, drafter_of, engine_of
from support.limits import native_gpu_limits

from foredraft import LLM, SamplingParams, Speculation
from foredraft._bench.compare import total
from foredraft._core.cost_priors import GPU_PRIOR
from foredraft._core.costs import CostEstimator, CostModel, ExpertRouting, PassShape
from foredraft._core.ema import Ema
from foredraft._core.records import Prices
from foredraft._drafters import draft_model
from foredraft._drafters.builder import FrontierNode
from foredraft._drafters.sit_out import SitOutRule
from foredraft._engine import loop
from foredraft._engine.planner import AdaptivePlanner, price
from foredraft._runtime import build

COST = CostModel.typical(0.05)
GRANITE = ExpertRouting(top_k=8, experts=32, share=0.7)


def roofline(free_rows, seconds=1.0):
    return lambda rows: seconds * max(1, rows / free_rows)


def gpu_roofline(ridge, seconds=1.0):
    """A pass is padded to the size of a CUDA graph, and the host does some work for each row."""
    buckets = [1, 2, 4, 8, 16, 32, 48, *range(64, 4096, 32)]
    padded = roofline(ridge, seconds)
    return lambda rows: padded(buckets[bisect_left(buckets, rows)]) + 0.001 * rows


def with_experts(share=0.7):
    """A pass of granite-3.1-1b-a400m, from the experts that its rows were measured to choose."""
    rows, further = [1, 2, 3, 4, 8, 16, 32, 128], [0, 0.55, 0.91, 1.16, 1.72, 2.16, 2.5, 3]
    return lambda count: 1 + share * np.interp(count, rows, further) + 0.04 * (count - 1)


@given(st.lists(st.integers(1, 9000), min_size=1, max_size=64), st.integers(0, 256))
def test_prices_are_positive_and_never_fall(lengths, prefill_rows):
    prices = price(COST, lengths, prefill_rows, 2, 10)
    assert prices.rows[0] > 0
    assert prices.rows == sorted(prices.rows)
    assert (len(prices.rows), len(prices.share)) == (10 * len(lengths), 10)


def test_a_rows_price_is_the_tokens_that_its_time_would_yield():
    prices = price(COST, [100], 0, 2.5, 20)
    seconds = [COST.seconds(PassShape(rows, 100, 100 * rows)) for rows in range(1, 22)]
    assert prices.rows == pytest.approx(np.diff(seconds) * 2.5 / seconds[0])
    assert prices.second == pytest.approx(2.5 / seconds[0])


def test_rows_cost_more_in_a_batch_beside_prefill_and_at_long_contexts():
    def first_row(lengths, prefill_rows=0):
        return price(COST, lengths, prefill_rows, 1, 4).rows[0]

    assert first_row([100]) < min(first_row([100] * 8), first_row([100], 256), first_row([8000]))


def test_time_is_priced_for_the_batch_that_prefill_will_make():
    alone, joined = (price(COST, [100], 32, 1, 4, count) for count in (0, 15))
    assert joined.second == pytest.approx(price(COST, [100] * 16, 0, 1, 4).second)
    assert joined.rows == pytest.approx(np.array(alone.rows) * joined.second / alone.second)
    assert joined.sequences == 1


@pytest.mark.parametrize("free_rows", [2, 6, 16])
def test_the_estimate_finds_the_knee_through_drift_noise_and_stalls(free_rows):
    rng, estimator, truth, level = random.Random(0), CostEstimator(1), roofline(free_rows), 0.0
    for _ in range(400):
        level = 0.98 * level + rng.gauss(0, 0.03)
        rows, stall = rng.randint(1, 24), 20 if rng.random() < 0.02 else 1
        seconds = 0.01 * truth(rows) * stall * np.exp(level + rng.gauss(0, 0.05))
        estimator.observe(PassShape(rows, 50, 50 * rows), seconds)
    ratios = [
        estimator.cost.seconds(PassShape(r, 50, 50 * r)) / truth(r) for r in (1, 3, 6, 12, 24)
    ]
    assert max(ratios) < 1.3 * min(ratios)


@pytest.mark.parametrize("seed", range(10))
def test_no_timings_make_the_estimate_senseless(seed):
    rng, estimator = random.Random(seed), CostEstimator(1)
    for _ in range(200):
        rows, context = rng.choice([1, 5, 4000]), rng.choice([1, 10**6])
        estimator.observe(PassShape(rows, context, rows * context), rng.choice([0, 1e-4, 0.1, 1e5]))
        assert np.all((estimator.cost.coefficients > 0) & (estimator.cost.coefficients < 1e12))


def test_the_estimate_follows_a_machine_that_becomes_busy():
    estimator, load = CostEstimator(1), PassShape(4, 50, 200)
    for seconds in [0.05] * 100 + [0.2] * 5:
        estimator.observe(load, seconds)
    assert estimator.cost.seconds(load) == pytest.approx(0.2, rel=0.1)


@pytest.mark.parametrize("first_pass_delay", [1, 30])
def test_plain_decoding_leaves_the_first_rows_cheap(first_pass_delay):
    rng, planner, prefill = random.Random(0), AdaptivePlanner(4), PassShape(40, 40, 800)
    planner.observe_pass(prefill, first_pass_delay * COST.seconds(prefill))
    for step in range(1, 5000):
        load = PassShape(1, 100, 100) if step % 2000 else prefill
        planner.observe_pass(load, COST.seconds(load) * np.exp(rng.gauss(0, 0.05)))
    assert max(planner.prices([100], 0).rows) < 0.2


@pytest.mark.parametrize("count", [1, 3])
def test_with_experts_the_first_row_costs_the_most(count):
    cost = CostModel.typical(0.05, GRANITE)
    prices = price(cost, [100] * count, 0, 1, 4)
    rows = range(count, 5 * count + 1)
    seconds = [cost.seconds(PassShape(each, 100 * count, 100 * each, count)) for each in rows]
    assert prices.rows == pytest.approx(np.diff(seconds) * count / seconds[0])
    assert prices.rows[0] > prices.rows[1] > 0
    assert 0.3 < prices.rows[0] < 0.45


def test_rows_of_different_sequences_share_fewer_experts():
    assert GRANITE.further_experts(1, 1) == 0
    assert GRANITE.further_experts(2, 2) == pytest.approx(24 / 32)
    assert GRANITE.further_experts(2, 1) < 0.6
    assert GRANITE.further_experts(10**4, 1) == pytest.approx(3)


def second_row(planner):
    """The time that it adds, relative to a pass of one row."""
    cost = planner._passes.cost
    return cost.seconds(PassShape(2, 100, 200)) / cost.seconds(PassShape(1, 100, 100)) - 1


@pytest.mark.parametrize("first_pass_delay", [0.3, 1, 5])
def test_plain_decoding_leaves_the_price_of_new_experts_sensible(first_pass_delay):
    rng, planner, truth = random.Random(0), AdaptivePlanner(4, GRANITE), with_experts()
    planner.observe_pass(PassShape(200, 200, 20_000), first_pass_delay * truth(200))
    for _ in range(1000):
        planner.observe_pass(PassShape(1, 100, 100), np.exp(rng.gauss(0, 0.05)))
        assert 0.28 < second_row(planner) < 0.5


@pytest.mark.parametrize("share", [0.1, 1.3])
def test_the_cost_of_new_experts_is_learnt_from_rare_drafts(share):
    rng, planner, truth = random.Random(0), AdaptivePlanner(4, GRANITE), with_experts(share)
    for step in range(1, 1000):
        rows = 1 if step % 50 else rng.randint(2, 4)
        seconds = truth(rows) * np.exp(rng.gauss(0, 0.05))
        planner.observe_pass(PassShape(rows, 100, 100 * rows), seconds)
    assert second_row(planner) == pytest.approx(truth(2) - 1, abs=0.08)


class Rig:
    """An engine whose two models tick a clock, and nothing else does.

    Its requests repeat, so it needs the prefix cache off, or it would draft from earlier answers.
    """

    def __init__(self, monkeypatch, llm, target_seconds, draft_seconds):
        self.llm, self.now, self.draft_passes, self.garbled = llm, 0.0, 0, False
        for module in (loop, draft_model):
            monkeypatch.setattr(module, "perf_counter", lambda: self.now)
        engine = engine_of(llm)
        self._time(engine.model, target_seconds, is_draft=False)
        if hasattr(engine.drafter.inner, "sources") and engine.drafter.inner.sources.model:
            self._time(draft_model_of(llm).model, draft_seconds, is_draft=True)

    def _time(self, model, seconds, is_draft):
        run = model.run

        def timed(batch):
            self.now += seconds(sum(len(segment.tokens) for segment in batch))
            self.draft_passes += is_draft
            logits = run(batch)
            if is_draft and self.garbled:
                logits.rows *= -5
            return logits

        model.run = timed

    def generate(self, requests=1, tokens=400, temperature=0.7):
        params = [
            SamplingParams(temperature=temperature, seed=seed, max_tokens=tokens, ignore_eos=True)
            for seed in range(requests)
        ]
        began, self.draft_passes = self.now, 0
        self.stats = total([c.stats for c in self.llm.generate(["hello"] * requests, params)])
        return requests * tokens / (self.now - began)


@pytest.fixture
def rig(target, draft, monkeypatch):
    def make(free_rows=8, draft_share=0.08, draft=draft, **options):
        llm = LLM(target, draft=draft, threads=1, prefix_cache_tokens=0, **options)
        return Rig(monkeypatch, llm, roofline(free_rows), roofline(free_rows, draft_share))

    return make


@pytest.fixture
def experts_rig(target, monkeypatch):
    """The target is priced, and takes its time, as if it had Granite's experts."""

    def make(draft=None, draft_share=0.3, **options):
        def routing(checkpoint, placement):
            return GRANITE if checkpoint.location == target else None

        monkeypatch.setattr(build, "expert_routing", routing)
        llm = LLM(target, draft=draft, threads=1, prefix_cache_tokens=0, **options)
        return Rig(monkeypatch, llm, with_experts(), roofline(8, draft_share))

    return make


@pytest.mark.parametrize("free_rows", long_except([3, 5, 8, 24], 5))
@pytest.mark.parametrize("draft_share", [0.03, 0.15])
def test_auto_keeps_up_with_the_best_fixed_setting(rig, free_rows, draft_share):
    fixed = [
        rig(free_rows, draft_share, speculation=Speculation(method, draft_tokens=size)).generate()
        for method, size in [("chain", 2), ("chain", 4), ("tree", 2), ("tree", 7), ("tree", 23)]
    ]
    assert rig(free_rows, draft_share).generate() > 0.95 * max(fixed) > 1


@pytest.fixture
def gpu_rig(target, draft, monkeypatch):
    def make(ridge, **options):
        with native_gpu_limits():
            llm = LLM(target, draft=draft, threads=1, prefix_cache_tokens=0, **options)
        return Rig(monkeypatch, llm, gpu_roofline(ridge), gpu_roofline(ridge, 0.08))

    return make


@pytest.mark.parametrize(
    ("ridge", "requests", "sizes"), [(64, 1, (15, 31, 47)), (64, 8, (3, 7)), (200, 8, (7, 15))]
)
def test_on_a_gpu_the_first_drafts_are_large_and_keep_up_with_the_best_fixed_size(
    gpu_rig, ridge, requests, sizes
):
    tokens = 100 if requests == 1 else 30
    fixed = [
        gpu_rig(ridge, speculation=Speculation("tree", draft_tokens=size)).generate(
            requests, tokens
        )
        for size in sizes
    ]
    engine = gpu_rig(ridge)
    rows = count_rows(engine_of(engine.llm).model)
    assert engine.generate(requests, tokens) > 0.95 * max(fixed) > requests
    assert min(rows[1:4]) >= 24


def test_on_a_gpu_with_few_free_rows_drafts_soon_shrink(gpu_rig):
    plain, engine = gpu_rig(8, speculation="off").generate(8, tokens=30), gpu_rig(8)
    engine.generate(8, tokens=30)
    assert engine.generate(8, tokens=30) > 0.9 * plain


@pytest.mark.parametrize("ridge", [64, 256])
def test_on_a_gpu_long_prefill_chunks_leave_a_drafts_rows_cheap(ridge):
    rng, planner, truth = (
        random.Random(0),
        AdaptivePlanner(48, prior=GPU_PRIOR),
        gpu_roofline(ridge),
    )
    for chunk in range(16):
        keys = 2048 * (chunk + 1)
        pairs = 2048 * (keys - 1024)
        seconds = (truth(2048) + 1e-6 * pairs) * np.exp(rng.gauss(0, 0.05))
        planner.observe_pass(PassShape(2048, keys, pairs), seconds)
    for _ in range(3):
        planner.observe_pass(PassShape(1, 500, 500), truth(1))
    assert planner.prices([500], 0).rows[15] < 0.03


def test_drafts_grow_where_rows_are_free(rig):
    sizes = []
    for free_rows in (2, 8, 32):
        (each := rig(free_rows)).generate()
        sizes.append(each.stats.drafted / each.stats.rounds)
    assert 2 * sizes[0] < sizes[1] < sizes[2] / 1.5


@pytest.mark.parametrize("requests", [1, 16])
@pytest.mark.parametrize("fault", ["unrelated draft", "slow draft", "no spare rows"])
def test_auto_is_never_much_slower_than_plain_decoding(rig, tmp_path, fault, requests):
    options = {
        "unrelated draft": {"draft": random_checkpoint(tmp_path, seed=99)},
        "slow draft": {"draft_share": 1.0},
        "no spare rows": {"free_rows": 1},
    }[fault]
    plain = rig(**options | {"draft": None}, speculation="off").generate(requests)
    assert rig(**options).generate(requests) > 0.95 * plain


def test_in_a_batch_with_no_spare_rows_the_draft_model_reads_few_prompts(rig):
    engine, rng = rig(free_rows=3), random.Random(0)
    prompts = [rng.choices(range(40, 120), k=100) for _ in range(16)]
    params = SamplingParams(temperature=0.7, seed=0, max_tokens=60, ignore_eos=True)
    engine.generate(16, tokens=20)
    rows = count_rows(draft_model_of(engine.llm).model)
    engine.llm.generate(prompts, params)
    assert sum(rows) <= 400


def test_in_a_batch_with_spare_rows_the_draft_model_reads_every_prompt(rig):
    engine, rng = rig(free_rows=16, draft_share=0.05), random.Random(0)
    prompts = [rng.choices(range(40, 120), k=400) for _ in range(4)]
    engine.generate(tokens=150)
    rows = count_rows(draft_model_of(engine.llm).model)
    engine.llm.generate(prompts, SamplingParams(max_tokens=20, ignore_eos=True))
    assert sum(rows) >= 4 * 400


def test_a_backlog_is_charged_once_for_all_of_its_sequences_nodes():
    model = Mock(cost=CostModel.typical(0.005), levels_per_pass=1)
    state = Mock(num_entries=0, backlog=128)

    def is_read(gains):
        rule = SitOutRule(model, Ema(0.7, weight=8, memory=60), "shared-noise")
        frontier = [FrontierNode(state, (token,), gain) for token, gain in enumerate(gains)]
        return bool(rule.choose(Prices(40, [0.02] * 8, 1), {state: 20}, frontier))

    assert is_read([0.3] * 6)
    assert not is_read([0.3])


@pytest.mark.parametrize("source", ["lookup", "costly model", "another tokenizer"])
def test_with_experts_auto_loses_little_where_drafts_cannot_pay(
    experts_rig, draft, tmp_path, source
):
    foreign = random_checkpoint(tmp_path, noise=0.2)
    make_tokenizer([("a", "b"), ("c", "d")]).save(str(foreign / "tokenizer.json"))
    model = {"lookup": None, "costly model": draft, "another tokenizer": foreign}[source]
    plain = experts_rig(speculation="off").generate(temperature=1.3)
    assert experts_rig(model).generate(temperature=1.3) > 0.97 * plain


def test_with_experts_auto_keeps_up_with_the_best_fixed_setting(experts_rig, draft):
    fixed = [
        experts_rig(draft, 0.05, speculation=Speculation("chain", draft_tokens=size)).generate()
        for size in (1, 3, 7)
    ]
    assert experts_rig(draft, 0.05).generate() > max(fixed) > 1


def test_a_costly_draft_model_comes_back_within_one_answer(rig):
    engine = rig(draft_share=0.2)
    drafter = drafter_of(engine.llm)
    drafter.sources.agreement.value = 0
    engine.generate(tokens=1000)
    assert drafter.sources.agreement.value > 0.3
    assert engine.draft_passes > 100


def test_a_draft_model_is_dropped_and_taken_up_again(rig):
    engine = rig()
    before = engine.generate()
    engine.garbled = True
    engine.generate()
    engine.generate()
    assert engine.draft_passes < engine.stats.rounds / 4
    engine.garbled = False
    engine.generate()
    assert engine.generate() > 0.9 * before > 1.2


@pytest.mark.parametrize("seed", [0, 99])
def test_a_draft_with_another_tokenizer_is_kept_only_if_it_pays(rig, tmp_path, seed):
    folder = random_checkpoint(tmp_path, seed=seed)
    make_tokenizer([("a", "b"), ("c", "d")]).save(str(folder / "tokenizer.json"))
    engine = rig(draft=folder, draft_share=0.1)
    engine.generate()
    assert engine.generate() > (0.95 if seed else 1.2)
    assert (engine.draft_passes < engine.stats.rounds / 4) == bool(seed)


def test_a_pass_is_priced_by_its_own_rows_however_many_prompts_are_admitted(target):
    with LLM(target, speculation="lookup") as llm:
        engine, priced, run = engine_of(llm), [], []
        prices, forward = engine.planner.prices, engine.model.run
        engine.planner.prices = lambda *shape: priced.append(shape) or prices(*shape)
        engine.model.run = lambda batch: run.append(batch) or forward(batch)
        prompts = [[5] * 256, *([6 + index] * 8 for index in range(63))]
        llm.generate(prompts, SamplingParams(max_tokens=2, ignore_eos=True))
    # In the second pass the first prompt decodes, beside 33 rows of five of the others.
    assert [len(segment.tokens) for segment in run[1]] == [1, 8, 8, 8, 8, 1]
    assert priced[1:3] == [([257] + [8] * 63, 0), ([257], 33, 63)]
