"""SSD with a draft model whose tokenizer is not the target's."""

import shutil

import pytest
from msgspec.structs import replace
from support.checkpoints import MERGES, make_tokenizer
from support.commands import draft_worker
from support.engines import drafter_of, essence, holds_no_pages, lockstep_llm

from foredraft import LLM, SamplingParams, Speculation
from foredraft._drafters.ssd import wire
from foredraft._drafters.ssd.handshake import MAX_FOREIGN_TOKENIZERS, TargetTokenizers
from foredraft._text.tokenizer_description import TokenizerDescription

pytestmark = pytest.mark.usefixtures("simulated_clock")

PARAMS = [
    SamplingParams(max_tokens=30, logprobs=1, **settings)
    for settings in (
        {"ignore_eos": True},
        {"ignore_eos": True, "temperature": 0.7, "seed": 1},
        {"regex": "[a-z ]{99}"},
    )
]
PROMPTS = ["hello"] * len(PARAMS)


@pytest.fixture(scope="module")
def other(target, tmp_path_factory):
    """The target's weights, with a tokenizer that lacks its last merge."""
    folder = shutil.copytree(target, tmp_path_factory.mktemp("other") / "model")
    make_tokenizer(MERGES[:-1]).save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def assert_drafts(target):
    with LLM(target, speculation="off", threads=1) as plain:
        expected = list(map(essence, plain.generate(PROMPTS, PARAMS)))

    def check(llm):
        completions = llm.generate(PROMPTS, PARAMS)
        assert list(map(essence, completions)) == expected
        assert drafter_of(llm).status().outages == 0
        assert sum(each.stats.accepted for each in completions) > 0
        return completions

    return check


@pytest.mark.parametrize("draft_tokens", [None, 3])
def test_outcomes_are_guessed_in_the_targets_tokens(target, other, assert_drafts, draft_tokens):
    speculation = Speculation("ssd", draft_tokens=draft_tokens, backup="draft")
    with lockstep_llm(target, draft=other, speculation=speculation, threads=1) as llm:
        link = drafter_of(llm).connection.link
        assert sum(each.stats.outcome_hits for each in assert_drafts(llm)) > 0
    assert holds_no_pages(link.model)
    assert [type(each) for each in link.sent[:2]] == [wire.Hello, wire.DescribedHello]


def test_a_tokenizer_that_the_worker_has_is_not_described(target, draft):
    with lockstep_llm(target, draft=draft, speculation="ssd", threads=1) as llm:
        assert [type(each) for each in drafter_of(llm).connection.link.sent] == [wire.Hello]


def test_local_and_remote_workers_draft(target, other, assert_drafts):
    options = {"speculation": Speculation("ssd", backup="draft"), "threads": 1}
    with LLM(target, draft=other, draft_threads=1, **options) as llm:
        assert_drafts(llm)
    with draft_worker(other) as worker, LLM(target, draft=worker.address, **options) as llm:
        assert_drafts(llm)


def test_a_worker_keeps_few_tokenizers_and_engines_share_them():
    tokenizers = TargetTokenizers("draft", "own", lambda description: object())
    first = wire.DescribedHello("other", None, TokenizerDescription(b"", b"\0"))
    *fitting, extra = (
        replace(first, description=TokenizerDescription(bytes([byte]), b"\1"))
        for byte in range(MAX_FOREIGN_TOKENIZERS + 1)
    )
    pairs = []
    for hello in fitting:
        pairs.append(tokenizers.pair_for(hello, pairs))
    assert tokenizers.pair_for(fitting[0], pairs) is pairs[0]
    with pytest.raises(wire.WireError, match="other tokenizers already"):
        tokenizers.pair_for(extra, pairs)
    assert tokenizers.pair_for(extra, pairs[1:])
