"""Which web pages may use a server."""

import pytest
from support.commands import assert_refused, invoke, served

PAGE, OTHER = "http://localhost:5173", "http://other.example:8000"
BROWSER = {"User-Agent": "Mozilla/5.0 (X11) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140"}
BODY = {"prompt": "a", "max_tokens": 1}
ALLOWED = "Access-Control-Allow-Origin"


@pytest.fixture(scope="module")
def http(target):
    flags = ["--allow-origin", PAGE + "/", "--allow-origin", "HTTPS://Chat.example:443"]
    with served(target, *flags, "--speculation", "off") as server:
        yield server.http


@pytest.mark.parametrize("origin", [PAGE, "https://chat.example"])
def test_an_allowed_page_passes_the_preflight_and_reads_answers_and_errors(http, origin):
    asked = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "content-type,x-api-key",
        "Access-Control-Request-Private-Network": "true",
    }
    preflight = http.options("/v1/messages", headers=asked)
    assert preflight.headers["Access-Control-Allow-Headers"] == "content-type,x-api-key"
    replies = [
        http.post("/v1/completions", json=body, headers={"Origin": origin})
        for body in (BODY, BODY | {"stream": True}, {})
    ]
    assert [each.status_code for each in (preflight, *replies)] == [200, 200, 200, 400]
    assert {each.headers[ALLOWED] for each in (preflight, *replies)} == {origin}


@pytest.mark.parametrize("origin", [OTHER, "null", "http://localhost:5174"])
def test_any_other_page_is_refused_even_as_the_servers_own_origin(http, server, origin):
    headers = {"Origin": origin, "Host": origin.removeprefix("http://")}
    for client in (http, server.http):
        response = client.post("/v1/completions", json=BODY, headers=headers)
        assert (response.status_code, ALLOWED in response.headers) == (403, False)
        assert "--allow-origin" in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "headers", "status"),
    [
        ("/metrics", BROWSER | {"Host": "other.example:8000"}, 403),
        ("/v1/models", BROWSER | {"Host": "127.0.0.1.other.example"}, 403),
        ("/v1/models", BROWSER | {"Host": "localhost:8000"}, 200),
        ("/v1/models", BROWSER | {"Host": "[::1]:8000"}, 200),
        ("/v1/models", BROWSER | {"Host": "chat.example"}, 200),
        ("/health", BROWSER | {"Host": "other.example"}, 200),
        ("/v1/models", {"Host": "proxy.example", "Sec-Fetch-Mode": "cors"}, 200),
    ],
)
def test_a_browsers_get_must_name_loopback_but_a_proxys_need_not(http, route, headers, status):
    assert http.get(route, headers=headers).status_code == status


def test_with_a_key_other_origins_are_answered_without_cors_headers(target):
    with served(target, "--api-key", "k", "--speculation", "off") as server:
        headers = {"Origin": OTHER, "x-api-key": "k"}
        response = server.http.post("/v1/completions", json=BODY, headers=headers)
    assert (response.status_code, ALLOWED in response.headers) == (200, False)


@pytest.mark.parametrize("origin", ["localhost:5173", f"{PAGE}/chat", "http://*.example", ""])
def test_a_malformed_origin_is_refused(target, origin):
    assert_refused(invoke("serve", target, "--allow-origin", origin), "allow_origin cannot be")
