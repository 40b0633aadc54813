"""What requests may hold of the server's memory."""

import gc
import json
import socket
import sys
import tracemalloc
from contextlib import ExitStack, contextmanager
from http.client import IncompleteRead

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import is_idle, metric, served, served_in_thread
from support.engines import eventually
from support.modern import CONTEXT
from support.schemas import TOOLS
from support.sockets import HEALTH, connect, head, is_closed, pending, reply

from foredraft._server import limits
from foredraft._server.errors import ApiError
from foredraft._server.json_size import JsonSize
from foredraft._server.memory import RequestMemory

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
JSON = {"Content-Type": "application/json"}
HELLO = [{"role": "user", "content": "hello"}]
PLAIN = {"prompt": "a", "max_tokens": 2}
HUGE = limits.BODY_BYTES - 100


@pytest.fixture(scope="module")
def running(modern):
    with served_in_thread(modern, "off", threads=1) as server:
        yield server


@pytest.fixture
def server(running):
    running.engine.memory = RequestMemory(8 << 20)
    yield running
    eventually(lambda: running.engine.memory.used == 0)


def code_of(response):
    return response.status_code, response.json()["error"]["code"]


def test_unfinished_bodies_leave_room_for_small_requests_and_for_answers(server):
    memory, large = server.engine.memory, PLAIN | {"user": "a" * 1_000_000}
    with ExitStack() as stack:
        for count in range(1, 5):
            stack.enter_context(connect(server, head(HUGE) + b" " * (1 << 20)))
            eventually(lambda count=count: memory.used == count << 20)
        refused = server.http.post(TEXT, json=large)
        assert (*code_of(refused), refused.headers["Retry-After"]) == (503, "overloaded", "1")
        with connect(server, head(HUGE) + b" " * 20_000) as smaller:
            assert reply(smaller)[0] == 503
        for body in (PLAIN, PLAIN | {"prompt": " " * 8000, "echo": True, "n": 32}):
            assert server.http.post(TEXT, json=body).status_code == 200
    eventually(lambda: memory.used == 0)
    assert server.http.post(TEXT, json=large).status_code == 200


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "a", "metadata": [[]] * 40_000},
        {"prompt": [f"{number} " + "7" * 4000 for number in range(64)]},
        {"prompt": [5] * 20_000, "n": 64},
        {"prompt": " " * 60_000, "echo": True, "n": 64},
        {"prompt": [5] * 2000, "echo": True, "logprobs": 20},
    ],
    ids=["parsed", "tokenized", "copied", "echoed", "scored"],
)
def test_a_small_body_is_charged_for_what_it_becomes(server, body):
    assert len(json.dumps(body)) < 300_000
    assert code_of(server.http.post(TEXT, json=body)) == (400, "request_too_large")


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_ends_when_it_outgrows_its_memory(server, stream):
    server.engine.memory = RequestMemory(400_000)
    body = {"prompt": "a", "logprobs": 20, "ignore_eos": True, "max_tokens": 100_000}
    assert "request_too_large" in server.http.post(TEXT, json=body | {"stream": stream}).text
    eventually(lambda: metric(server, "running") == 0)


def test_a_body_is_freed_when_its_request_ends_without_a_garbage_collection(server, monkeypatch):
    size = 500_000
    bodies = [
        {"prompt": "7" * size},
        {"prompt": "a", "unknown": "a" * size},
        PLAIN | {"user": "a" * size},
        PLAIN | {"user": "a" * size, "stream": True},
    ]

    def bytes_in_large_blocks():
        return sum(each.size for each in tracemalloc.take_snapshot().traces if each.size >= size)

    with ExitStack() as stack:
        stack.callback(gc.enable)
        stack.callback(tracemalloc.stop)
        gc.disable()
        tracemalloc.start()
        for body in bodies:
            with pending(server, body) as connection:
                reply(connection)
        with pending(server, bodies[2] | {"max_tokens": 100_000, "ignore_eos": True}):
            eventually(lambda: metric(server, "running") == 1)
        with connect(server, head(HUGE) + b" " * size):
            eventually(lambda: bytes_in_large_blocks() >= size)
        monkeypatch.setattr(limits, "UNSENT_PIECES", 0)  # The error then comes from the engine.
        with pending(server, bodies[3]) as connection:
            assert b"client_too_slow" in reply(connection)[1]
        eventually(lambda: bytes_in_large_blocks() == 0, 10)


