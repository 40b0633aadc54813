"""The worker's loop, stepped by hand, with raw sockets as its engines."""

import random
from unittest import mock

import pytest
import zmq
from msgspec.structs import replace
from support.checkpoints import EOS, ids
from support.engines import eventually, holds_no_pages
from support.schemas import ENDLESS_REGEX

from foredraft._backends.backend import Placement
from foredraft._core.records import Grammar, Sampling
from foredraft._drafters.ssd import server as server_module
from foredraft._drafters.ssd import wire
from foredraft._drafters.ssd.listener import Listener
from foredraft._runtime.worker import build_worker
from foredraft._text.grammar import pool
from foredraft._text.grammar.matcher import WaitBudget

SETTINGS = wire.DraftSettings(
    draft_tokens=3,
    depth=3,
    shape="chain",
    lookup=False,
    acceptance="shared-noise",
    outcomes=4,
    fan_out="adaptive",
    downweight=1,
    trace=False,
)
SAMPLING = Sampling(vocabulary=261, prompt_length=3)
UPDATE = wire.Update(0, [5, 6, 7], SAMPLING, 3, None)


def round_of(*updates, number=1):
    return wire.Round(number, list(updates), 0, [-1.0] * 3)


@pytest.fixture
def server(draft, monkeypatch):
    monkeypatch.setattr(server_module, "_HEARTBEAT_SECONDS", 0.005)
    context = zmq.Context()

    def connect(greeted=True):
        engine = context.socket(zmq.DEALER)
        engine.connect(listener.address)
        if greeted:
            assert ask(server, engine, server.hello) == wire.Welcome(wire.offer(str(draft)))
        return engine

    with Listener("tcp://127.0.0.1:0", None) as listener:
        server = build_worker(listener, str(draft), Placement(), 1, 4096, None).server
        server.connect, server.hello = connect, wire.Hello(server._tokenizers.fingerprint, SETTINGS)
        yield server
        context.destroy(linger=0)


def ask(server, engine, message):
    """The first answer that is not a heartbeat or a speculation cache."""
    engine.send(message if isinstance(message, bytes) else wire.encode(message))
    while True:
        eventually(lambda: server.step() or engine.poll(0))
        answer = wire.decode(engine.recv_multipart(), wire.TO_ENGINE)
        if not isinstance(answer, wire.Alive | wire.Speculations):
            return answer


def test_engines_do_not_share_sequences(server):
    first, second, third = (server.connect() for _ in range(3))
    drafts = ask(server, first, round_of(UPDATE)).drafts
    assert ask(server, second, round_of(replace(UPDATE, tokens=[9, 9, 9]))).drafts != drafts
    assert ask(server, third, round_of(UPDATE)).drafts == drafts


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (b"GET / HTTP/1.1", "protocol"),
        (b"foredraft/3 anything", "version 3 met version 2"),
        (b"foredraft/1 \xc1", "malformed"),
        (wire.Welcome("backwards"), "malformed"),
        (wire.Hello("another", SETTINGS), "another tokenizer"),
        (wire.Hello("", replace(SETTINGS, outcomes=10**6)), "outcomes"),
        (round_of(UPDATE, number=1), "out of order"),
        (wire.Round(2, [], 0, [float("nan")]), "malformed"),
        (
            round_of(wire.Update(0, [5], None, 3, wire.WireDraft((5, 6), (-1,))), number=2),
            "not a tree",
        ),
        (
            round_of(wire.Update(0, [5], None, 3, wire.WireDraft((5,), (-2,))), number=2),
            "not a tree",
        ),
        (round_of(UPDATE, UPDATE, number=2), "twice"),
        (round_of(UPDATE, number=2), "first update"),
        (round_of(replace(UPDATE, sequence=1, sampling=None), number=2), "first update"),
        (round_of(wire.Update(0, [], None, 3, None), number=2), "malformed"),
        (round_of(wire.Update(0, [261], None, 3, None), number=2), "out of range"),
        (round_of(wire.Update(0, [5], None, 10**6, None), number=2), "malformed"),
        (
            round_of(
                wire.Update(0, [5], None, 3, wire.WireDraft((5, 5, 5, 5), (-1, 0, 1, 2))), number=2
            ),
            "too long",
        ),
        (round_of(*(replace(UPDATE, sequence=n + 1) for n in range(64)), number=2), "at once"),
        (
            round_of(wire.Update(1, [5], replace(SAMPLING, temperature=-1), 3, None), number=2),
            "malformed",
        ),
    ],
)
def test_a_bad_message_is_refused_and_harms_no_other_engine(server, message, reason):
    good, bad = server.connect(), server.connect()
    expected = ask(server, bad, round_of(UPDATE)).drafts
    assert reason in ask(server, bad, message).reason
    assert holds_no_pages(server.model)
    assert ask(server, good, round_of(UPDATE)).drafts == expected


