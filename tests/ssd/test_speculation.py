"""SSD's rounds, with a worker that runs in lockstep so that hits and misses are repeatable."""

import json

import pytest
from msgspec.structs import replace
from support.cases import long_except
from support.checkpoints import random_checkpoint
from support.engines import assert_accepted_and_rejected, drafter_of, lockstep_llm

from foredraft import LLM, SamplingParams, Speculation
from foredraft._bench.compare import total
from foredraft._core.records import Draft, Prices, Proposal
from foredraft._drafters.ssd import wire
from foredraft._drafters.ssd.connection import Timeouts
from foredraft._runtime import build
from foredraft._runtime import ssd as runtime_ssd

pytestmark = pytest.mark.usefixtures("simulated_clock")

PARAMS = SamplingParams(max_tokens=150, ignore_eos=True, temperature=0.5, seed=3)


@pytest.fixture(scope="module")
def expected(target):
    with LLM(target, speculation="off") as llm:
        return llm.generate("hello", PARAMS)[0].token_ids


@pytest.fixture
def run(target, draft, expected):
    """Checks the text, and returns the statistics and the link."""

    def generate(link=None, trace=None, **settings):
        settings = {"draft_tokens": 4, "outcomes": 6, "backup": "draft"} | settings
        speculation = Speculation("ssd", **settings)
        with lockstep_llm(
            target, draft=draft, speculation=speculation, link=link, trace=trace
        ) as llm:
            first_link = drafter_of(llm).connection.link
            [completion] = llm.generate("hello", PARAMS)
        assert completion.token_ids == expected
        return completion.stats, first_link

    return generate


def updates(link):
    return [m.updates[0] for m in link.sent if isinstance(m, wire.Round) and m.updates[0].budget]


@pytest.mark.parametrize("fan_out", ["uniform", "geometric", "adaptive"])
def test_hits_and_misses_give_the_drafts_of_chain(target, draft, run, fan_out):
    stats, link = run(fan_out=fan_out)
    with LLM(target, draft=draft, speculation=Speculation("chain", draft_tokens=4)) as llm:
        [chain] = llm.generate("hello", PARAMS)
    assert_accepted_and_rejected([chain])
    assert (stats.rounds, stats.accepted) == (chain.stats.rounds, chain.stats.accepted)
    assert stats.outcome_hits > 0
    # Only a miss costs a round trip.
    assert sum(update.draft is None for update in updates(link)) == stats.outcome_misses > 0


@pytest.mark.parametrize("fan_out", long_except(["uniform", "geometric", "adaptive"], "adaptive"))
@pytest.mark.parametrize("passes", [None, 2])
def test_trees_are_drafted_ahead_and_beat_chains_of_their_size(run, fan_out, passes):
    settings = {"draft_tokens": 8, "outcomes": 20, "fan_out": fan_out, "link": {"passes": passes}}
    (trees, link), (chains, _) = run(shape="tree", **settings), run(shape="chain", **settings)
    assert trees.rounds < chains.rounds
    assert min(trees.outcome_hits, trees.outcome_misses) > 0
    pushed = [update.draft for update in updates(link) if update.draft]
    assert any(len(set(draft.parents)) < len(draft.parents) for draft in pushed) == (not passes)


@pytest.mark.parametrize(("price", "branches"), [(0.02, True), (0.55, False), (-1.0, False)])
def test_the_automatic_shape_is_a_tree_where_rows_are_cheap(run, monkeypatch, price, branches):
    prices = Prices(0.0, [price] * 16, 1)
    # Lookup's tokens would be branches too, and this is about the draft model's.
    monkeypatch.setattr(runtime_ssd, "adds_model_free_sources", lambda speculation: False)
    monkeypatch.setattr(build.AdaptivePlanner, "prices", lambda *arguments: prices)
    drafts = [update.draft for update in updates(run(draft_tokens=None)[1]) if update.draft]
    assert any(len(set(draft.parents)) < len(draft.parents) for draft in drafts) == branches


def test_a_tree_is_refused_under_the_ratio_rule(target, draft, caplog):
    link = {"tamper": with_drafts(Draft((5, 6), (-1, -1)))}
    speculation = Speculation("ssd", acceptance="ratio")
    with lockstep_llm(target, draft=draft, speculation=speculation, link=link) as llm:
        llm.generate("hello", PARAMS)
    assert "not a chain" in caplog.text


def test_a_larger_cache_hits_more(run):
    rates = [run(outcomes=size)[0].hit_rate for size in (1, 6, 60)]
    assert rates[0] < rates[1] < rates[2]


def test_an_interrupted_worker_finishes_the_right_branch(run):
    whole, (early, link) = run()[0], run(link={"passes": 2})
    assert (early.outcome_hits, early.accepted) == (whole.outcome_hits, whole.accepted)
    assert all(update.draft is None for update in updates(link))


def test_a_hit_keeps_its_branch_and_all_branches_share_passes(target, monkeypatch):
    speculation = Speculation("ssd", draft_tokens=4, outcomes=10, fan_out="uniform")
    with lockstep_llm(target, draft=target, draft_quantize=None, speculation=speculation) as llm:
        model, rows = drafter_of(llm).connection.link.model.model, []
        run = model.run
        model.run = lambda batch: rows.append(len(batch[0].tokens)) or run(batch)
        [completion] = llm.generate([[5, 6, 7]], SamplingParams(max_tokens=16, ignore_eos=True))
    assert completion.stats.hit_rate == 1
    assert rows == [3, 10, 10, 10, 10] + [1, 10, 10, 10, 10] * 3


