"""Slow work on one request holds up no request of another kind, and ends with its client."""

import signal
import threading
from contextlib import ExitStack, contextmanager

import pytest
from support.commands import served, served_in_thread
from support.engines import eventually
from support.grammars import hung_processes, is_alive, no_limits
from support.schemas import CHAINED_REFERENCES, ENDLESS_REGEX, SLOW_NUMBER, TOOLS, tool
from support.sockets import connect, head, pending, reply

from foredraft import ForedraftError
from foredraft._engine.request import InputProcessor
from foredraft._server import async_engine, chat, completions, response
from foredraft._text.tokenizer import Tokenizer

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 2}
SLOW = HELLO | {"seed": 13}  # The patched compiler knows it by its seed.
GRAMMARS = [{"regex": "a"}, {"response_format": {"type": "json_object"}}, {"tools": TOOLS}]


@pytest.fixture(scope="module")
def server(modern):
    with served_in_thread(modern, "off", threads=1) as server:
        yield server


@pytest.fixture
def compiling(monkeypatch):
    """Makes SLOW's grammar compile until it is abandoned, and lists those calls' events."""
    events, make = [], InputProcessor.make

    def make_slowly(self, prompt, params, tool_set=None, abandoned=None, prediction=()):
        if params.seed != SLOW["seed"]:
            return make(self, prompt, params, tool_set, abandoned, prediction)
        events.append(abandoned)
        abandoned.wait(60)
        raise ForedraftError("the request was abandoned")

    monkeypatch.setattr(InputProcessor, "make", make_slowly)
    return events


@contextmanager
def held(monkeypatch, owner, name, when=lambda *_: True):
    """Calls of the function wait until the block ends. Yields the list of those that came."""
    calls, released, function = [], threading.Event(), getattr(owner, name)

    def wait(*arguments):
        if when(*arguments) and not released.is_set():
            calls.append(arguments)
            released.wait(60)
        return function(*arguments)

    monkeypatch.setattr(owner, name, wait)
    try:
        yield calls
    finally:
        released.set()


def status_of(server, body):
    return server.http.post(CHAT, json=body, timeout=30).status_code


def test_slow_grammars_hold_up_neither_plain_requests_nor_quick_grammars(server, compiling):
    with ExitStack() as stack:
        for grammar in GRAMMARS * 3:  # Together they have more choices than the queue has places.
            stack.enter_context(pending(server, SLOW | grammar | {"n": 64}, CHAT))
        eventually(lambda: len(compiling) == 9)
        assert status_of(server, HELLO) == status_of(server, HELLO | {"regex": "b"}) == 200
        assert not any(event.is_set() for event in compiling)
    eventually(lambda: all(event.is_set() for event in compiling), 20)


def test_a_tool_that_overflows_the_compilers_stack_gets_a_400(server):
    response = server.http.post(CHAT, json=HELLO | {"tools": [tool(CHAINED_REFERENCES)]})
    assert (response.status_code, "nested too deeply" in response.text) == (400, True)
    assert status_of(server, HELLO | {"tools": TOOLS}) == 200


@pytest.mark.parametrize("grammar", [{"regex": ENDLESS_REGEX}, {"tools": [tool(SLOW_NUMBER)]}])
def test_a_slow_grammars_process_ends_when_its_client_leaves(server, grammar):
    service = server.engine.service
    with no_limits(), ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(pending(server, HELLO | grammar, CHAT))
        hung = hung_processes(service, 4)
        assert status_of(server, HELLO) == server.http.get("/health").status_code == 200
        assert all(map(is_alive, hung))
    eventually(lambda: not any(map(is_alive, hung)), 20)


