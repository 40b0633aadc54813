"""Requests share the cached start of a text, and get what they would have got cold."""

import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.engines import (
    METHODS,
    assert_accepted_and_rejected,
    count_rows,
    draft_model_of,
    engine_of,
    essence,
    holds_no_pages,
    load_model,
    lockstep_llm,
)

from foredraft import LLM, SamplingParams, Speculation
from foredraft._core.pages import PagePool, PageTable
from foredraft._core.records import Sampling
from foredraft._drafters.draft_model import DraftModel

pytestmark = pytest.mark.usefixtures("simulated_clock")

TEXT = random.Random(0).choices(range(3, 90), k=400)
PARAMS = SamplingParams(temperature=0.8, seed=1, max_tokens=45, ignore_eos=True, logprobs=2)


@pytest.fixture(scope="module")
def cold(target):
    with LLM(target, speculation="off", prefix_cache_tokens=0) as llm:
        yield llm


@pytest.mark.parametrize("method", METHODS)
def test_a_conversation_is_the_same_warm_as_cold(target, draft, cold, method):
    prompt, answers = TEXT[:70], []
    with lockstep_llm(target, draft=draft, speculation=method) as llm:
        for _ in range(4):
            [answer], [expected] = llm.generate([prompt], PARAMS), cold.generate([prompt], PARAMS)
            assert essence(answer) == essence(expected)
            assert expected.stats.cached_prompt_tokens == 0
            assert len(prompt) - answer.stats.cached_prompt_tokens <= 70
            prompt = prompt + answer.token_ids + TEXT[:7]
            answers.append(answer)
        assert holds_no_pages(engine_of(llm))
    if method not in ("off", "lookup"):
        assert_accepted_and_rejected(answers)


@pytest.mark.parametrize("method", ["chain", "auto", "ssd"])
def test_the_draft_model_too_reads_only_what_is_new(target, draft, method):
    with lockstep_llm(target, draft=draft, speculation=method) as llm:
        engine, once = engine_of(llm), SamplingParams(max_tokens=1)
        llm.generate([TEXT[:330]], once)
        target_rows, draft_rows = count_rows(engine.model), count_rows(draft_model_of(llm).model)
        [answer] = llm.generate([TEXT[:340]], once)
    assert (answer.stats.cached_prompt_tokens, target_rows, draft_rows[0]) == (320, [20], 20)


@pytest.mark.parametrize("length", [31, 32, 33, 64, 65])
def test_a_repeated_prompt_runs_at_least_its_last_token(target, cold, length):
    with LLM(target) as llm:
        _, again = (llm.generate([TEXT[:length]], PARAMS)[0] for _ in range(2))
    assert again.stats.cached_prompt_tokens == (length - 1) // 32 * 32
    assert essence(again) == essence(cold.generate([TEXT[:length]], PARAMS)[0])


@pytest.mark.parametrize("method", ["chain", "tree", "ssd"])
def test_a_request_that_ends_in_mid_run_leaves_only_committed_tokens(target, cold, method):
    """The prompt fills one page, and the run that is cut short would have filled the next."""
    opening = TEXT[:52]
    [whole] = cold.generate([opening], PARAMS)
    stop = next(token for token in whole.token_ids[4:11] if whole.token_ids.count(token) == 1)
    cut_short = SamplingParams(**vars(PARAMS) | {"stop_token_ids": [stop]})
    speculation = Speculation(method, draft_tokens=30)
    with lockstep_llm(target, draft=target, draft_quantize=None, speculation=speculation) as llm:
        [first] = llm.generate([opening], cut_short)
        assert first.stats.accepted > 0
        for sequel in (TEXT[100:140], whole.token_ids[len(first.token_ids) :]):
            prompts = [opening + first.token_ids + sequel]
            [warm] = llm.generate(prompts, PARAMS)
            assert warm.stats.cached_prompt_tokens == 32
            assert essence(warm) == essence(cold.generate(prompts, PARAMS)[0])


@pytest.mark.parametrize("method", METHODS)
def test_prompt_logprobs_are_all_there_for_a_cached_prefix(target, draft, cold, method):
    scoring = SamplingParams(max_tokens=2, prompt_logprobs=1)
    with lockstep_llm(target, draft=draft, speculation=method) as llm:
        llm.generate([TEXT], PARAMS)
        assert llm.generate([TEXT], PARAMS)[0].stats.cached_prompt_tokens == 384
        warm = llm.generate([TEXT, TEXT], scoring)
    assert list(map(essence, warm)) == [essence(cold.generate([TEXT], scoring)[0])] * 2
    assert len(warm[0].prompt_logprobs) == len(TEXT)


def test_requests_that_arrive_together_share_their_prefill(target):
    with LLM(target, speculation="off") as llm:
        rows = count_rows(engine_of(llm).model)
        llm.generate([TEXT] * 8, SamplingParams(max_tokens=1))
    assert sum(rows) < 2 * len(TEXT)


def test_no_more_is_kept_than_asked_and_a_text_loses_its_end_first(target):
    with LLM(target, prefix_cache_tokens=96) as llm:
        llm.generate([TEXT], PARAMS)
        assert engine_of(llm).pools.pages.idle_pages == 3
        assert llm.generate([TEXT], PARAMS)[0].stats.cached_prompt_tokens == 96


def test_a_draft_model_that_skips_ahead_leaves_shared_pages_alone(draft):
    model, sampling = DraftModel(load_model(draft), 2048), Sampling(vocabulary=99, prompt_length=9)

    def top_k(tree):
        list(model.score({tree: [tree.root]}))
        return tree.root.top_k

    expected = top_k(first := model.new_tree(TEXT[:70], sampling))
    first.commit(TEXT[70:])
    first.trim_backlog()
    top_k(first)
    second = model.new_tree(TEXT[:70], sampling)
    assert second.backlog == 6
    assert top_k(second) == expected


@given(st.integers(0, 2**32))
def test_every_page_is_accounted_for_and_holds_what_its_holders_think(seed):
    rng, pool, contents, tables = (
        random.Random(seed),
        PagePool(12, 2, prefix_cache_tokens=8),
        {},
        {},
    )
    for _ in range(200):
        if tables and rng.random() < 0.5:
            tables.pop(table := rng.choice(list(tables)))
            table.resize(0)
        else:
            table, tokens = PageTable(pool), rng.choices([0, 1], [4, 1], k=rng.randint(1, 9))
            reused = table.reuse(tokens, len(tokens) - 1)
            if table.capacity < len(tokens):
                table.resize(0)
                continue
            table.resize(len(tokens))
            for entry in range(reused, len(tokens)):
                contents[table.pages[entry // 2], entry % 2] = tokens[: entry + 1]
            table.publish(tokens, len(tokens))
            tables[table] = tokens
        held = Counter(page for table in tables for page in table.pages)
        assert (held, len(held) + pool.free_pages) == (Counter(pool._ref_counts), 12)
        assert pool.idle_pages <= 4
        for table, tokens in tables.items():
            for entry in range(len(tokens)):
                assert contents[table.pages[entry // 2], entry % 2] == tokens[: entry + 1]