def count_objects(value):
    if isinstance(value, dict):
        value = [*value, *value.values()]
    return 1 + sum(map(count_objects, value)) if isinstance(value, list) else isinstance(value, str)


TRICKY = st.text('\\"[{,é')


@given(
    st.recursive(TRICKY | st.integers(), lambda x: st.lists(x) | st.dictionaries(TRICKY, x)),
    st.integers(1, 9),
)
def test_objects_are_counted_wherever_the_chunks_end(value, step):
    data, size = json.dumps(value).encode(), JsonSize()
    for start in range(0, len(data), step):
        size.add(data[start : start + step])
    assert size.objects == count_objects(value)


def chat(**fields):
    return CHAT, {"messages": HELLO} | fields


def text(**fields):
    return TEXT, {"prompt": "a"} | fields


def refusals():
    """Yields a route and a body, and then the status and some words of its refusal."""
    yield text(prompt="a" * limits.BODY_BYTES), 413, "limit"
    yield text(prompt="7" * HUGE), 400, "no room"
    yield text(prompt="qzxj" * (HUGE // 4)), 400, "no room"
    yield text(prompt=["a"] * 63 + ["7" * (HUGE - 999)]), 400, "no room"
    yield text(prompt=[letter + "7" * 2 * CONTEXT for letter in "abcdefghijklmno"]), 400, "no room"
    yield text(prompt=[5] * CONTEXT), 400, "no room"
    yield chat(messages=[{"role": "user", "content": "7" * HUGE}]), 400, "no room"
    yield text(prompt=[[]] * 1_000_000), 400, "objects, arrays and strings"
    yield text(prompt=[5] * 1_300_000), 400, "values"
    nested = '{"a": [' + "[]," * 1_000_000 + "[]]}"
    calls = [{"function": {"name": "f", "arguments": each}} for each in ('{"cut', nested)]
    yield chat(messages=[{"role": "assistant", "tool_calls": calls}]), 400, "objects, arrays"
    yield text(metadata=json.loads("[" * 65 + "]" * 65)), 400, "nested"
    yield text(prompt=["a"] * 65), 400, "limit of 64"
    yield text(stop=["a"] * 17), 400, "stop"
    yield text(stop="a" * HUGE), 400, "stop"
    yield text(regex="a" * HUGE), 400, "regex"
    yield text(logit_bias=dict.fromkeys(range(100_000), 1)), 400, "logit_bias"
    yield text(stop_token_ids=[5] * 100_000), 400, "stop_token_ids"
    yield text(logprobs=21), 400, "logprobs"
    yield text(prompt=[5] * 100_000, n=64, echo=True, logprobs=20), 400, "memory"
    yield chat(tools=TOOLS * limits.TOOLS), 400, "tools"
    yield chat(messages=HELLO * 20_000), 400, "messages"
    repeated = {"eos_token": "7" * 3_000_000}
    yield chat(messages=HELLO * 4096, chat_template_kwargs=repeated), 400, "chat_template_kwargs"


# This runs the command with short deadlines, and the least memory that requests are ever given.
IMPATIENT = """
from foredraft._cli import main
from foredraft._server import async_engine, limits, memory

limits.HEADER_SECONDS = limits.BODY_SECONDS = limits.SEND_SECONDS = limits.KEEP_ALIVE_SECONDS = 4
limits.UNSENT_PIECES, limits.CONNECTIONS = 200, 32
async_engine.RequestMemory = lambda budget: memory.RequestMemory(64 << 20)
main()
"""


@pytest.fixture(scope="module")
def capped(modern):
    """A server that cannot allocate more than 128 MiB beyond what it has after its start."""
    if sys.platform != "linux":
        pytest.skip("needs prlimit")
    flags = "--speculation", "off", "--threads", 1, "--max-queue", 1
    with served(modern, *flags, command=[sys.executable, "-c", IMPATIENT]) as server:
        # These start the threads and build the tables that the server keeps.
        for warm_up in ({"logprobs": 1}, {"prompt": " " * 70_000}):
            assert server.http.post(TEXT, json=PLAIN | warm_up).status_code == 200
        process = psutil.Process(server.pid)
        cap = process.memory_info().data + (128 << 20)
        process.rlimit(psutil.RLIMIT_DATA, (cap, cap))
        server.cpu_seconds = lambda: sum(process.cpu_times()[:2])
        yield server
        assert "Traceback" not in server.log()


def test_each_refusal_takes_little_memory_and_little_work(capped):
    server, endless = capped, PLAIN | {"max_tokens": 100_000, "ignore_eos": True, "temperature": 0}
    loud = {"prompt": " " * 32_000, "echo": True, "n": 64, "max_tokens": 1}

    @contextmanager
    def cheaply(what):
        before = server.cpu_seconds()
        with ExitStack() as connections:
            yield connections.enter_context
        assert server.cpu_seconds() - before < 3, what

    with cheaply("connections") as keep:
        first, *_, last = [keep(connect(server)) for _ in range(40)]
        last.sendall(HEALTH)
        assert (reply(last)[0], is_closed(first)) == (200, True)
    with cheaply("headers") as keep:
        assert reply(keep(connect(server, b"GET /".ljust(limits.HEADER_BYTES, b"a"))))[0] == 400
    with cheaply("the queue") as keep:
        keep(pending(server, endless))
        eventually(lambda: not is_idle(server))
        assert code_of(server.http.post(TEXT, json=PLAIN)) == (503, "overloaded")
    eventually(lambda: is_idle(server))
    with cheaply("unread chunks") as keep:
        stream = keep(pending(server, endless | loud | {"max_tokens": 9999, "stream": True}))
        # The headers are sent before the engine has the request, when it still looks idle.
        eventually(lambda: b"data:" in stream.recv(1024, socket.MSG_PEEK))
        eventually(lambda: is_idle(server))
        assert b"client_too_slow" in reply(stream)[1]
    with cheaply("long prompts") as keep:
        long = [keep(pending(server, {"prompt": "7" * 2 * CONTEXT})) for _ in range(3)]
        assert {reply(each)[0] for each in long} == {400, 503}
    with cheaply("deadlines and uploads") as keep:
        deaf, silent = keep(pending(server, loud)), keep(connect(server))
        idle = keep(connect(server, HEALTH))
        deaf.recv(1, socket.MSG_PEEK)
        uploads = [keep(connect(server, head(HUGE) + b" " * (HUGE - 1))) for _ in range(16)]
        assert {reply(each)[0] for each in uploads} == {408, 503}
        assert (reply(idle)[0], idle.recv(1), silent.recv(1)) == (200, b"", b"")
        with pytest.raises(IncompleteRead):
            reply(deaf)
    with cheaply("the content type"):
        assert server.http.post(TEXT, content=b" " * HUGE).status_code == 415
    for (route, body), status, words in refusals():
        with cheaply(words):
            response = server.http.post(route, json=body)
            assert (response.status_code, words in response.text) == (status, True), response.text
    assert server.http.post(TEXT, json=PLAIN).status_code == 200


def test_large_requests_neither_keep_out_a_smaller_one_nor_end_its_answer():
    memory = RequestMemory(64 << 20)
    with memory.claim() as answering, memory.claim() as large, memory.claim() as new:
        answering.grow(1 << 20)
        large.grow(47 << 20)
        with pytest.raises(ApiError, match="full"):
            new.grow(5 << 20)
        new.grow(4 << 20)
        with pytest.raises(ApiError, match="full"):
            answering.grow(1)
        answering.grow(3 << 20, "answer")
