"""Drafts from earlier answers, and from the target's earlier logits."""

from random import Random
from unittest import mock

import pytest
from support.checkpoints import EOS, ids, reciting_checkpoint
from support.engines import drafter_of, essence

from foredraft import LLM, SamplingParams, Speculation
from foredraft._core.records import (
    Draft,
    DraftRequest,
    Prices,
    SampleRequest,
    Sampling,
    TopK,
    Verification,
)
from foredraft._drafters.local import LocalDrafter
from foredraft._drafters.sources import lookup
from foredraft._drafters.sources.earlier_answers import EarlierAnswersSource
from foredraft._drafters.sources.recycling import SuccessorTable
from foredraft._drafters.state import SourceSet, TreeConfig

SAMPLING = Sampling(vocabulary=5000, prompt_length=1)
SCRIPT = [*ids("ABCDEFGHIJKLMNOPQRSTUVW"), EOS]


def model_free(remembers=True):
    return LocalDrafter(SourceSet(None, model_free=True, remembers=remembers), TreeConfig())


def drafted(drafter, text, number=0):
    return drafter.propose([DraftRequest(number, text, SAMPLING, 5)], Prices.fixed(5))[0]


def answer(drafter, text):
    """Runs a whole sequence, and returns the tokens of its last draft."""
    for end in (*range(1, len(text), 20), len(text)):
        draft = drafted(drafter, text[:end])
    drafter.release(0)
    return list(draft.tokens)


@pytest.mark.parametrize("remembers", [True, False])
def test_an_earlier_answer_is_drafted_only_by_a_drafter_that_remembers_it(remembers):
    drafter, text = model_free(remembers), list(range(100))
    answer(drafter, text)
    assert answer(model_free(), [7, 50, 51, 52]) == []
    assert answer(drafter, [7, 50, 51, 52]) == (text[53:58] if remembers else [])


def test_a_draft_ends_with_the_earlier_answer():
    drafter = model_free()
    answer(drafter, list(range(100)))
    answer(drafter, list(range(200, 300)))
    assert answer(drafter, [7, 95, 96, 97]) == [98, 99]


def test_old_answers_make_room_for_new_ones_within_the_pool(monkeypatch):
    monkeypatch.setattr(lookup, "INDEX_POOL", pool := lookup.IndexPool(4000))
    drafter, texts = model_free(), [Random(n).sample(range(5000), 150) for n in range(20)]
    for text in texts:
        answer(drafter, text)
        assert pool.used <= pool.capacity // 4
    assert answer(drafter, texts[-1][:9]) == texts[-1][9:14]
    assert answer(drafter, texts[0][:9]) == []
    del drafter
    assert pool.used == 0


def observe(drafter, draft, number=0):
    """Shows a pass that rejects the draft. Row i's best tokens are 100 + i and 200 + i."""
    logits = mock.Mock()
    logits.queue_top_k.side_effect = lambda requests, count, noisy: (
        lambda: [TopK([100 + each.row, 200 + each.row], [0.0, -1.0], 2) for each in requests]
    )
    samples = [SampleRequest(row, SAMPLING, 0) for row in range(1 + len(draft.tokens))]
    drafter.observe([Verification(number, draft, samples, [])], logits)
    return logits.queue_top_k.call_args.args[0]


@pytest.mark.parametrize("remembers", [True, False])
def test_a_rejected_row_is_recycled_for_others_only_by_a_drafter_that_remembers(remembers):
    drafter = model_free(remembers)
    drafted(drafter, [1])
    observe(drafter, Draft.chain([2, 3]))
    # The calibration is about to test the table on this pass's tokens, so it may not have them yet.
    assert drafted(drafter, [1, 2]).tokens == ()
    observe(drafter, Draft())
    assert drafted(drafter, [1, 2, 3]).tokens == (102, 202)
    assert drafted(drafter, [3], number=1).tokens == ((102, 202) if remembers else ())


def test_a_large_draft_has_few_rows_read():
    drafter = model_free()
    drafted(drafter, [1])
    assert len(observe(drafter, Draft.chain(range(48)))) == 8


def test_the_table_averages_rows_and_forgets_the_oldest_token():
    table = SuccessorTable(2)
    for token, successor in [(1, 7), (2, 7), (1, 7), (1, 8), (3, 7)]:
        table.add(token, TopK([successor], [5.0], 1))
    assert list(table.entries) == [1, 3]
    assert list(table.entries[1].tokens) == [7, 8]
    assert list(table.entries[1].probabilities) == pytest.approx([2 / 3, 1 / 3])


@pytest.mark.parametrize(
    ("rule", "prefix_cache_tokens", "gains"),
    [("shared-noise", None, True), ("shared-noise", 0, False), ("ratio", None, False)],
)
def test_an_engine_remembers_only_with_a_prefix_cache_and_shared_noise(
    tmp_path, rule, prefix_cache_tokens, gains
):
    speculation = Speculation("lookup", draft_tokens=8, acceptance=rule)
    options = {"speculation": speculation, "prefix_cache_tokens": prefix_cache_tokens}
    with LLM(reciting_checkpoint(tmp_path, SCRIPT), threads=1, **options) as llm:
        first, second = (llm.generate([SCRIPT[:1]], SamplingParams())[0] for _ in range(2))
    assert essence(first) == essence(second)
    assert first.stats.accepted == 0
    assert second.stats.accepted > 15 if gains else second.stats.accepted == 0


@pytest.mark.parametrize(("prefix_cache_tokens", "is_small"), [(64, True), (None, False)])
def test_a_small_prefix_cache_also_limits_the_earlier_answers(
    target, prefix_cache_tokens, is_small
):
    params = SamplingParams(max_tokens=60, ignore_eos=True)
    with LLM(target, prefix_cache_tokens=prefix_cache_tokens) as llm:
        for number in range(12):
            llm.generate(str(number), params)
        sources = drafter_of(llm).sources.sources
        [earlier] = [each for each in sources if isinstance(each, EarlierAnswersSource)]
        kept = sum(map(len, earlier.indexes))
    assert 128 <= kept <= 256 if is_small else kept > 600
