"""A drafter that raises costs speed and nothing else."""

import threading
from unittest import mock

import pytest
from support.engines import (
    draft_model_of,
    drafter_of,
    engine_of,
    essence,
    eventually,
    holds_no_pages,
    lockstep_llm,
)

from foredraft import LLM, ForedraftError, SamplingParams, Speculation
from foredraft._core.records import Draft, DraftRequest, Prices, Sampling
from foredraft._drafters import outages
from foredraft._drafters.guard import GuardedDrafter
from foredraft._drafters.none import NoDrafter
from foredraft._drafters.sources.lookup import LookupSource

PARAMS = SamplingParams(max_tokens=30, ignore_eos=True, seed=1)
PROMPTS = [[7] * 40, [8, 9] * 20, [5, 6, 4] * 20]


class Panic(BaseException):
    """What pyo3 raises for a panic in Rust is not an Exception either."""


@pytest.fixture(scope="module")
def expected(target):
    with LLM(target, speculation="off") as llm:
        return list(map(essence, llm.generate(PROMPTS, PARAMS)))


def drafting_llm(target, draft, method):
    draft = None if method == "lookup" else draft
    return lockstep_llm(target, draft=draft, speculation=Speculation(method, draft_tokens=3))


def fail_when(owner, name, condition, error=MemoryError):
    sound = getattr(owner, name)

    def call(argument, *others):
        if condition(argument):
            raise error("a user's words")
        return sound(argument, *others)

    setattr(owner, name, call)


@pytest.mark.parametrize("error", [MemoryError, Panic])
@pytest.mark.parametrize("method", ["lookup", "tree", "ssd"])
def test_only_the_sequence_at_fault_loses_its_drafts(
    target, draft, expected, caplog, method, error
):
    def is_poisoned(requests):
        return any(each.budget and each.tokens[0] == 7 for each in requests)

    with drafting_llm(target, draft, method) as llm:
        sound = llm.generate(PROMPTS, PARAMS)
        fail_when(drafter_of(llm), "propose", is_poisoned, error)
        answers = llm.generate(PROMPTS, PARAMS)
        assert list(map(essence, answers)) == expected
        assert all(each.stats.drafted for each in sound)
        assert [each.stats.drafted > 0 for each in answers] == [False, True, True]
        assert method == "lookup" or holds_no_pages(draft_model_of(llm))
        assert llm._service.status().drafter == (False, 1)
    [warning] = caplog.messages
    assert error.__name__ in warning
    assert "words" not in warning


def test_a_draft_pass_that_fails_leaves_nothing_behind(modern, modern_draft, caplog):
    long = SamplingParams(max_tokens=4 * outages.RECOVERY_ROUNDS + 8, ignore_eos=True)
    with drafting_llm(modern, modern_draft, "tree") as llm:
        [sound], model = llm.generate("hello", PARAMS), draft_model_of(llm)
        for outage in (1, 2):
            with mock.patch.object(model.model, "run", side_effect=MemoryError):
                for _ in range(2):
                    assert essence(llm.generate("hello", PARAMS)[0]) == essence(sound)
            assert holds_no_pages(model)
            assert (len(caplog.messages), llm._service.status().drafter) == (
                outage,
                (False, outage),
            )
            if outage == 1:
                assert llm.generate("hello", long)[0].stats.accepted
                assert llm._service.status().drafter.is_up


def test_a_source_that_cannot_start_leaks_none_of_the_draft_models_shared_pages(target, draft):
    with drafting_llm(target, draft, "auto") as llm:
        [sound] = llm.generate(PROMPTS[:1], PARAMS)
        assert draft_model_of(llm).pools.pages.idle_pages
        with mock.patch.object(LookupSource, "start", side_effect=MemoryError):
            assert essence(llm.generate(PROMPTS[:1], PARAMS)[0]) == essence(sound)
        assert holds_no_pages(draft_model_of(llm))


def test_a_batch_that_is_too_large_is_made_smaller_and_not_rebuilt_in_every_round(
    target, draft, expected
):
    sizes = []
    with drafting_llm(target, draft, "chain") as llm:
        fail_when(drafter_of(llm), "propose", lambda some: sizes.append(len(some)) or len(some) > 2)
        answers = llm.generate(PROMPTS, PARAMS)
    assert list(map(essence, answers)) == expected
    assert [each.stats.drafted > 0 for each in answers] == [True, True, False]
    assert sizes.count(3) == 1


@pytest.mark.parametrize("error", [MemoryError, Panic])
@pytest.mark.parametrize("method", ["chain", "ssd"])
def test_a_release_that_fails_loses_no_answer_and_no_page(
    target, draft, expected, caplog, method, error
):
    tried = set()
    with drafting_llm(target, draft, method) as llm:
        fail_when(
            drafter_of(llm), "release", lambda id_: not (id_ in tried or tried.add(id_)), error
        )
        assert list(map(essence, llm.generate(PROMPTS, PARAMS))) == expected
        assert holds_no_pages(draft_model_of(llm))
    assert (len(tried), len(caplog.messages)) == (3, 1)


def test_closing_in_the_middle_of_a_draft_is_no_outage(target, draft, caplog):
    llm, is_drafting, errors = drafting_llm(target, draft, "chain"), threading.Event(), []
    engine, model = engine_of(llm), draft_model_of(llm).model
    run = model.run

    def run_when_halted(batch):
        is_drafting.set()
        eventually(lambda: llm._service._engine_thread._closed)
        try:
            return run(batch)
        except Exception as error:
            errors.append(error)
            raise

    model.run = run_when_halted
    threading.Thread(target=lambda: is_drafting.wait(60) and llm.close()).start()
    with pytest.raises(ForedraftError, match="closed"):
        llm.generate("hello", PARAMS)
    assert errors
    assert (caplog.messages, engine.drafter.status()) == ([], (True, 0))


def test_many_outages_are_all_counted_but_do_not_flood_the_log(caplog, monkeypatch):
    now, guard = [0.0], GuardedDrafter(NoDrafter())
    monkeypatch.setattr(outages, "monotonic", lambda: now[0])
    request = DraftRequest(0, [5], Sampling(vocabulary=9, prompt_length=1), 1)

    def fail_and_recover():
        with mock.patch.object(guard.inner, "propose", side_effect=MemoryError):
            assert guard.propose([request], Prices.fixed(1)) == [Draft()]
        guard.release(0)
        for _ in range(outages.RECOVERY_ROUNDS):
            guard.propose([request], Prices.fixed(1))

    for _ in range(20):
        fail_and_recover()
    assert (len(caplog.messages), guard.status()) == (5, (True, 20))
    now[0] += 601
    fail_and_recover()
    assert len(caplog.messages) == 6
