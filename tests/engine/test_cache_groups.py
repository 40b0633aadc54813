"""Sliding windows, recurrent states and experts change no bit, under any method or cache event."""

import random
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cases import long_except
from support.checkpoints import VOCABULARY
from support.engines import (
    METHODS,
    assert_accepted_and_rejected,
    count_rows,
    draft_model_of,
    engine_of,
    essence,
    holds_no_pages,
    lockstep_llm,
    random_trees,
    scripted_llm,
)
from support.families import keeping_large_drafts

from foredraft import SamplingParams, Speculation
from foredraft._core.records import PREFILL_ROWS
from foredraft._core.state_table import StateTable

pytestmark = pytest.mark.usefixtures("simulated_clock")

RECURRENT = ["qwen3_5", "qwen3_5_moe", "lfm2"]
WINDOWED = ["gemma4", "gemma4_moe", "gpt_oss", "gemma3", "mistral"]
ONE_OF_EACH = ["qwen3_5", "gemma4"]
TEXT = random.Random(0).choices(range(3, 90), k=3000)
PARAMS = SamplingParams(temperature=0.8, seed=1, max_tokens=40, ignore_eos=True, logprobs=2)
ONE_TOKEN = replace(PARAMS, max_tokens=1)


@pytest.fixture
def start(families, family):
    @contextmanager
    def start(method="off", **options):
        options = {"draft": families / "drafts" / family, "kv_cache_tokens": 16384} | options
        link = {"passes": 4}  # An SSD worker is interrupted, with parts of many trees scored.
        with (
            keeping_large_drafts(),
            lockstep_llm(families / family, speculation=method, link=link, **options) as llm,
        ):
            yield llm
            assert holds_no_pages(engine_of(llm))

    return start


@pytest.fixture
def cold(start):
    """Answers each prompt alone, by plain decoding on one thread, with no prefix cache."""
    with start(prefix_cache_tokens=0, threads=1) as llm:
        yield lambda prompts, params=PARAMS: [llm.generate([each], params)[0] for each in prompts]


def assert_same(completions, expected):
    assert list(map(essence, completions)) == list(map(essence, expected))


@pytest.mark.parametrize(
    "family",
    long_except(
        [*RECURRENT, *WINDOWED, "granitemoe", "qwen3_moe", "ministral3"],
        "qwen3_5_moe",
        "lfm2",
        "gemma4",
    ),
)
def test_every_method_matches_in_a_batch_after_a_prefix_hit_and_under_preemption(start, cold):
    first = [TEXT[:270], TEXT[300:301], TEXT[400:464], TEXT[:275]]
    first_answers = cold(first)
    second = [
        prompt + answer.token_ids + TEXT[:5]
        for prompt, answer in zip(first[:3], first_answers, strict=False)
    ]
    short, long_answers = [TEXT[at : at + 9] for at in range(4)], replace(PARAMS, max_tokens=75)
    second_answers, short_answers = cold(second), cold(short, long_answers)
    for method in METHODS:
        with start(method, threads=2) as llm:
            answers, later = llm.generate(first, PARAMS), llm.generate(second, PARAMS)
        with start(method, kv_cache_tokens=256) as llm:
            preempted = llm.generate(short, long_answers)
            assert engine_of(llm).scheduler.preemptions
        assert_same(answers + later + preempted, first_answers + second_answers + short_answers)
        assert later[0].stats.cached_prompt_tokens >= 256
        if method not in ("off", "lookup"):
            assert_accepted_and_rejected(answers + later)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "lfm2", "gemma4_moe"])
def test_any_tree_gives_the_same_text(families, family, cold):
    prompts = [TEXT[:50], TEXT[100:103], TEXT[200:290]]
    params = [replace(PARAMS, seed=seed) for seed in range(3)]
    expected = [cold([prompt], each)[0] for prompt, each in zip(prompts, params, strict=True)]
    draft_for, speculation = random_trees(params, expected, 0), Speculation(draft_tokens=14)
    with scripted_llm(families / family, draft_for, speculation=speculation) as llm:
        completions = llm.generate(prompts, params)
    assert_same(completions, expected)
    assert_accepted_and_rejected(completions)


@pytest.mark.parametrize("family", RECURRENT)
def test_a_rejection_runs_no_accepted_token_again(start):
    with start(Speculation("tree", draft_tokens=6)) as llm:
        rows = count_rows(engine_of(llm).model)
        [answer] = llm.generate([TEXT[:20]], PARAMS)
    assert_accepted_and_rejected([answer])
    assert sum(rows[1:]) == len(rows[1:]) + answer.stats.drafted


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "gemma4"])
@pytest.mark.parametrize("method", ["chain", "tree", "ssd"])
def test_a_model_that_drafts_for_itself_is_never_wrong(start, families, family, method):
    """A draft's mistakes cannot change the text, so only this shows that its cache is right."""
    options = {"backup": "draft"} if method == "ssd" else {}
    speculation = Speculation(method, draft_tokens=4, **options)
    with start(speculation, draft=families / family, draft_quantize=None) as llm:
        [first] = llm.generate([TEXT[:100]], PARAMS)
        rows = count_rows(draft_model_of(llm).model)
        [second] = llm.generate([TEXT[:100] + first.token_ids + TEXT[:9]], PARAMS)
    assert rows[0] < 64
    for answer in (first, second):
        assert answer.stats.accepted >= answer.stats.rounds > 0
        assert method == "tree" or answer.stats.rejections == 0


