"""Runs the foredraft command as a user would."""

import os
import re
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path

import httpx
from openai import OpenAI

from support.engines import eventually

COMMAND = [sys.executable, "-m", "foredraft"]


def foredraft(*arguments, stdin=b"", **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, timeout=300, **options
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def assert_refused(done, *words):
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
    assert done.stdout == ""
    for word in words:
        assert word in done.stderr


@contextmanager
def draft_worker(model, *arguments, listen="tcp://127.0.0.1:0"):
    """Yields a listening worker's process, which has its `address`."""
    command = [*COMMAND, "draft-worker", model, "--listen", listen, "--threads", 1, *arguments]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            line = process.stderr.readline()
            assert line.startswith("Listening on "), line
            process.address = line.split()[-1]
            yield process
        finally:
            process.kill()


@contextmanager
def served(model, *arguments, env=None):
    """Yields a server's process, which has its `url`, a `client` and its `log()` so far."""
    command = list(map(str, [*COMMAND, "serve", model, "--port", 0, "--name", "tiny", *arguments]))
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (env or {})) as process,
    ):
        try:
            process.log = Path(log.name).read_text
            eventually(lambda: "Listening on" in process.log() or process.poll() is not None)
            found = re.search(r"Listening on (\S+)", process.log())
            assert found, process.log()
            process.url = found[1]
            with (
                OpenAI(base_url=f"{process.url}/v1", api_key="key", max_retries=0) as client,
                httpx.Client(base_url=process.url, timeout=120, trust_env=False) as http,
            ):
                process.client, process.http = client, http
                yield process
        finally:
            process.kill()


def metric(server, name):
    return float(
        re.search(rf"^foredraft_{re.escape(name)} (\S+)", server.http.get("/metrics").text, re.M)[1]
    )


@contextmanager
def http_server(handler):
    """Yields a server on loopback, which has its `url` and can `stop` early."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.stop = lambda: (server.shutdown(), server.server_close())
        try:
            yield server
        finally:
            server.shutdown()
