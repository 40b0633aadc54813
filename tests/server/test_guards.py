"""What the server refuses, and how."""

import asyncio
import json
import logging
import socket
import subprocess
import sys

import openai
import pytest
from fastapi import Request
from support.commands import assert_refused, invoke, served
from support.schemas import TOOLS

from foredraft._server import limits
from foredraft._server.api_key import KeyCheck
from foredraft._server.errors import ApiError

HELLO = [{"role": "user", "content": "hello"}]
JSON = {"Content-Type": "application/json"}


def assert_error(response, status, words):
    assert response.status_code == status
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert words in error["message"]


def schema(content):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": content}}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("audio", {"voice": "alloy"}),
        ("functions", [{"name": "f"}]),
        ("modalities", ["text", "audio"]),
        ("reasoning_effort", "utmost"),
        ("web_search_options", {}),
        ("typical_p", 0.5),
        ("never_heard_of", 1),
        ("n", 0),
        ("n", limits.CHOICES + 1),
        ("temperature", 2.1),
        ("temperature", "1"),
        ("max_tokens", 0),
        ("top_logprobs", 2),
        ("logit_bias", {"a": 1}),
        ("logit_bias", {"1": 101}),
        ("stop", ["a"] * (limits.STOP_STRINGS + 1)),
        ("stop", "a" * (limits.STOP_CHARACTERS + 1)),
        ("stream_options", {"include_usage": True}),
        ("response_format", {"type": "xml"}),
        ("response_format", schema({"description": "a" * limits.SCHEMA_BYTES})),
        ("tools", [{"type": "custom", "custom": {"name": "f"}}]),
        ("tools", TOOLS * limits.TOOLS),
        ("tool_choice", "any"),
        ("prediction", "text"),
        ("prediction", {"content": "a"}),
        ("prediction", {"type": "file", "content": "a"}),
        ("prediction", {"type": "content", "content": [{"type": "image_url"}]}),
        ("messages", []),
        ("messages", None),
        ("messages", [{"role": "narrator", "content": "a"}]),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_field_is_refused_by_name(client, name, value):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="tiny", messages=HELLO, extra_body={name: value})
    assert caught.value.param.startswith(name)
    assert name in caught.value.body["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"model": "other"}, 404, "tiny"),
        ({"suffix": "end"}, 400, "suffix"),
        ({"best_of": 2}, 400, "best_of"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [[]]}, 400, "empty"),
        ({"prompt": ["a", 1]}, 400, "mixture"),
        ({"prompt": [999]}, 400, "999"),
        ({"prompt": ["a"] * 33, "n": 2}, 400, "limit of 64"),
        ({"prompt": "a" * 2000}, 400, "2001 tokens"),
        ({"prompt": "a" * 200_000}, 400, "200000 characters"),
        ({"logit_bias": {"999": 1}}, 400, "logit_bias"),
        ({"regex": "("}, 400, "unclosed"),
        ({"response_format": schema({"type": "nothing"})}, 400, "nothing"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_fails_before_its_stream_begins(server, fields, status, words, stream):
    body = {"prompt": "a", "stream": stream} | fields
    assert_error(server.http.post("/v1/completions", json=body), status, words)


def test_a_prompt_that_is_too_long_has_openais_code(client):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="tiny", messages=HELLO * 200)
    assert caught.value.code == "context_length_exceeded"


def test_a_prediction_has_a_prompts_limits(server):
    body = {"messages": HELLO, "prediction": {"type": "content", "content": "a" * 200_000}}
    response = server.http.post("/v1/chat/completions", json=body)
    assert_error(response, 400, "the prediction has 200000 characters")


def nested(depth):
    return b'{"prompt": "a", "max_tokens": 1, "metadata": %s}' % (b"[" * depth + b"]" * depth)