@pytest.mark.parametrize("family", ONE_OF_EACH)
@pytest.mark.parametrize("prompt_length", [2000, 1985, 2016])
def test_a_second_turn_resumes_also_when_the_first_thought_is_dropped(start, cold, prompt_length):
    history, thought_opener = TEXT[: prompt_length - 2], [5, 6]
    with start() as llm:
        [first] = llm.generate([history + thought_opener], replace(PARAMS, max_tokens=150))
        kept = history + thought_opener + first.token_ids + TEXT[:20]
        dropped = [*history, 7, *first.token_ids[-20:], *TEXT[:20]]
        answers = [llm.generate([prompt], ONE_TOKEN)[0] for prompt in (kept, dropped)]
    assert_same(answers, cold([kept, dropped], ONE_TOKEN))
    assert answers[0].stats.cached_prompt_tokens > prompt_length + 150 - 34
    assert answers[1].stats.cached_prompt_tokens > prompt_length - 40


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_texts_that_part_in_mid_prompt_resume_there_from_the_third_on(start, cold):
    prompts = [TEXT[:500] + TEXT[at : at + 300] for at in (1000, 1400, 1800, 2200)]
    with start() as llm:
        answers = [llm.generate([prompt], ONE_TOKEN)[0] for prompt in prompts]
    assert [each.stats.cached_prompt_tokens for each in answers] == [0, 0, 480, 480]
    assert_same(answers, cold(prompts, ONE_TOKEN))


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_requests_that_arrive_together_share_their_prefill(start):
    with start() as llm:
        rows = count_rows(engine_of(llm).model)
        llm.generate([TEXT[:700]] * 8, ONE_TOKEN)
    assert sum(rows) < 2 * 700


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_more_requests_than_can_run_at_once_share_one_prefill(start):
    # The answers end inside the prompt's last page, so no sequence is preempted.
    params = [replace(PARAMS, seed=seed, max_tokens=20) for seed in range(24)]
    with start(kv_cache_tokens=2048) as llm:
        answers = llm.generate([TEXT[:680]] * 24, params)
    # The second request computes the rows that are left over in the first one's last pass.
    expected = [0, 672 - (-680 % PREFILL_ROWS)] + [672] * 22
    assert [each.stats.cached_prompt_tokens for each in answers] == expected


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_scoring_a_text_leaves_it_in_the_prefix_cache(start):
    with start() as llm:
        llm.generate([TEXT[:300]], ONE_TOKEN)
        llm.generate([TEXT[:600]], replace(ONE_TOKEN, prompt_logprobs=0))
        assert llm.generate([TEXT[:310]], ONE_TOKEN)[0].stats.cached_prompt_tokens == 288


@pytest.mark.parametrize("family", ["llama3"])
def test_a_recurrent_draft_with_too_few_slots_still_drafts_for_some(start, families):
    options = {"draft": families / "qwen3_5", "kv_cache_tokens": 4096}
    with start(Speculation("chain", draft_tokens=2), **options) as llm:
        answers = llm.generate([TEXT[at : at + 9] for at in range(20)], PARAMS)
    assert sum(each.stats.drafted > 40 for each in answers) >= 4


@pytest.mark.parametrize("family", ["gemma4", "mistral"])
def test_a_long_text_uses_only_the_pages_of_its_window_and_one_chunk(start):
    with start("chain") as llm:
        engine, used = engine_of(llm), set()
        run = engine.model.run
        engine.model.run = lambda batch: used.update(batch[0].window_pages) or run(batch)
        llm.generate([TEXT], PARAMS)
        window = engine.model.cache_groups.window
    assert 32 * len(used) < window + 256 + 5 * 32


@pytest.mark.parametrize("family", ONE_OF_EACH)
def test_a_pass_that_fails_after_running_is_retried_to_the_same_bits(start, cold):
    prompts = [TEXT[:70], TEXT[100:140]]
    with start("tree") as llm:
        model, rng = engine_of(llm).model, random.Random(0)
        run, failures = model.run, []

        def flaky(batch):
            logits = run(batch)
            if len(batch) > 1 and rng.random() < 0.5:
                failures.append(batch)
                raise RuntimeError("failed")
            return logits

        model.run = flaky
        answers = llm.generate(prompts, PARAMS)
    assert failures
    assert_same(answers, cold(prompts))


@pytest.mark.parametrize("family", ["qwen3_5"])
def test_a_state_that_missed_the_accepted_nodes_would_be_noticed(start, cold):
    keep = StateTable.keep

    def keep_the_first_nodes(table, nodes, accepted):
        keep(table, range(len(nodes)), accepted)

    with (
        mock.patch.object(StateTable, "keep", keep_the_first_nodes),
        start(Speculation("tree", draft_tokens=12)) as llm,
    ):
        [answer] = llm.generate([TEXT[:20]], PARAMS)
    assert essence(answer) != essence(cold([TEXT[:20]])[0])


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_random_traffic_on_a_small_cache_changes_nothing(start, cold):
    @settings(max_examples=6)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = random.Random(seed)
        options = {
            "kv_cache_tokens": rng.choice([640, 1024, 2048]),
            "prefix_cache_tokens": rng.choice([64, 640]),
        }
        params, texts = replace(PARAMS, max_tokens=rng.randint(5, 50)), [TEXT[:500]]
        with start(rng.choice(METHODS), **options) as llm:
            for _ in range(3):
                prompts = [
                    text[: rng.choice([rng.randint(0, len(text)), len(text)])][:520]
                    + rng.choices(range(VOCABULARY), k=rng.randint(1, 40))
                    for text in rng.choices(texts, k=rng.randint(1, 7))
                ]
                answers = llm.generate(prompts, params)
                assert_same(answers, cold(prompts, params))
                texts += [each.prompt_token_ids + each.token_ids for each in answers]

    check()