def test_the_instant_backup_never_waits(run):
    stats, link = run(backup="lookup")
    assert min(stats.outcome_hits, stats.outcome_misses) > 0
    assert all(update.draft is not None for update in updates(link))
    assert any(u.draft.tokens and not u.draft.is_from_worker for u in updates(link))


def test_rounds_after_a_backup_have_their_own_rates(target):
    """Every other cache is lost. The target's own drafts all pass, and lookup's mostly fail."""

    def lose_some(message):
        return [] if message.round % 2 else [message]

    speculation = Speculation("ssd", draft_tokens=4, fan_out="geometric", backup="lookup")
    options = {"draft": target, "draft_quantize": None, "link": {"tamper": lose_some}}
    with lockstep_llm(target, speculation=speculation, **options) as llm:
        speculator = drafter_of(llm).connection.link.speculator
        llm.generate("hello", SamplingParams(max_tokens=600, ignore_eos=True))
    assert speculator.backup_rates.acceptance < 0.6
    assert speculator.primary_rates.acceptance > 0.95


def test_only_ids_and_settings_travel_under_shared_noise(run):
    received = []
    run(link={"tamper": lambda message: received.append(message) or [message]})
    drafts = [d for m in received if isinstance(m, wire.Speculations) for _, d in m.entries if d]
    assert drafts
    assert not any(draft.proposals for draft in drafts)


def test_downweighting_trades_acceptance_for_hits(target, draft):
    def stats(downweight):
        speculation = Speculation(
            "ssd",
            acceptance="ratio",
            draft_tokens=2,
            outcomes=9,
            fan_out="uniform",
            backup="draft",
            downweight=downweight,
        )
        params = [SamplingParams(**vars(PARAMS) | {"temperature": 1, "seed": s}) for s in range(8)]
        with lockstep_llm(target, draft=draft, speculation=speculation) as llm:
            return total([each.stats for each in llm.generate(["hello"] * 8, params)])

    plain, saguaro = stats(None), stats(0.2)
    assert saguaro.hit_rate > plain.hit_rate
    assert saguaro.acceptance_rate < plain.acceptance_rate


def test_the_trace_shows_both_sides_and_each_rounds_outcome(run, tmp_path):
    stats, _ = run(trace=tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    spans = [(tracks[event["tid"]], event["name"]) for event in events if event["ph"] == "X"]
    assert spans.count(("verifier", "verify (hit)")) == stats.outcome_hits
    assert spans.count(("verifier", "verify (miss)")) == stats.outcome_misses
    assert spans.count(("drafter", "draft just in time")) == stats.outcome_misses
    assert ("drafter", "draft ahead") in spans
    assert all(event["ts"] >= 0 and event["dur"] >= 0 for event in events if event["ph"] == "X")


def with_drafts(draft):
    draft = wire.WireDraft.of(draft)

    def tamper(message):
        if isinstance(message, wire.Drafts):
            return [replace(message, drafts=[draft] * len(message.drafts))]
        return [replace(message, entries=[(outcome, draft) for outcome, _ in message.entries])]

    return tamper


def with_replies(make):
    return lambda message: make(message) if isinstance(message, wire.Drafts) else [message]


LIES = {
    "token out of range": (with_drafts(Draft.chain([10**6])), "out of range"),
    "negative token": (with_drafts(Draft.chain([-1])), "malformed"),
    "cycle": (with_drafts(Draft((5, 6), (1, 0))), "not a tree"),
    "too long": (with_drafts(Draft.chain([5] * 1000)), "length <= 64"),
    "q without its token": (with_drafts(Draft.chain([5], [Proposal((6,), (1.0,))])), "not fit"),
    "q that is too small": (with_drafts(Draft.chain([5], [Proposal((5,), (0.1,))])), "not fit"),
    "noise": (lambda message: [b"\xff" * 50], "protocol"),
    "another version": (lambda message: [b"foredraft/99 "], "version 99"),
    "cut short": (lambda message: [wire.encode(message)[:-1]], "malformed"),
    "second welcome": (lambda message: [wire.Welcome("again")], "out of order"),
    "escape codes": (lambda message: [wire.Refusal("\x1b[2J")], "?[2J"),
    "extra drafts": (with_replies(lambda m: [replace(m, drafts=m.drafts * 2)]), "wrong number"),
    "stale replies": (with_replies(lambda m: [replace(m, round=m.round - 1)]), "is late"),
    "silence": (lambda message: [], "is late"),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_lying_worker_is_warned_of_once_and_changes_no_token(run, caplog, monkeypatch, lie):
    monkeypatch.setattr(runtime_ssd, "LOCAL_TIMEOUTS", Timeouts(5, reply=0.005, first_retry=0.001))
    tamper, words = LIES[lie]
    run(link={"tamper": tamper})
    [warning] = caplog.messages
    assert words in warning


def test_well_formed_nonsense_is_simply_rejected(run, caplog):
    stats, _ = run(link={"tamper": with_drafts(Draft.chain([0] * 60))})
    assert stats.rejections > 100
    assert stats.drafted <= 4 * stats.rounds
    assert not caplog.messages


def test_a_worker_that_chats_but_never_replies_is_waited_for_ever_less(run, monkeypatch):
    monkeypatch.setattr(runtime_ssd, "LOCAL_TIMEOUTS", Timeouts(5, reply=0.5))
    stats, link = run(link={"tamper": with_replies(lambda message: [])})
    assert sum(update.draft is None for update in updates(link)) < stats.outcome_misses / 2


def test_lookup_takes_over_past_the_draft_models_context(target, tmp_path):
    short = random_checkpoint(tmp_path, max_position_embeddings=8)
    with lockstep_llm(target, draft=short, speculation=Speculation("ssd", backup="draft")) as llm:
        assert llm.generate("far too long for it", PARAMS)[0].stats.drafted > 0
