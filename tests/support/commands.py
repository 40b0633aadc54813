"""Runs the foredraft command: in a process as a user would, or in this one, which is faster."""

import io
import logging
import os
import pty
import re
import select
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import httpx
import pytest

from foredraft import LLM, SamplingParams
from foredraft._cli import main
from support.engines import eventually

COMMAND = [sys.executable, "-m", "foredraft"]


def foredraft(*arguments, stdin=b"", **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], input=stdin, capture_output=True, timeout=300, **options
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def invoke(*arguments, stdin=b""):
    """Like `foredraft`, but in this process. Use it unless the process itself is under test."""
    argv, log = ["foredraft", *map(str, arguments)], logging.getLogger("foredraft")
    level, on_sigterm = log.level, signal.getsignal(signal.SIGTERM)
    with (
        tempfile.TemporaryFile("w+", 1, "utf-8") as stdout,  # Commands write to its descriptor.
        mock.patch.multiple(
            sys,
            argv=argv,
            stdin=io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin)), "utf-8"),
            stdout=stdout,
            stderr=io.StringIO(),
            excepthook=sys.excepthook,
        ),
        mock.patch.object(log, "handlers", []),
    ):
        try:
            with pytest.raises(SystemExit) as ending:
                main()
        finally:
            log.setLevel(level)
            signal.signal(signal.SIGTERM, on_sigterm)
        stdout.seek(0)
        output, errors = stdout.buffer.read().decode(), sys.stderr.getvalue()
    return subprocess.CompletedProcess(argv, ending.value.code, output, errors)


@contextmanager
def terminal(*arguments, term="dumb"):
    """Yields the process, and a function that types and then reads up to a pattern."""
    ours, theirs = pty.openpty()

    def type_until(keys, pattern):
        os.write(ours, keys)
        seen = b""
        while not re.search(pattern, seen, re.S):
            assert select.select([ours], [], [], 60)[0], seen
            seen += os.read(ours, 4096)
        return seen

    with subprocess.Popen(
        [*COMMAND, *map(str, arguments)],
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
        env=os.environ | {"TERM": term},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        try:
            yield process, type_until
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def assert_refused(done, *words):
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
    assert done.stdout == ""
    for word in words:
        assert word in done.stderr


def answer_that_needs_each(llm, messages, settings, **others):
    """Returns a seed and the library's answer for it, which each of the `settings` changes.

    A command or a server that gives the same answer can thus have ignored none of them. The seed is
    searched for, because rounding, and so the text, differs between instruction sets.
    """

    def answer(seed, left_out=None):
        chosen = {name: value for name, value in settings.items() if name != left_out}
        return llm.chat(messages, SamplingParams(seed=seed, **others | chosen))[0]

    for seed in range(50):
        expected = answer(seed)
        if all(answer(seed, name).token_ids != expected.token_ids for name in settings):
            return seed, expected
    raise AssertionError(f"one of {list(settings)} has no effect")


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
def served(model, *arguments, env=None, command=COMMAND, name="tiny"):
    """Yields a server's process, which has its `url`, a `client` and its `log()` so far."""
    naming = ["--name", name] if name else []
    command = list(map(str, [*command, "serve", model, "--port", 0, *naming, *arguments]))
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
            with _connected(process):
                yield process
        finally:
            process.kill()


@contextmanager
def served_in_thread(model, speculation="auto", name="tiny", max_queue=256, **options):
    """Like `served`, but in this process, with the options of LLM and without a log.

    The server also has its `engine` and `llm`.
    """
    from foredraft._server.async_engine import AsyncEngine
    from foredraft._server.listening import DrainingServer, listen, url_of
    from foredraft._server.model_names import ModelNames
    from foredraft._server.origins import OriginPolicy

    with listen("127.0.0.1", 0) as listener, LLM(model, speculation=speculation, **options) as llm:
        engine = AsyncEngine(llm._service, ModelNames.of(str(model), name), max_queue)
        server = DrainingServer(None, OriginPolicy(), max_queue, 0)
        server.set_engine(engine)
        server.engine, server.llm = engine, llm
        server.url = url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with _connected(server):
                yield server
        finally:
            server.should_exit = True
            thread.join(60)


@contextmanager
def _connected(server):
    """Gives a server with a `url` an OpenAI `client` and a plain `http` client."""
    from openai import OpenAI  # It is slow to import, and most users of this module need none.

    with httpx.Client(base_url=server.url, timeout=120, trust_env=False) as http:
        server.http = http
        server.client = OpenAI(
            base_url=f"{server.url}/v1", api_key="key", max_retries=0, http_client=http
        )
        yield


def metric(server, name):
    return _sample(server.http.get("/metrics").text, name)


def running_and_waiting(server):
    """Reads both gauges from one response, because a sequence may move between them."""
    text = server.http.get("/metrics").text
    return _sample(text, "running"), _sample(text, "waiting")


def is_idle(server):
    return running_and_waiting(server) == (0, 0)


def _sample(text, name):
    return float(re.search(rf"^foredraft_{re.escape(name)} (\S+)", text, re.M)[1])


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
