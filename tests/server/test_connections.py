"""Clients that do not send, or do not read."""

import json
import logging
import resource
import sys
import time
from contextlib import ExitStack, suppress

import psutil
import pytest
from support.commands import is_idle, metric, served, served_in_thread
from support.engines import eventually
from support.sockets import HEALTH, connect, head, is_closed, pending, reply

from foredraft._server import limits
from foredraft._server.listening import listen

PLAIN = {"prompt": "a", "max_tokens": 2}
# The response has 2 MB, which is more than the kernel's buffers hold.
LOUD = {"prompt": " " * 32_000, "echo": True, "n": 64, "max_tokens": 2}


@pytest.fixture(scope="module")
def running(modern):
    with served_in_thread(modern, "off", max_queue=64, threads=1) as server:
        yield server


@pytest.fixture
def server(running, caplog):
    yield running
    eventually(lambda: running.engine.memory.used == 0)
    assert [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR] == []


def is_waiting_to_send(server):
    return any(each.flow.write_paused for each in list(server.server_state.connections))


def trickle_until_closed(connection, byte):
    def send():
        with suppress(ConnectionError):
            connection.sendall(byte)
        return is_closed(connection)

    eventually(send, 20)


@pytest.mark.parametrize("is_kept_alive", [False, True])
def test_trickled_headers_have_a_deadline(server, monkeypatch, is_kept_alive):
    monkeypatch.setattr(limits, "HEADER_SECONDS", 0.3)
    with connect(server, HEALTH if is_kept_alive else b"") as connection:
        if is_kept_alive:
            assert reply(connection)[0] == 200
        connection.sendall(b"GET /")
        trickle_until_closed(connection, b"a")


def test_a_silent_connection_is_closed(server, monkeypatch):
    monkeypatch.setattr(limits, "HEADER_SECONDS", 0.1)
    with connect(server) as connection:
        assert connection.recv(1) == b""


def test_the_deadlines_of_a_request_spare_its_answer_and_the_next_request(server, monkeypatch):
    monkeypatch.setattr(limits, "HEADER_SECONDS", 0.3)
    with connect(server, HEALTH) as idle, pending(server, LOUD) as busy:
        assert reply(idle)[0] == 200
        eventually(lambda: is_waiting_to_send(server))
        with connect(server) as silent:
            assert silent.recv(1) == b""
        idle.sendall(HEALTH)
        assert reply(idle)[0] == 200
        assert len(json.loads(reply(busy)[1])["choices"]) == 64


def test_an_idle_connection_is_closed_even_after_an_early_refusal(server, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.1)
    with connect(server, head(2, "/nowhere")) as connection:
        assert reply(connection)[0] == 404
        connection.sendall(b"{}")
        assert connection.recv(1) == b""


@pytest.mark.parametrize(("ending", "status"), [(b"\r\n\r\n", 200), (b"a\r\n\r", 400)])
def test_headers_must_end_within_the_size_limit(server, ending, status):
    start = HEALTH[:-2] + b"Cookie: "
    with connect(server, start.ljust(limits.HEADER_BYTES - 4, b"a") + ending) as connection:
        assert reply(connection)[0] == status


def test_an_unfinished_body_has_a_deadline_whether_or_not_it_is_wanted(server, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.1)
    with connect(server, head(10**6) + b"{") as wanted, connect(server, head(10**9)) as refused:
        assert (reply(wanted)[0], reply(refused)[0]) == (408, 413)
        assert wanted.recv(1) == b""
        trickle_until_closed(refused, b" ")


@pytest.mark.parametrize("route", ["/v1/completions", "/nowhere"])
def test_a_malformed_chunk_logs_no_error(server, route):
    with connect(server, head(None, route) + b"not a size\r\n") as connection:
        assert reply(connection)[0] == 400
    with connect(server, head(None, "/nowhere")) as connection:
        assert reply(connection)[0] == 404
        connection.sendall(b"not a size\r\n")
        assert connection.recv(1) == b""


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_does_not_read_holds_no_place_once_its_answer_is_made(server, stream):
    with pending(server, LOUD | {"stream": stream}):
        eventually(lambda: is_waiting_to_send(server))
        eventually(lambda: is_idle(server))
        assert server.http.post("/v1/completions", json=PLAIN).status_code == 200
        assert is_waiting_to_send(server)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("trickles", [False, True])
def test_sending_has_a_deadline(server, monkeypatch, stream, trickles):
    monkeypatch.setattr(limits, "SEND_SECONDS", 0.2)
    with pending(server, LOUD | {"stream": stream}) as connection:
        received = len(connection.recv(1))
        while server.engine.memory.used:
            received += len(connection.recv(4096)) if trickles else 0
            time.sleep(0.005)
        with suppress(ConnectionError):
            while data := connection.recv(1 << 16):
                received += len(data)
    assert received < 64 * len(LOUD["prompt"])


def test_a_stream_that_falls_behind_is_cancelled_and_told_why(server, monkeypatch):
    monkeypatch.setattr(limits, "UNSENT_PIECES", 200)
    endless = LOUD | {"stream": True, "ignore_eos": True, "max_tokens": 100_000, "temperature": 0}
    with pending(server, endless) as connection:
        eventually(lambda: is_waiting_to_send(server))
        eventually(lambda: is_idle(server))
        *_, last, _ = reply(connection)[1].split(b"\n\n")
    assert json.loads(last.removeprefix(b"data: "))["error"]["code"] == "client_too_slow"


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_idle_clients_neither_use_up_the_descriptors_nor_lock_others_out(endless):
    body = {"prompt": "a", "ignore_eos": True, "max_tokens": 299_000}
    with served(endless, "--speculation", "off", "--threads", 1) as server, ExitStack() as stack:
        psutil.Process(server.pid).rlimit(psutil.RLIMIT_NOFILE, (128, 128))
        working = stack.enter_context(pending(server, body))
        eventually(lambda: metric(server, "running") == 1)
        openings = [b"", b"GET /", head(100) + b"{", HEALTH] * 75
        idle = [stack.enter_context(connect(server, data)) for data in openings]
        with connect(server, HEALTH) as health, pending(server, PLAIN) as plain:
            assert (reply(health)[0], reply(plain)[0]) == (200, 200)
        eventually(lambda: sum(not is_closed(each) for each in idle) < 64, 5)
        assert not is_closed(working)
        assert "Traceback" not in server.log()


def test_a_low_soft_limit_on_descriptors_is_raised():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
        listen("127.0.0.1", 0).close()
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 256
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
