"""With a GPU's limits, a round waits for the device once, and at most once for its draft steps."""

import random
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
from support.backends import running, ways
from support.checkpoints import random_checkpoint
from support.engines import assert_accepted_and_rejected, draft_model_of, engine_of, holds_no_pages
from support.families import keeping_large_drafts
from support.heads import HEADS, Mtp, make_head, make_target
from support.waits import WaitCounter, gpu_limits

from foredraft import LLM, SamplingParams, Speculation
from foredraft._backends.torch.trimmed import TrimmedTables
from foredraft._bench.compare import total
from foredraft._runtime import trimming

pytestmark = pytest.mark.usefixtures("simulated_clock")

TREE = Speculation("tree", draft_tokens=6)
PROMPTS = [random.Random(length).choices(range(3, 90), k=length) for length in (40, 1, 70)]
PARAMS = SamplingParams(
    temperature=0.8, seed=1, top_p=0.9, presence_penalty=1, min_tokens=16, max_tokens=16
)
ONCE = (1, 1)  # For the draft steps, and for the target.


def generate(target, params=PARAMS, prompts=PROMPTS, *, way="torch", limits=None, **options):
    """The completions, and the most waits of any round."""
    with (
        running(way) as place,
        gpu_limits(**limits or {}),
        keeping_large_drafts(),
    ):
        if not options.get("draft"):
            del place["draft_backend"], place["draft_device"]
        llm = LLM(target, kv_cache_tokens=2048, **place | options)
    with llm:
        with WaitCounter().watching(llm) as waits:
            completions = llm.generate(prompts, params)
        assert engine_of(llm).drafter.status().outages == 0
        if options.get("draft"):
            assert holds_no_pages(draft_model_of(llm))
    return completions, waits.most()


@cache
def plain_tokens(target, way="torch"):
    completions, waits = generate(target, way=way, speculation="off")
    assert waits == (0, 1)
    return tokens_of(completions)


def tokens_of(completions):
    return [each.token_ids for each in completions]


@pytest.fixture(scope="module")
def dense(tmp_path_factory, draft):
    """The target is in float32, so that no rounding changes a token."""
    return random_checkpoint(tmp_path_factory.mktemp("dense")), draft


@pytest.mark.parametrize("way", ways("padded", "cuda"))
@pytest.mark.parametrize("speculation", [TREE, Speculation("chain", draft_tokens=4), "auto"])
def test_a_draft_model_adds_one_wait(dense, speculation, way):
    target, draft = dense
    completions, waits = generate(target, way=way, draft=draft, speculation=speculation)
    assert waits == ONCE
    assert tokens_of(completions) == plain_tokens(target, way)
    assert_accepted_and_rejected(completions)


@pytest.mark.parametrize("speculation", [Speculation("tree", draft_tokens=12), "auto"])
def test_a_rollout_yields_nearly_as_many_tokens_a_round_as_steps(dense, speculation):
    target, draft = dense
    params = [
        SamplingParams(temperature=2, seed=seed, max_tokens=48, ignore_eos=True)
        for seed in range(3)
    ]

    def tokens_per_round(**limits):
        completions, _ = generate(
            target, params, draft=draft, speculation=speculation, limits=limits
        )
        return total([each.stats for each in completions]).tokens_per_round

    assert tokens_per_round() > 0.9 * tokens_per_round(draft_waits_once=False) > 2


def test_the_count_shows_a_wait_for_each_step_without_rollouts(dense):
    target, draft = dense
    chain, limits = Speculation("chain", draft_tokens=4), {"draft_waits_once": False}
    _, waits = generate(target, prompts=PROMPTS[:1], draft=draft, speculation=chain, limits=limits)
    assert waits == (4, 1)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_windows_and_recurrent_states_roll_out_too(families, family):
    draft = families / "drafts" / family
    completions, waits = generate(families / family, draft=draft, speculation=TREE)
    assert waits == ONCE
    assert tokens_of(completions) == plain_tokens(families / family)
    assert_accepted_and_rejected(completions)


