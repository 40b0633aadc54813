"""What a client and the log are told about a wrong path or method."""

import re

import pytest
from support.engines import eventually
from support.sockets import connect, reply


def logged(server, request_line):
    """Sends a request, and returns all that is logged about it, without its time."""
    marker = b"GET /v1/models HTTP/1.1\r\nHost: x\r\n\r\n"
    # A request is logged after its response, so an earlier test's line may still be on its way.
    with connect(server, b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n") as connection:
        reply(connection)
        start = len(server.log())
        for request in (request_line + b" HTTP/1.1\r\nHost: x\r\n\r\n", marker):
            connection.sendall(request)
            reply(connection)
    eventually(lambda: "/v1/models 200" in server.log()[start:])
    return re.sub(r" in [\d.]+ s", "", server.log()[start:].rpartition("\n/v1/models 200")[0])


@pytest.mark.parametrize("path", ["/", "/v1/embeddings", "/api/" + "%1b" * 2000], ids=range(3))
def test_a_404_lists_every_route_in_the_schema(server, path):
    response = server.http.get(path)
    error, paths = response.json()["error"], server.http.get("/openapi.json").json()["paths"]
    assert (response.status_code, error["code"]) == (404, "route_not_found")
    routes = {f"{method.upper()} {route}" for route in paths for method in paths[route]}
    listed = error["message"].partition("the routes are ")[2].split(", ")
    assert set(listed) == routes | {"GET /openapi.json"}


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        ("/chat/completions", "add /v1"),
        ("/responses/", "add /v1"),
        ("/models/owner/name", "add /v1"),
        ("/v1/v1/chat/completions", "/v1 twice"),
        ("/v1/v1/messages", "/v1 twice"),
        ("/v1/tokenize", "no /v1 before it"),
        ("/api/v1/chat/completions", "did you mean /v1/chat/completions?"),
        ("/v1/chat/completions/chat/completions", "did you mean /v1/chat/completions?"),
        ("/api/chat", "Ollama"),
        ("/v1/api/tags", "Ollama"),
        ("/v1/responses/resp_1/cancel", "stores no responses"),
        ("/", "no web page"),
        ("/v1", "no web page"),
        ("/v1/embeddings", "'/v1/embeddings'; the routes are"),
    ],
)
def test_a_usual_mistake_gets_its_hint(server, path, hint):
    for response in (server.http.get(path), server.http.post(path, json={})):
        assert response.status_code == 404
        assert hint in response.json()["error"]["message"]


def test_anthropics_clients_get_these_errors_in_their_form(server):
    errors = server.http.post("/v1/v1/messages").json(), server.http.get("/v1/messages").json()
    assert [(each["type"], each["error"]["type"]) for each in errors] == [
        ("error", "not_found_error"),
        ("error", "invalid_request_error"),
    ]


@pytest.mark.parametrize(
    ("wrong", "path", "right"),
    [
        ("GET", "/v1/chat/completions", "POST"),
        ("GET", "/v1/responses/input_tokens", "POST"),
        ("POST", "/health", "GET"),
        ("POST", "/openapi.json", "GET"),
        ("DELETE", "/v1/models/tiny", "GET"),
    ],
)
def test_a_405_names_the_method_to_use(server, wrong, path, right):
    response = server.http.request(wrong, path)
    assert (response.status_code, right in response.headers["Allow"]) == (405, True)
    assert f"use {right} for '{path}'" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("request_line", "line"),
    [
        (b"GET /models?key=secret", "GET /models 404: add /v1 to the end of the client's base URL"),
        (b"POST /v1/embeddings", "POST /v1/embeddings 404"),
        (b"GET /v1/completions", "GET /v1/completions 405"),
        (b"GET /v1/secret/files", "GET /v1/*/files 404"),
        (b"GET /files%0AListening%20on%20x%1b[2J%c2%9b%ff", "GET /* 404"),
        (b"SECRET /files", "* /files 404"),
        (b"SECRET /v1/models/secret", "* /v1/models/{name:path} 405"),
        (b"GET " + b"/files" * 1000, "GET " + "/files" * 7 + "/* 404"),
    ],
    ids=range(8),
)
def test_the_log_shows_the_mistake_but_none_of_the_clients_own_words(server, request_line, line):
    assert logged(server, request_line) == line


def test_unknown_paths_share_one_metric_label(server):
    def labels():
        return set(re.findall(r'route="(.*?)"', server.http.get("/metrics").text))

    before = labels()
    for path in ("/api/tags", "/v1/v1/models", "/anything"):
        server.http.get(path)
    assert labels() == before | {"other", "/metrics"}
