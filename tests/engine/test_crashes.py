"""A failure of the engine itself reaches every caller."""

import weakref
from queue import SimpleQueue
from unittest import mock

import pytest
from support.commands import is_idle, served_in_thread
from support.engines import engine_of, eventually, holds_no_pages

from foredraft import LLM, ForedraftError, SamplingParams
from foredraft._core.records import MAX_BATCH
from foredraft._engine.loop import Engine
from foredraft._engine.sequence import SequenceState

ENDLESS = SamplingParams(ignore_eos=True)
BRIEF = SamplingParams(max_tokens=2, ignore_eos=True)


class Panic(BaseException):
    """What pyo3 raises for a panic in Rust is not an Exception either."""


def panic(*arguments):
    raise Panic("a user's words")


def submit(llm, params, on_event=lambda index: None):
    """Returns the sequences, and a queue of each one's last event with its index."""
    service, ends = llm._service, SimpleQueue()

    def emit(index, event):
        on_event(index)
        if isinstance(event, Exception) or event.completion:
            ends.put((index, event))

    sequences = service.new_sequences([service.inputs.make([5], each) for each in params], emit)
    service.submit(sequences)
    return sequences, ends


@pytest.mark.parametrize("place", ["pass", "schedule", "release", "cancel", "callback"])
def test_a_panic_fails_the_running_the_waiting_and_the_later(target, caplog, place):
    llm, count = LLM(target), MAX_BATCH + 3
    engine, service, model = engine_of(llm), llm._service, weakref.ref(engine_of(llm).model)
    owner, name = {
        "pass": (engine.model, "run"),
        "schedule": (engine.scheduler, "schedule"),
        "release": (engine.scheduler, "_on_evict"),  # The sequence has left both queues by then.
        "cancel": (engine.scheduler, "remove"),
        "callback": (mock.Mock(), "unused"),
    }[place]
    setattr(owner, name, panic)
    del engine, owner
    params = [BRIEF if place == "release" else ENDLESS] + [ENDLESS] * (count - 1)
    sequences, ends = submit(
        llm, params, lambda index: place == "callback" and index == 0 and panic()
    )
    if place == "cancel":
        service.cancel(sequences[:1])

    told = range(place == "callback", count)
    errors = dict(ends.get(timeout=60) for _ in told)
    assert sorted(errors) == list(told)
    for error in errors.values():
        assert type(error) is ForedraftError
        assert "stopped after Panic in panic" in str(error)
    for later in (lambda: llm.generate("hello", BRIEF), service.check_health):
        with pytest.raises(ForedraftError, match="stopped after Panic"):
            later()
    llm.close()
    assert (ends.empty(), model()) == (True, None)
    [logged] = caplog.messages
    assert "words" not in logged


def test_a_server_whose_engine_has_stopped_is_unhealthy_and_still_has_metrics(target):
    body = {"prompt": "hello", "max_tokens": 2}
    with served_in_thread(target) as server, mock.patch.object(Engine, "step", panic):
        assert server.http.get("/health").status_code == 200
        replies = [server.http.post("/v1/completions", json=body) for _ in range(2)]
        for reply in [*replies, server.http.get("/health")]:
            assert reply.status_code >= 500
            assert "Panic" in reply.json()["error"]["message"]
        assert is_idle(server)


def test_a_bug_that_strikes_a_waiting_sequence_fails_that_one(target, monkeypatch):
    reuse_prefix = SequenceState.reuse_prefix

    def fail_for_the_endless(sequence):
        reuse_prefix(sequence)
        assert sequence.request.max_tokens == 2

    with LLM(target) as llm:
        monkeypatch.setattr(SequenceState, "reuse_prefix", fail_for_the_endless)
        _, ends = submit(llm, [ENDLESS, BRIEF])
        events = dict(ends.get(timeout=60) for _ in range(2))
        assert isinstance(events[0], AssertionError)
        assert len(events[1].completion.token_ids) == 2
        eventually(lambda: holds_no_pages(engine_of(llm)))
        llm._service.check_health()


def test_a_callback_that_always_raises_leaves_the_engine_running(target):
    with LLM(target) as llm:
        calls = []
        submit(llm, [ENDLESS], lambda index: calls.append(index) or 1 / 0)
        eventually(lambda: len(calls) >= 2 and holds_no_pages(engine_of(llm)))
        assert len(llm.generate("hello", BRIEF)[0].token_ids) == 2