def test_recycling_adds_no_wait(target):
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    completions, waits = generate(target, params, draft=None, speculation="auto")
    assert waits == (0, 1)
    assert sum(each.stats.drafted for each in completions) > 0


def test_a_trimmed_vocabulary_adds_no_wait(dense, monkeypatch):
    target, draft = dense
    monkeypatch.setattr(trimming, "TRIMMED_TOKENS", 160)
    monkeypatch.setattr(trimming, "_LEAST_SAVING", 0)
    with mock.patch.object(
        TrimmedTables, "swap", autospec=True, side_effect=TrimmedTables.swap
    ) as swap:
        completions, waits = generate(target, draft=draft, speculation=TREE)
    assert swap.called
    assert waits == ONCE
    assert_accepted_and_rejected(completions)


def test_prompts_are_read_within_the_same_waits(dense):
    target, draft = dense
    prompts = [*PROMPTS[:2], PROMPTS[2] * 4]
    limits = {"prefill_rows": 64, "prefill_rows_while_decoding": 32}
    _, waits = generate(target, prompts=prompts, draft=draft, speculation=TREE, limits=limits)
    assert waits == ONCE


def test_all_the_logprobs_of_a_round_add_one_wait(dense):
    target, draft = dense
    params = [replace(PARAMS, logprobs=count, prompt_logprobs=1) for count in (0, 1, 3)]
    completions, waits = generate(target, params, draft=draft, speculation=TREE)
    assert waits == (1, 2)
    for completion, prompt, each in zip(completions, PROMPTS, params, strict=True):
        [alone], _ = generate(target, each, [prompt], speculation="off")
        for name in ("logprobs", "prompt_logprobs"):
            actual, expected = (filter(None, getattr(c, name)) for c in (completion, alone))
            for ours, theirs in zip(actual, expected, strict=True):
                assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-3)
                assert ours.top == pytest.approx(theirs.top, abs=1e-3)


@pytest.mark.parametrize(("copies", "expected"), [(1, 1), (8, 2)])
def test_the_ratio_rule_waits_once_for_as_many_chains_as_memory_holds(dense, copies, expected):
    """Its draws go step by step. Two chains in three are sampled, and each has five rows."""
    target, draft = dense
    ratio = Speculation("chain", draft_tokens=4, acceptance="ratio")
    params = [replace(PARAMS, temperature=each) for each in (1, 0, 1)] * copies
    _, waits = generate(target, params, [[5]] * len(params), draft=draft, speculation=ratio)
    assert waits[1] == expected


def test_only_a_sequence_with_a_grammar_goes_step_by_step(dense):
    target, draft = dense
    params = [PARAMS, SamplingParams(temperature=0.8, seed=2, regex="[a-z]{12}"), PARAMS]
    plain, _ = generate(target, params, speculation="off")
    completions, waits = generate(target, params, draft=draft, speculation=TREE)
    assert waits[0] > waits[1] == 1
    assert tokens_of(completions) == tokens_of(plain)
    assert all(each.stats.accepted for each in completions)


@pytest.mark.parametrize("name", ["eagle3", "mtp", "assistant_centroids", "dflash2", "medusa"])
def test_a_head_adds_one_wait(tmp_path, name):
    head = HEADS[name]
    target = make_target(tmp_path / "target", head.target)
    folder = make_head(tmp_path / "head", head, target)
    target, options = (folder, {}) if isinstance(head, Mtp) else (target, {"draft": folder})
    # At this temperature the shared noise decides many tokens, so even a random head is right.
    params = replace(PARAMS, temperature=4, top_p=1.0)
    plain, _ = generate(target, params, speculation="off")
    completions, waits = generate(target, params, speculation=TREE, **options)
    assert waits == ONCE
    assert tokens_of(completions) == tokens_of(plain)
    assert_accepted_and_rejected(completions)