@pytest.mark.parametrize(
    ("content", "status", "words"),
    [
        (b"", 400, "JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"prompt": "\xff"}', 400, "JSON"),
        (b'{"prompt": "\\ud80"}', 400, "JSON"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "JSON"),
        (nested(limits.NESTING), 400, "nested"),
        (nested(100_000), 400, "nested"),
        (b" " * (limits.BODY_BYTES + 1), 413, "limit"),
        ([b" " * 65536] * 65, 413, "limit"),
    ],
    ids=range(9),
)
def test_a_bad_body_is_refused(server, content, status, words):
    assert_error(server.http.post("/v1/completions", content=content, headers=JSON), status, words)


def test_a_body_at_the_limits_is_taken(server):
    for body in (nested(limits.NESTING - 1), nested(1).ljust(limits.BODY_BYTES)):
        assert server.http.post("/v1/completions", content=body, headers=JSON).status_code == 200


def test_other_mistakes_get_the_same_kind_of_body(server):
    assert_error(server.http.post("/v1/completions", content=json.dumps({})), 415, "Content-Type")
    assert_error(server.http.get("/v1/completions"), 405, "Method")
    assert_error(server.http.get("/v1/embeddings"), 404, "Not Found")


@pytest.mark.parametrize("how", ["flag", "variable"])
def test_a_key_guards_all_but_health(target, how):
    flags, env = (["--api-key", "key"], {}) if how == "flag" else ([], {"FOREDRAFT_API_KEY": "key"})
    with served(target, *flags, env=env) as server:
        assert server.client.models.list().data
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="keys").completions.create(model="tiny", prompt="a")
        for header in (b"", b"key", b"Basic key", b"Bearer", b"Bearer \xff"):
            for route in ("/v1/models", "/v1/models/tiny", "/metrics"):
                assert_error(server.http.get(route, headers={"Authorization": header}), 401, "key")
        assert_error(server.http.post("/v1/chat/completions"), 401, "key")
        assert server.http.get("/health").status_code == 200


def test_a_key_may_end_in_a_byte_that_is_a_space_in_latin_1():
    key = "voilà".encode()  # Its last byte is 0xA0.
    request = Request({"type": "http", "headers": [(b"authorization", b"Bearer " + key)]})
    asyncio.run(KeyCheck(key)(request))
    with pytest.raises(ApiError):
        asyncio.run(KeyCheck(key[:-1])(request))


def test_a_server_that_cannot_start_says_why(target):
    assert_refused(invoke("serve", target, "--port", 0, "--api-key", ""), "key is empty")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_refused(invoke("serve", target, "--port", taken.getsockname()[1]), "in use")


def test_it_listens_on_loopback_and_logs_no_prompt(server):
    for body in (
        {"prompt": "secret"},
        {"prompt": "secret", "secret": 1},
        {"prompt": "a", "regex": "(secret"},
    ):
        server.http.post("/v1/completions?q=secret", json=body)
    server.http.get("/v1/models/secret")
    server.http.get("/secret")
    assert "secret" not in server.http.get("/metrics").text + server.log()
    assert "/v1/completions 400" in server.log()
    assert server.url.startswith("http://127.0.0.1:")


def test_a_fault_is_logged_without_its_message(caplog):
    with caplog.at_level(logging.ERROR):
        error = ApiError.of(KeyError("secret"))
    assert (error.status, "KeyError" in caplog.text) == (500, True)
    assert "secret" not in caplog.text + str(error.body)


@pytest.mark.long
def test_schemathesis_finds_no_server_error(target, tmp_path):
    with served(target, "--max-context", 128) as server:
        done = subprocess.run(
            [
                *(sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"),
                *("--checks", "not_a_server_error", "--seed", "1", "--max-examples", "30"),
                *("--phases", "coverage,fuzzing", "--suppress-health-check", "all"),
            ],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        for route in ("/v1/chat/completions", "/v1/completions"):
            assert f"{route} 200" in server.log()
        assert "Traceback" not in server.log()
