"""Hub names, against a stand-in hub on loopback."""

import hashlib
import os
from http.server import BaseHTTPRequestHandler

import pytest
from support.checkpoints import edit_json
from support.commands import assert_refused, foredraft, http_server

ERRORS = {"gated": (403, "GatedRepo"), "absent": (401, "RepoNotFound")}


@pytest.fixture
def hub(copy, tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            parts = self.path.split("/")
            file = copy / parts[-1]
            missing = (200, "") if file.is_file() else (404, "EntryNotFound")
            status, code = ERRORS.get(parts[2], missing)
            body = file.read_bytes() if status == 200 else b""
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            server.downloads.append(self.path.split("/")[-1])
            self.wfile.write(self.do_HEAD())

    def generate(name):
        hidden = ("HF_", "HUGGING")
        env = {key: value for key, value in os.environ.items() if not key.startswith(hidden)}
        env |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home")}
        return foredraft("generate", name, "hi", "--max-tokens", 9, env=env)

    with http_server(Handler) as server:
        server.downloads, server.generate = [], generate
        yield server


def test_a_model_downloads_once_and_then_needs_no_network(hub):
    first = hub.generate("someone/tiny")
    assert first.returncode == 0
    hub.stop()
    second = hub.generate("someone/tiny")
    assert (second.returncode, second.stdout) == (0, first.stdout)
    assert "Cannot ask the hub" not in second.stderr


def test_an_unsupported_model_is_refused_before_its_weights_download(hub, copy):
    edit_json(copy / "config.json", model_type="mamba")
    assert_refused(hub.generate("someone/tiny"), "mamba")
    assert "config.json" in hub.downloads
    assert "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("someone/gated", "accept its terms"),
        ("someone/absent", "check the spelling"),
        ("./no/such/folder", "neither a folder"),
        ("~nobody-at-all/model", "neither a folder"),
        ("a prompt by mistake " * 20, "neither a folder"),
    ],
)
def test_a_model_that_cannot_be_had_says_why(hub, name, words):
    done = hub.generate(name)
    assert_refused(done, name, words)
    assert done.stderr.count("\n") == 1


def test_no_network_says_so(hub):
    hub.stop()
    done = hub.generate("someone/tiny")
    assert_refused(done, "cannot be reached")
    assert done.stderr.count("\n") == 1
