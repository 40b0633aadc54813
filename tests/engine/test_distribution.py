"""Whole short sequences from the real engine, against the enumerated distribution."""

import itertools
from collections import Counter
from functools import partial
from random import Random

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare
from support.backends import running, ways
from support.cases import long_except
from support.checkpoints import random_checkpoint
from support.engines import assert_accepted_and_rejected, load_model, lockstep_llm

from foredraft import SamplingParams, Speculation
from foredraft._core.records import Proposal, Segment
from foredraft._drafters import local
from foredraft._drafters.sources import model as model_source
from foredraft._drafters.sources import proposals
from foredraft._drafters.ssd import client
from foredraft._engine import acceptance, sequence

pytestmark = pytest.mark.usefixtures("simulated_clock")

SIZE, LENGTH, SAMPLES, TEMPERATURE = 3, 5, 3000, 3.0
PROMPT = [0, 1, 2, 0]


@pytest.fixture(autouse=True)
def no_clock(monkeypatch):
    """The choice of backup follows the clock, and a seeded test must not."""
    monkeypatch.setattr(client, "perf_counter", partial(next, itertools.count(1, 0.001)))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two unrelated models, so that the draft disagrees strongly."""
    return [
        random_checkpoint(tmp_path_factory.mktemp("tiny"), seed=seed, vocab_size=SIZE)
        for seed in (3, 4)
    ]


def enumerated(folder, top_k):
    model, chances = load_model(folder), {}
    for text in itertools.product(range(SIZE), repeat=LENGTH):
        rows = model.run([Segment([0], 0, [*PROMPT, *text[:-1]], num_logits=LENGTH)]).rows
        scores = np.where(rows < np.sort(rows)[:, [-top_k]], -np.inf, rows.astype(np.float64))
        chances[text] = softmax(scores / TEMPERATURE, axis=1)[range(LENGTH), text].prod()
    return chances


def sample(pair, speculation, top_k=SIZE, **options):
    """The completions, and the p-value of their fit."""
    params = [
        SamplingParams(
            temperature=TEMPERATURE, top_k=top_k, seed=seed, max_tokens=LENGTH, ignore_eos=True
        )
        for seed in range(SAMPLES)
    ]
    options = {"threads": 1} | options  # A second thread would only spin, with models this small.
    with lockstep_llm(pair[0], draft=pair[1], speculation=speculation, **options) as llm:
        completions = llm.generate([PROMPT] * SAMPLES, params)
    counts, chances = Counter(tuple(c.token_ids) for c in completions), enumerated(pair[0], top_k)
    assert all(chances[text] > 0 for text in counts)
    cells = [(counts[text], chance * SAMPLES) for text, chance in chances.items() if chance]
    common, rare = [c for c in cells if c[1] >= 5], [c for c in cells if c[1] < 5]
    observed, expected = np.array([*common, np.sum(rare, axis=0)] if rare else common).T
    return completions, chisquare(observed, expected).pvalue


def test_plain_sampling_has_the_targets_distribution(pair):
    assert sample(pair, "off")[1] > 1e-4


@pytest.mark.parametrize("rule", ["shared-noise", "ratio"])
@pytest.mark.parametrize(
    ("method", "draft_tokens", "top_k"),
    [
        ("chain", 2, SIZE),
        ("chain", None, SIZE),
        ("chain", 3, 2),
        ("lookup", None, SIZE),
        ("auto", None, SIZE),
    ],
)
def test_speculation_keeps_the_distribution(pair, rule, method, draft_tokens, top_k):
    speculation = Speculation(method, draft_tokens=draft_tokens, acceptance=rule)
    completions, fit = sample(pair, speculation, top_k)
    assert fit > 1e-4
    assert_accepted_and_rejected(completions)


SSD_CASES = [
    ({"backup": "auto", "draft_tokens": None}, None),
    ({"backup": "draft"}, None),
    ({"backup": "lookup"}, None),
    ({"backup": "draft"}, 1),
    ({"backup": "draft", "downweight": 0.3, "fan_out": "geometric"}, None),
    ({"backup": "lookup", "downweight": 0.3, "fan_out": "uniform"}, None),
    ({"backup": "auto", "downweight": 0.0}, 2),
]


@pytest.mark.parametrize("case", long_except(SSD_CASES, SSD_CASES[0]))
def test_the_ratio_rule_keeps_the_distribution_under_ssd(pair, case):
    settings, passes = case
    settings = {"draft_tokens": 2, "outcomes": 2} | settings
    speculation = Speculation("ssd", acceptance="ratio", **settings)
    completions, fit = sample(pair, speculation, link={"passes": passes})
    assert fit > 1e-4
    assert_accepted_and_rejected(completions)
    assert sum(completion.stats.outcome_hits for completion in completions) > SAMPLES / 10
    assert sum(completion.stats.outcome_misses for completion in completions) > SAMPLES / 10


@pytest.mark.parametrize("way", ways("torch", "cuda"))
@pytest.mark.parametrize(
    ("speculation", "top_k"),
    [
        (Speculation("off"), SIZE),
        (Speculation("auto"), 2),
        (Speculation("chain", draft_tokens=2, acceptance="ratio"), 2),
        (Speculation("ssd", draft_tokens=2, outcomes=2, acceptance="ratio", downweight=0.3), SIZE),
    ],
)
@pytest.mark.long
def test_the_torch_back_end_keeps_the_distribution(pair, way, speculation, top_k):
    with running(way) as options:
        completions, fit = sample(pair, speculation, top_k, **options)
    assert fit > 1e-4
    if speculation.method != "off":
        assert_accepted_and_rejected(completions)


def test_the_test_fails_if_q_is_not_what_was_sampled(pair, monkeypatch):
    def understate_q(*arguments):
        token, _ = honest(*arguments)
        return token, Proposal((token,), (0.01,))

    honest = model_source.draw
    monkeypatch.setattr(model_source, "draw", understate_q)
    assert sample(pair, Speculation("chain", draft_tokens=2, acceptance="ratio"))[1] < 1e-9


def test_the_test_fails_if_the_bonus_is_drawn_from_p(pair, monkeypatch):
    monkeypatch.setattr(acceptance, "_residual", lambda p, q: p)
    assert sample(pair, Speculation("chain", draft_tokens=2, acceptance="ratio"))[1] < 1e-9


def test_the_test_fails_if_the_draft_and_the_verifier_share_their_numbers(pair, monkeypatch):
    monkeypatch.setattr(sequence, "Random", lambda name: Random(int(name.split()[-1])))

    def draw_by_seed(self, query):
        monkeypatch.setattr(proposals, "Random", lambda _: Random(self.tree.sampling.seed))
        return suggest(self, query)

    suggest = model_source.DraftModelState.suggest
    monkeypatch.setattr(model_source.DraftModelState, "suggest", draw_by_seed)
    assert sample(pair, Speculation("chain", draft_tokens=2, acceptance="ratio"))[1] < 1e-9


def test_a_drafter_that_starts_afresh_does_not_reuse_its_numbers(pair, monkeypatch):
    """As after a preemption, it forgets the sequence and reads it again from the first chunk."""

    def forgetful(self, request):
        self.release(request.sequence_id)
        update(self, request._replace(tokens=request.tokens[:2]))
        return update(self, request)

    update = local.LocalDrafter._update
    monkeypatch.setattr(local.LocalDrafter, "_update", forgetful)
    assert sample(pair, Speculation("chain", draft_tokens=2, acceptance="ratio"))[1] > 1e-4
