"""Cancelling, failing and closing."""

import gc
import multiprocessing
import threading
import weakref

import psutil
import pytest
from support.checkpoints import edit_tensors
from support.engines import (
    METHODS,
    draft_model_of,
    drafter_of,
    engine_of,
    essence,
    eventually,
    holds_no_pages,
    lockstep_llm,
)

from foredraft import LLM, ForedraftError, SamplingParams

ENDLESS = SamplingParams(ignore_eos=True)
BRIEF = SamplingParams(max_tokens=5, ignore_eos=True)


def slow_down(llm):
    """Lets the engine take a pass only for each release of the semaphore returned."""
    model, permits = engine_of(llm).model, threading.Semaphore(0)
    run = model.run
    model.run = lambda batch: permits.acquire(timeout=60) and run(batch)
    return permits


@pytest.mark.usefixtures("simulated_clock")
@pytest.mark.parametrize("method", METHODS)
def test_closing_a_stream_frees_its_pages_in_the_drafter_too(target, draft, method):
    with lockstep_llm(target, draft=draft, speculation=method) as llm:
        engine, permits = engine_of(llm), slow_down(llm)
        stream = llm.stream("hello", ENDLESS)
        permits.release(3)
        next(stream), next(stream)
        owners = [engine] if method in ("off", "lookup") else [engine, draft_model_of(llm)]
        assert not any(map(holds_no_pages, owners))
        stream.close()
        permits.release(2)  # Far too few to finish the answer.
        eventually(lambda: all(map(holds_no_pages, owners)))


def test_closing_fails_running_requests_and_refuses_new_ones(target):
    llm = LLM(target)
    permits, stream = slow_down(llm), llm.stream("hello", ENDLESS)
    permits.release()
    next(stream)
    threading.Timer(0.2, permits.release).start()
    llm.close()
    with pytest.raises(ForedraftError, match="closed"):
        list(stream)
    with pytest.raises(ForedraftError, match="closed"):
        llm.generate("again")
    llm.close()


def test_closing_frees_the_model(target, draft):
    llm = LLM(target, draft=draft)
    llm.generate("hello", BRIEF)
    model = weakref.ref(engine_of(llm).model)
    llm.close()
    assert model() is None


def test_an_llm_that_is_garbage_stops_its_worker(target, draft):
    llm = LLM(target, draft=draft, speculation="ssd")
    worker = psutil.Process(drafter_of(llm).connection.link.process.pid)
    del llm
    gc.collect()
    eventually(lambda: not worker.is_running())


def test_a_failed_pass_reaches_its_caller_and_the_engine_lives_on(target):
    with LLM(target) as llm:
        [expected] = llm.generate("hello", BRIEF)
        model = engine_of(llm).model
        model.run = lambda batch: 1 / 0
        with pytest.raises(ZeroDivisionError):
            llm.generate("hello", BRIEF)
        del model.run
        assert llm.generate("hello", BRIEF)[0].token_ids == expected.token_ids
        assert holds_no_pages(engine_of(llm))


@pytest.mark.parametrize("method", ["off", "auto", "ssd"])
@pytest.mark.parametrize("stage", ["pass", "text"])
def test_one_requests_failure_touches_no_other(target, draft, method, stage):
    poison, prompts = [7] * 9, ["one", "another", "a third"]
    params = SamplingParams(max_tokens=20, ignore_eos=True)
    with lockstep_llm(target, draft=draft, speculation=method) as llm:
        expected = llm.generate(prompts, params)
        engine, tokenizer = engine_of(llm), llm._service.tokenizer
        owner, name, is_poisoned = {
            "pass": (engine.model, "run", lambda batch: any(s.tokens == poison for s in batch)),
            "text": (tokenizer, "decode", lambda tokens: tokens[:-1] == poison[-4:]),
        }[stage]
        sound = getattr(owner, name)
        setattr(owner, name, lambda x, *a, **k: 1 / 0 if is_poisoned(x) else sound(x, *a, **k))
        ends, service = {}, llm._service
        requests = llm._calls.generate([*prompts, poison], params).requests
        service.submit(service.new_sequences(requests, ends.__setitem__))
        eventually(lambda: len(ends) == 4 and all(ends[index].completion for index in range(3)))
        assert isinstance(ends[3], ZeroDivisionError)
        assert [essence(ends[index].completion) for index in range(3)] == list(
            map(essence, expected)
        )
        assert holds_no_pages(engine)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.0.mlp.up_proj.weight"])