def test_waiting_grammars_are_capped_and_dropped_with_their_clients(target, compiling, monkeypatch):
    monkeypatch.setattr(async_engine, "_GRAMMAR_THREADS", 1)
    slow = SLOW | {"regex": "a"}
    with served_in_thread(target, "off", max_queue=2, threads=1) as server:
        pool = server.engine._grammar_pool
        with pending(server, slow, CHAT):
            eventually(lambda: compiling)
            with pending(server, slow, CHAT):
                eventually(lambda: pool._num_jobs == 2)
                assert (status_of(server, slow), status_of(server, HELLO)) == (503, 200)
            eventually(lambda: pool._num_jobs == 1)
        assert status_of(server, HELLO | {"regex": "b"}) == 200
    assert len(compiling) == 1


def test_shutting_down_abandons_grammars_and_tells_their_clients(target, compiling):
    with served_in_thread(target, "off", threads=1) as server:
        connection = pending(server, SLOW | {"regex": "a"}, CHAT)
        eventually(lambda: compiling)
    with connection:
        status, body = reply(connection)
    assert (status, b"shutting_down" in body, compiling[0].is_set()) == (503, True, True)


def test_sigterm_is_obeyed_whatever_clients_do(modern):
    loud = {"prompt": " " * 32_000, "echo": True, "n": 64, "max_tokens": 1}
    with served(modern, "--drain-seconds", 0, "--threads", 1) as server, ExitStack() as stack:
        for data in (b"", b"GET /", head(100) + b"{"):
            stack.enter_context(connect(server, data))
        for stream in (False, True):
            assert stack.enter_context(pending(server, loud | {"stream": stream})).recv(1)
        server.send_signal(signal.SIGTERM)
        assert server.wait(30) == 0
        assert "Traceback" not in server.log()


@pytest.mark.parametrize(
    "long",
    [
        {"messages": [{"role": "user", "content": "7" * 1_000_000}]},
        {"messages": HELLO["messages"] * 100, "chat_template_kwargs": {"eos_token": "7" * 1000}},
    ],
    ids=["body", "template"],
)
def test_long_prompts_are_tokenized_one_at_a_time_beside_short_ones(server, monkeypatch, long):
    tokenizing = held(monkeypatch, Tokenizer, "encode_rendered", lambda _, text: len(text) > 1000)
    with tokenizing as calls, ExitStack() as stack:
        for _ in range(5):
            stack.enter_context(pending(server, long, CHAT))
        eventually(lambda: calls and server.engine._long_pool._num_jobs == 5)
        assert status_of(server, HELLO) == 200
        stack.close()
        eventually(lambda: server.engine.memory.used == 0)
        assert len(calls) == 1


def test_the_first_wait_for_the_tokens_bytes_holds_up_no_plain_request(target, monkeypatch):
    with (
        served_in_thread(target, "off", threads=1) as server,
        held(monkeypatch, InputProcessor, "token_to_bytes") as calls,
        ExitStack() as stack,
    ):
        for _ in range(4):
            stack.enter_context(pending(server, HELLO | {"logprobs": True}, CHAT))
        eventually(lambda: calls)
        assert status_of(server, HELLO) == 200


def test_a_long_body_is_parsed_off_the_event_loop(server, monkeypatch):
    with (
        held(monkeypatch, response, "parse_json", lambda data: len(data) > 1000) as calls,
        pending(server, {"prompt": [1] * 200_000}),
    ):
        eventually(lambda: calls)
        assert status_of(server, HELLO) == 200


@pytest.mark.parametrize(
    ("module", "route", "body"),
    [
        (completions, TEXT, {"prompt": [5] * 100, "echo": True, "logprobs": 20, "stream": True}),
        (completions, TEXT, {"prompt": [5] * 100, "echo": True, "logprobs": 20}),
        (chat, CHAT, HELLO | {"logprobs": True, "top_logprobs": 20, "max_tokens": 50}),
    ],
)
def test_many_logprobs_are_encoded_off_the_event_loop(server, monkeypatch, module, route, body):
    with held(monkeypatch, module, "encoded") as calls:
        connection = pending(server, body | {"ignore_eos": True}, route)
        eventually(lambda: calls)
        assert status_of(server, HELLO) == 200
    with connection:
        assert reply(connection)[0] == 200
