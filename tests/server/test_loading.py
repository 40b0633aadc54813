"""A server whose model has yet to load."""

import re
import signal
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest
from support.engines import eventually
from support.sockets import HEALTH, connect, head, is_closed, reply

# This runs the command with a load that waits for stdin to close. The first argument is code that
# changes the server's limits.
HELD = """
import sys
from foredraft._cli import main
from foredraft._runtime.service import Service
from foredraft._server import limits

def load_when_released(*arguments, load=Service.__init__):
    try:
        print("The load is held", file=sys.stderr)
        sys.stdin.read()
    finally:
        print("The load has cleaned up", file=sys.stderr)
    load(*arguments)

exec(sys.argv.pop(1))
Service.__init__ = load_when_released
main()
"""
PAGE = "http://localhost:5173"
PLAIN = {"prompt": "a", "max_tokens": 1}


@pytest.fixture
def start(tmp_path):
    """Starts a server, and returns its process once the load is held."""

    def start(model, *flags, limits=""):
        log = tmp_path / "log"
        command = [sys.executable, "-c", HELD, limits, "serve", model, "--port", 0, *flags]
        command += ["--speculation", "off", "--threads", 1]
        with log.open("w") as file:
            server = subprocess.Popen(list(map(str, command)), stdin=subprocess.PIPE, stderr=file)
        stack.enter_context(server)
        stack.callback(server.kill)
        server.log = log.read_text
        eventually(lambda: "is held" in server.log() or server.poll() is not None)
        assert server.poll() is None, server.log()
        server.url = re.search(r"loaded, (\S+) answers 503", server.log())[1]
        client = httpx.Client(base_url=server.url, timeout=60, trust_env=False)
        server.http = stack.enter_context(client)
        return server

    with ExitStack() as stack:
        yield start


def finish_loading(server):
    server.stdin.close()
    eventually(lambda: f"Listening on {server.url}\n" in server.log())


def test_every_route_answers_503_in_its_own_protocol_until_the_model_is_loaded(start, target):
    server = start(target, "--api-key", "key")
    openai = [server.http.get(route) for route in ("/health", "/metrics", "/v1/models", "/none")]
    openai += [server.http.post(f"/v1/{end}", json=PLAIN) for end in ("completions", "responses")]
    anthropic = [server.http.post(f"/v1/messages{end}", json={}) for end in ("", "/count_tokens")]
    for response in openai + anthropic:
        assert (response.status_code, response.headers["Retry-After"]) == (503, "5")
        assert "the model is loading" in response.json()["error"]["message"]
        assert target.name not in response.text
    assert {each.json()["error"]["code"] for each in openai} == {"model_loading"}
    kinds = {(each.json()["type"], each.json()["error"]["type"]) for each in anthropic}
    assert kinds == {("error", "overloaded_error")}
    assert "Listening on" not in server.log()

    finish_loading(server)
    assert server.http.get("/health").status_code == 200
    assert server.http.post("/v1/completions", json=PLAIN).status_code == 401
    assert server.http.post("/v1/completions", json=PLAIN, headers={"x-api-key": "key"}).is_success


def test_a_connection_made_during_the_load_works_after_it(start, target):
    server, body = start(target), b'{"prompt": "a", "max_tokens": 1}'
    with connect(server, head(len(body))) as connection:
        assert reply(connection)[0] == 503
        connection.sendall(body)  # It comes after its refusal, and is not the next request.
        finish_loading(server)
        connection.sendall(head(len(body)) + body)
        assert reply(connection)[0] == 200


def test_origins_are_checked_during_the_load(start, target):
    http = start(target, "--allow-origin", PAGE).http
    asked = {"Origin": PAGE, "Access-Control-Request-Method": "POST"}
    assert http.options("/v1/completions", headers=asked).status_code == 200
    allowed = http.post("/v1/completions", json=PLAIN, headers={"Origin": PAGE})
    assert (allowed.status_code, allowed.headers["Access-Control-Allow-Origin"]) == (503, PAGE)
    assert http.get("/health", headers={"Origin": "http://localhost:1"}).status_code == 403


def test_a_silent_connection_is_closed_during_the_load(start, target):
    with connect(start(target, limits="limits.HEADER_SECONDS = 0.1")) as silent:
        assert silent.recv(1) == b""


def test_connections_are_limited_during_the_load(start, target):
    limits = "limits.CONNECTIONS, limits.HEADER_SECONDS = 4, 600"
    server = start(target, "--max-queue", 1, limits=limits)
    with ExitStack() as stack:
        silent = [stack.enter_context(connect(server)) for _ in range(8)]
        assert reply(stack.enter_context(connect(server, HEALTH)))[0] == 503
        eventually(lambda: sum(not is_closed(each) for each in silent) < 4)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_interrupts_the_load_and_waits_for_no_client(start, target, number, status):
    server = start(target, "--drain-seconds", 600, limits="limits.BODY_SECONDS = 600")
    with connect(server, head(100) + b"{") as unfinished:
        assert reply(unfinished)[0] == 503
        server.send_signal(number)
        assert server.wait(60) == status
    assert server.log().partition("is held\n")[2].strip() == "The load has cleaned up"


def test_a_failed_load_gives_one_message(start, tmp_path):
    server = start(tmp_path)
    assert server.http.get("/health").status_code == 503
    server.stdin.close()
    assert server.wait(60) == 2
    [message] = server.log().partition("cleaned up\n")[2].splitlines()
    assert message.startswith("Error: ")
    assert "config.json" in message


def test_ctrl_c_after_the_load_drains_and_exits(start, target):
    server = start(target)
    finish_loading(server)
    server.send_signal(signal.SIGINT)
    assert server.wait(60) == 130
    assert "Waiting up to" in server.log()
    assert "Traceback" not in server.log()
