"""A GPU's limits change the sizes of passes, and no bit of any answer."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.engines import (
    assert_accepted_and_rejected,
    count_rows,
    draft_model_of,
    drafter_of,
    engine_of,
    essence,
    holds_no_pages,
    lockstep_llm,
    scripted_llm,
)
from support.families import keeping_large_drafts
from support.limits import native_gpu_limits

from foredraft import LLM, SamplingParams, Speculation
from foredraft._core.cache_groups import PAGE_SIZE, CacheGroups
from foredraft._core.pages import PagePool
from foredraft._core.records import MAX_BATCH, PREFILL_ROWS, Draft
from foredraft._core.window_table import WindowTable
from foredraft._types.options import MAX_DRAFT_TOKENS

TEXT = random.Random(0).choices(range(3, 90), k=3000)
PARAMS = SamplingParams(temperature=1.5, seed=1, max_tokens=30, ignore_eos=True, logprobs=2)


@pytest.mark.parametrize(
    ("family", "cache_tokens", "longest"),
    [
        ("qwen3", 8192, 2048),
        ("qwen3_5", 8192, 2048),
        ("gemma4", 32768, 2048),
        ("gemma4", 4096, 512),
    ],
)
def test_long_chunks_give_the_same_answers(families, family, cache_tokens, longest):
    prompts, model = [TEXT[:2200], TEXT[2200:2900]], families / family
    with LLM(model, speculation="off", threads=1) as llm:
        expected = llm.generate(prompts, PARAMS)
    options = {"draft": families / "drafts" / family, "kv_cache_tokens": cache_tokens, "threads": 1}
    with native_gpu_limits(), keeping_large_drafts():
        llm = LLM(model, speculation=Speculation("tree", draft_tokens=8), **options)
    with llm:
        rows, draft_rows = count_rows(engine_of(llm).model), count_rows(draft_model_of(llm).model)
        answers = llm.generate(prompts, PARAMS)
        assert holds_no_pages(engine_of(llm))
    assert list(map(essence, answers)) == list(map(essence, expected))
    assert_accepted_and_rejected(answers)
    assert rows[0] == max(rows) == longest
    assert max(draft_rows) > PREFILL_ROWS


@given(st.integers(1, 1 << 20), st.integers(1, 1 << 14))
def test_the_windows_have_pages_for_the_longest_chunk_and_a_draft(tokens, window):
    groups = CacheGroups.sized(tokens, window, is_recurrent=False)
    chunk = groups.longest_chunk(tokens)
    table = WindowTable(PagePool(groups.window_pages, PAGE_SIZE), window, chunk)
    assert chunk >= PREFILL_ROWS
    assert min(table.needed(tokens) + MAX_DRAFT_TOKENS, tokens) <= table.capacity


def record_passes(llm):
    """A list that gets each pass's rows, rows of logits and sequences."""
    model, passes = engine_of(llm).model, []
    run = model.run

    def spy(batch):
        rows = sum(len(each.tokens) for each in batch)
        passes.append((rows, sum(each.num_logits for each in batch), len(batch)))
        return run(batch)

    model.run = spy
    return passes


def test_beside_an_answer_a_prompt_is_read_hundreds_of_rows_at_a_time(families):
    with native_gpu_limits(), LLM(families / "qwen3", speculation="off", threads=1) as llm:
        passes = record_passes(llm)
        llm.generate([TEXT[at : at + 1024] for at in range(3)], PARAMS)
    assert passes[:3] == [(2048, 2, 2), (260, 2, 3), (260, 2, 3)]


def test_a_large_batchs_drafts_shrink_to_the_budget_of_rows(target):
    def draft_for(request):
        return Draft.chain([5] * 16)

    prompts = [TEXT[at : at + 30] for at in range(140)]
    with native_gpu_limits():
        llm = scripted_llm(target, draft_for, speculation=Speculation(draft_tokens=16), threads=1)
    with llm:
        passes = record_passes(llm)
        llm.generate(prompts, replace(PARAMS, max_tokens=12, logprobs=None))
    rows, logit_rows, sequences = map(max, zip(*passes[1:], strict=True))
    assert (rows, logit_rows, sequences) == (512, 512, 128)


def test_no_more_sequences_run_than_have_a_row_of_logits(target, monkeypatch):
    monkeypatch.setattr("foredraft._system.machine.available_memory", lambda: 100 << 20)
    with (
        native_gpu_limits(),
        LLM(target, speculation="lookup", kv_cache_tokens=16384, threads=1) as llm,
    ):
        passes = record_passes(llm)
        llm.generate([[5]] * 100, replace(PARAMS, max_tokens=3))
        assert max(sequences for *_, sequences in passes) == llm._service.budget.logit_rows < 100


def test_ssd_keeps_to_the_sequences_that_a_worker_takes(target, draft):
    ssd = Speculation("ssd", draft_tokens=1, outcomes=1)
    with native_gpu_limits(), lockstep_llm(target, draft=draft, speculation=ssd, threads=1) as llm:
        passes = record_passes(llm)
        llm.generate([[5]] * 70, replace(PARAMS, max_tokens=3))
        assert not drafter_of(llm).status().outages
    assert max(sequences for *_, sequences in passes) == MAX_BATCH