def test_damaged_weights_give_an_error_and_no_garbage(copy, quantize, name):
    edit_tensors(copy, lambda tensors: tensors[name].put(5, float("nan")))
    with LLM(copy, quantize=quantize) as llm, pytest.raises(ForedraftError, match="not finite"):
        llm.generate("hello", BRIEF)


@pytest.mark.parametrize("method", ["chain", "ssd"])
def test_a_damaged_draft_costs_only_speed(target, copy, method):
    edit_tensors(copy, lambda tensors: tensors["model.norm.weight"].fill(float("nan")))
    with lockstep_llm(target, draft=copy, speculation=method) as llm, LLM(target) as plain:
        assert llm.generate("hi", BRIEF)[0].token_ids == plain.generate("hi", BRIEF)[0].token_ids


def test_a_long_prompt_shares_its_passes_with_a_running_answer(target):
    with LLM(target, speculation="off") as llm:
        model, shapes = engine_of(llm).model, []
        run = model.run
        model.run = lambda batch: shapes.append([len(s.tokens) for s in batch]) or run(batch)
        llm.generate([[5] * 6, [6] * 700], SamplingParams(max_tokens=3, ignore_eos=True))
    assert shapes == [[6, 250], [1, 33], [1, 33], [256], [128], [1], [1]]


@pytest.mark.parametrize(("cache", "prompt"), [(20_000, [6] * 5), (512, [6] * 150)])
def test_one_call_with_many_sequences_keeps_no_other_waiting(target, cache, prompt):
    """The first call's sequences fill the batch, or the KV cache."""
    params = SamplingParams(max_tokens=200, ignore_eos=True, temperature=1, seed=0)
    with LLM(target, speculation="off", kv_cache_tokens=cache) as llm:
        service, permits, events = llm._service, slow_down(llm), []
        choices = service.inputs.make([5] * 5, params).choices(70)
        service.submit(service.new_sequences(choices, lambda *event: events.append(event)))
        permits.release(3)
        eventually(lambda: events)
        ends, request = {}, service.inputs.make(prompt, BRIEF)
        service.submit(service.new_sequences([request], ends.__setitem__))
        permits.release(20)  # These are far too few for any of the first call's answers.
        eventually(lambda: ends and ends[0].completion, 30)
        assert not any(piece.completion for _, piece in events)
        permits.release(10**4)
        assert essence(ends[0].completion) == essence(llm.generate([prompt], BRIEF)[0])


def test_a_prompt_that_needs_the_whole_cache_waits_for_one_sequence_of_another_call(target):
    with LLM(target, speculation="off", kv_cache_tokens=256) as llm:
        service, permits, order = llm._service, slow_down(llm), []
        for prompt, count in (([5] * 5, 8), ([6] * 245, 1)):
            requests = service.inputs.make(prompt, BRIEF).choices(count)
            service.submit(service.new_sequences(requests, lambda _, piece: order.append(piece)))
        permits.release(1000)
        eventually(lambda: sum(bool(piece.completion) for piece in order) == 9)
    lengths = [len(piece.completion.prompt_token_ids) for piece in order if piece.completion]
    assert lengths[:2] == [5, 245]


def test_a_forked_child_gets_an_error_and_leaves_the_parent_alone(target):
    def child():
        with llm, pytest.raises(ForedraftError, match="fork"):
            llm.generate("hello", BRIEF)

    with LLM(target) as llm:
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(60)
        assert process.exitcode == 0
        assert len(llm.generate("hello", BRIEF)[0].token_ids) == 5
