"""A draft model reads only the tail of a long prompt."""

import random

import pytest
from support.checkpoints import make_tokenizer, random_checkpoint
from support.engines import (
    assert_accepted_and_rejected,
    count_rows,
    draft_model_of,
    essence,
    holds_no_pages,
    load_model,
)

from foredraft import LLM, SamplingParams, Speculation
from foredraft._core.records import Sampling
from foredraft._drafters.draft_model import DraftModel
from foredraft._drafters.prompt_tail import PromptTail
from foredraft._drafters.sources.base import SequenceInfo, finish
from foredraft._drafters.sources.model import DraftModelSource

TEXT = random.Random(0).choices(range(40, 120), k=420)
CHAIN = Speculation("chain", draft_tokens=3)


def test_the_tail_grows_with_the_target_and_fits_a_shorter_context():
    assert PromptTail.sized(10**9, 23_040, None).tokens == 1536
    assert PromptTail.sized(40 * 10**9, 32_000, None).tokens == 25_000
    assert PromptTail.sized(40 * 10**9, 32_000, 8192).tokens == 2730


def test_between_one_and_two_tails_are_read():
    lengths = 1, 199, 200, 299, 300
    assert [PromptTail(100).skipped(length) for length in lengths] == [0, 0, 100, 100, 200]


@pytest.mark.parametrize("chunk", [1, 33, 100, 420])
def test_the_model_sees_the_first_token_and_the_tail_as_a_text_of_their_own(draft, chunk):
    def top_k(prompt, tail, chunk):
        source = DraftModelSource(DraftModel(load_model(draft)), tail=tail)
        rows = count_rows(source.model.model)
        info = SequenceInfo(Sampling(vocabulary=200, prompt_length=len(prompt)))
        state = source.start(prompt[:chunk], info)
        for start in range(chunk, len(prompt), chunk):
            finish(source.run({state: [()]}))
            state.commit(prompt[start : start + chunk])
        finish(source.run({state: [()]}))
        return state.tree.root.top_k, sum(rows)

    assert top_k(TEXT, PromptTail(100), chunk) == top_k(TEXT[:1] + TEXT[301:], None, 120)


@pytest.fixture
def short_draft(tmp_path):
    """Its tail has 100 tokens."""
    return random_checkpoint(tmp_path / "short", noise=0.05, max_position_embeddings=300)


def test_the_next_turn_finds_the_tail_in_the_prefix_cache(target, short_draft):
    with LLM(target, draft=short_draft, speculation=CHAIN) as llm:
        rows = count_rows(draft_model_of(llm).model)
        for length, unread in (370, 170), (390, 190 - 160):
            rows.clear()
            llm.generate([TEXT[:length]], SamplingParams(max_tokens=1))
            assert sum(rows) == unread


@pytest.mark.parametrize("tokenizer", ["same", "another"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_prompt_beyond_the_drafts_context_is_drafted_exactly(
    target, short_draft, tokenizer, temperature
):
    if tokenizer == "another":
        make_tokenizer([("a", "b"), ("c", "d")]).save(str(short_draft / "tokenizer.json"))
    params = SamplingParams(
        temperature=temperature, seed=1, max_tokens=40, ignore_eos=True, logprobs=2
    )
    prompts = [TEXT, TEXT[:330]]
    with LLM(target, draft=short_draft, speculation=CHAIN) as llm:
        completions = llm.generate(prompts, params)
        assert holds_no_pages(draft_model_of(llm))
    with LLM(target, speculation="off") as llm:
        assert list(map(essence, completions)) == list(map(essence, llm.generate(prompts, params)))
    for completion in completions:
        assert_accepted_and_rejected([completion])