def test_text_beyond_the_models_context_is_not_indexed(server):
    engine, hello = server.connect(greeted=False), server.hello
    ask(server, engine, replace(hello, settings=replace(SETTINGS, lookup=True)))
    for number, sampling in ((1, SAMPLING), (2, None)):
        update = wire.Update(0, [5, 6] * 100_000, sampling, 3, None)
        assert ask(server, engine, round_of(update, number=number)).drafts == [wire.WireDraft()]
    [speculator] = server.engines.values()
    assert speculator.sequences[0].state.length == server.model.model.max_context + 1


def test_an_engine_must_say_hello_first(server):
    assert "hello" in ask(server, server.connect(greeted=False), round_of(UPDATE)).reason


def test_an_oversized_message_ends_the_connection(server):
    engine = server.connect()
    ask(server, engine, round_of(UPDATE))
    engine.send(b"x" * (wire.MAX_MESSAGE_BYTES + 1))
    eventually(lambda: server.step() or not server.engines)
    assert holds_no_pages(server.model)


def test_mutated_messages_never_stop_the_worker(server):
    rng, engine = random.Random(0), server.connect()
    sampling = replace(SAMPLING, temperature=1.0, top_k=5, bias=((3, 1.0),), presence_penalty=1.0)
    valid = wire.encode(
        round_of(wire.Update(0, [5, 6, 7], sampling, 3, wire.WireDraft((8, 9), (-1, 0))))
    )
    for _ in range(500):
        mutant = bytearray(valid)
        mutant[rng.randrange(len(mutant))] = rng.randrange(256)
        engine.send(mutant)
        for _ in range(3):
            server.step()
        while not isinstance(ask(server, engine, server.hello), wire.Welcome):
            pass
    assert len(ask(server, server.connect(), round_of(UPDATE)).drafts[0].tokens) == 3


def test_the_state_of_an_engine_that_vanished_is_freed(server):
    engine = server.connect()
    ask(server, engine, round_of(UPDATE))
    assert not holds_no_pages(server.model)
    engine.close(linger=0)
    eventually(lambda: server.step() or not server.engines)
    assert holds_no_pages(server.model)


def test_engines_that_left_make_room_for_new_ones(server, monkeypatch):
    monkeypatch.setattr(server_module, "MAX_ENGINES", 2)
    leaving, _staying, late = server.connect(), server.connect(), server.connect(greeted=False)
    assert "2 engines" in ask(server, late, server.hello).reason
    leaving.close(linger=0)
    eventually(lambda: isinstance(ask(server, late, server.hello), wire.Welcome))


def test_a_failure_in_one_engines_work_ends_that_engine_alone(server, monkeypatch):
    good, bad = server.connect(), server.connect()
    with monkeypatch.context() as patch:
        patch.setattr(server.model.model, "run", lambda batch: 1 / 0)
        assert "division" in ask(server, bad, round_of(UPDATE)).reason
    assert holds_no_pages(server.model)
    assert ask(server, good, round_of(UPDATE)).drafts


@pytest.mark.parametrize(
    "grammar",
    [
        pytest.param(Grammar("start: <[400]> /.*/", (EOS,)), id="a tag that the draft lacks"),
        pytest.param(Grammar("start: /.*/", (400,)), id="an end token that the draft lacks"),
        pytest.param(Grammar(f"start: /{ENDLESS_REGEX}/", (EOS,)), id="a mask that never comes"),
    ],
)
def test_a_grammar_that_fails_here_costs_only_its_own_drafts(server, grammar, monkeypatch):
    monkeypatch.setattr(pool, "SMALL_CPU_SECONDS", 600)
    engine, other = server.connect(), server.connect()
    constrained = replace(SAMPLING, vocabulary=500, grammar=grammar)
    sound = replace(SAMPLING, grammar=Grammar("start: /[a-z]+/", (EOS,)))
    updates = [replace(UPDATE, sampling=constrained), replace(UPDATE, sequence=1, sampling=sound)]
    ask(server, engine, round_of(*updates))
    [speculator] = (each for each in server.engines.values() if each.sequences)
    failing, working = (each.matcher for each in speculator.sequences.values())
    is_slow = ENDLESS_REGEX in grammar.lark
    eventually(lambda: working.poll() and (is_slow or failing.poll()))

    assert ask(server, other, round_of(UPDATE)).drafts[0].tokens
    later = [replace(each, tokens=ids("a"), sampling=None) for each in updates]
    with mock.patch.object(working, "wait_budget", WaitBudget(600)):
        drafts = ask(server, engine, round_of(*later, number=2)).drafts
    assert [bool(each.tokens) for each in drafts] == [False, True]
    assert (failing.error is None) == is_slow
    speculator.close()


def test_a_worker_rests_once_a_sequence_that_waited_for_its_mask_is_released(server):
    engine = server.connect()
    sampling = replace(SAMPLING, grammar=Grammar(f"start: /{ENDLESS_REGEX}/", (EOS,)))
    ask(server, engine, round_of(replace(UPDATE, sampling=sampling)))
    engine.send(wire.encode(wire.Release(0)))
    [speculator] = server.engines.values()
    eventually(lambda: server.step() or not (speculator.sequences or speculator.is_busy), 10)
