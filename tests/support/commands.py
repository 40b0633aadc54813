"""Runs the foredraft command as a user would."""

import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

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
