"""Clients that leave, queues that fill, and signals."""

import asyncio
import signal

import openai
import psutil
import pytest
from soak import soak
from support.commands import is_idle, metric, running_and_waiting, served
from support.engines import eventually
from support.sockets import pending

ENDLESS = {"prompt": "a", "ignore_eos": True, "max_tokens": 299_000}


@pytest.fixture(scope="module")
def endless_server(endless):
    with served(endless, "--speculation", "off") as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_is_cancelled_running_or_waiting(endless_server, stream):
    server = endless_server
    with pending(server, ENDLESS | {"n": 64, "stream": stream}):
        eventually(lambda: running_and_waiting(server) == (64, 0))
        with pending(server, ENDLESS | {"stream": stream}):
            eventually(lambda: running_and_waiting(server) == (64, 1))
        eventually(lambda: running_and_waiting(server) == (64, 0))
    eventually(lambda: is_idle(server) and metric(server, "cache_held_pages") == 0)
    assert "Traceback" not in server.log()


def test_a_full_queue_refuses_at_once_and_recovers(endless):
    with served(endless, "--max-queue", 3) as server:
        with pending(server, ENDLESS | {"n": 2}):
            eventually(lambda: running_and_waiting(server) == (2, 0))
            refused = server.http.post("/v1/completions", json={"prompt": "a", "n": 2})
            assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
            assert refused.json()["error"]["code"] == "overloaded"
            assert server.http.post("/v1/completions", json={"prompt": "a"}).is_success
        eventually(lambda: is_idle(server))
        assert server.http.post("/v1/completions", json={"prompt": "a", "n": 9}).is_success


def test_sigterm_lets_answers_finish_and_leaves_no_process(endless, draft):
    with served(endless, "--draft", draft, "--speculation", "ssd") as server:
        [worker] = psutil.Process(server.pid).children()
        stream = server.client.completions.create(
            model="tiny", prompt="a", max_tokens=1500, stream=True, extra_body={"ignore_eos": True}
        )
        server.send_signal(signal.SIGTERM)
        *_, last = stream
        assert (last.choices[0].finish_reason, server.wait(60)) == ("length", 0)
        assert not worker.is_running()
        # The answer must have been running still when the server began to shut down.
        assert server.log().index("Waiting up to") < server.log().index("/v1/completions 200")


def test_answers_that_outlast_the_drain_get_an_error(endless):
    with served(endless, "--drain-seconds", 0) as server:
        stream = server.client.completions.create(
            model="tiny", prompt="a", stream=True, extra_body=ENDLESS
        )
        server.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert server.wait(60) == 0
        assert "Traceback" not in server.log()


def test_a_short_soak_leaves_nothing_behind(target, draft):
    drafting = "--draft", draft, "--speculation", "chain", "--draft-tokens", 2
    with served(target, *drafting, "--kv-cache-tokens", 2048, "--max-queue", 24) as server:
        ends = asyncio.run(soak(server.url, range(200), clients=32))
        assert ends.keys() - {"overloaded"} == {"answered", "dropped", "refused"}
        assert metric(server, "accepted_total") > 0 < metric(server, "rejections_total")
        eventually(lambda: is_idle(server) and metric(server, "cache_held_pages") == 0)
        assert "Traceback" not in server.log()
