"""Real workers that are killed, frozen or cut off."""

import errno
import os
import random
import signal
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
import zmq
from proxy import Proxy
from support.commands import COMMAND
from support.engines import drafter_of, engine_of, essence, eventually, holds_no_pages

from foredraft import LLM, ForedraftError, SamplingParams, Speculation
from foredraft._backends.backend import Placement
from foredraft._drafters.outages import MAX_WARNINGS
from foredraft._drafters.ssd import link as link_module
from foredraft._drafters.ssd.connection import Timeouts
from foredraft._drafters.ssd.listener import Listener
from foredraft._runtime import ssd as runtime_ssd
from foredraft._runtime.worker import build_worker

pytestmark = pytest.mark.usefixtures("simulated_clock")

IMPATIENT = Timeouts(60, reply=0.05, silence=0.3, first_retry=0.001, last_retry=0.001)
WAITING = Speculation("ssd", backup="draft")
WARM_UP = SamplingParams(max_tokens=30, ignore_eos=True)


@pytest.fixture
def remote(draft):
    """A worker on a thread of this process, so that its pages can be counted, behind a proxy."""
    stopping = threading.Event()

    def serve():
        while not stopping.is_set():
            server.step()

    with Listener("tcp://127.0.0.1:0", None) as listener:
        server = build_worker(listener, str(draft), Placement(), 1, 4096, None).server
        thread = threading.Thread(target=serve)
        thread.start()
        with closing(Proxy(int(listener.address.rpartition(":")[2]))) as proxy:
            yield server, proxy
        stopping.set()
        thread.join()


def has_recovered(llm):
    drafter, model = drafter_of(llm), engine_of(llm).model
    if not drafter.connection.is_open:
        time.sleep(0.1)  # Generating without pause would take the core from a starting worker.
    # A tiny target's pass would end before the worker could guess any outcome.
    run, pause = model.run, 0.008 if drafter.status().is_up else 0
    with (
        mock.patch.object(model, "run", lambda batch: (time.sleep(pause), run(batch))[1]),
        # One late draft on a busy machine would start the count of good rounds again.
        mock.patch.object(drafter.connection, "timeouts", replace(IMPATIENT, reply=0.3)),
    ):
        hits = llm.generate("again", WARM_UP)[0].stats.outcome_hits
    # A fault during an outage would not count as a new one.
    return hits > 2 and drafter.status().is_up


def generate_with_fault(llm, prompts, params, fault, rng):
    """Strikes just before or after one of the engine's first messages, or one of its passes."""
    engine = engine_of(llm)
    owner, name = rng.choice([(engine.model, "run"), (engine.drafter.inner.connection, "send")])
    original, calls, moment = getattr(owner, name), [], rng.randrange(16)

    def tick():
        if len(calls) == moment:
            fault()
        calls.append(None)

    setattr(owner, name, lambda argument: (tick(), original(argument), tick())[1])
    completions = llm.generate(prompts, params)
    delattr(owner, name)
    return completions if len(calls) > moment else None


@pytest.mark.long
def test_faults_at_random_points_change_no_token(
    target, draft, remote, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(runtime_ssd, "LOCAL_TIMEOUTS", IMPATIENT)
    monkeypatch.setattr(runtime_ssd, "REMOTE_TIMEOUTS", IMPATIENT)
    server, proxy = remote
    me, addresses = psutil.Process(), set()
    children = set(me.children())

    # With a prefix cache, the repeated warm-up would be drafted whole from its earlier answer.
    options = {"threads": 1, "prefix_cache_tokens": 0}
    with ExitStack() as stack:
        plain, local, distant = (
            stack.enter_context(LLM(target, draft=drafter, speculation=speculation, **options))
            for drafter, speculation in ((None, "off"), (draft, WAITING), (proxy.address, WAITING))
        )
        connection = drafter_of(local).connection

        def send(number):
            if link := connection.link:
                addresses.add(link.process.args[-2])
                link.process.send_signal(number)

        def freeze_briefly():
            send(signal.SIGSTOP)
            threading.Timer(0.08, send, [signal.SIGCONT]).start()

        faults = [
            (local, lambda: send(signal.SIGKILL)),
            (local, lambda: send(signal.SIGSTOP)),
            (local, freeze_briefly),
            (distant, proxy.cut),
        ]
        for seed in range(100):
            rng = random.Random(seed)
            llm, fault = faults[seed % len(faults)]
            prompts = [f"prompt {seed} {index}" for index in range(rng.randint(1, 3))]
            params = SamplingParams(
                temperature=rng.choice([0, 1]),
                seed=seed,
                max_tokens=80,
                ignore_eos=True,
                logprobs=0,
            )
            completions = None
            while not completions:  # On a busy machine, a deadline can strike before the fault.
                # Each fault meets a worker that has recovered by itself from the one before.
                eventually(partial(has_recovered, llm))
                completions = generate_with_fault(llm, prompts, params, fault, rng)
            expected = plain.generate(prompts, params)
            assert list(map(essence, completions)) == list(map(essence, expected))
            assert holds_no_pages(engine_of(llm))
            assert len(set(me.children()) - children) <= 1
        assert connection.handshakes > 50
        eventually(lambda: holds_no_pages(server.model))

    assert set(me.children()) == children
    assert not any(Path(address.removeprefix("ipc://")).parent.exists() for address in addresses)
    assert connection.outages.status().outages >= 50
    assert len(caplog.messages) == 2 * MAX_WARNINGS  # Two engines, each with its own limit.


def test_a_worker_that_cannot_start_says_why(target, draft, monkeypatch):
    def link(arguments):
        return start(["-c", "raise SystemExit('no room')"])

    start = runtime_ssd.ProcessLink
    monkeypatch.setattr(runtime_ssd, "ProcessLink", link)
    with pytest.raises(ForedraftError, match="has exited: no room"):
        LLM(target, draft=draft, speculation="ssd")


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_its_engine(target, draft, tmp_path, number):
    (tmp_path / "prompts.txt").write_text("hello\n" * 2000)
    command = [
        *COMMAND,
        "generate",
        target,
        "--draft",
        draft,
        "--speculation",
        "ssd",
        "--ignore-eos",
    ]
    command += ["--max-tokens", "50", "--prompts", tmp_path / "prompts.txt"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, start_new_session=True, **pipes) as engine:
        engine.stdout.read(1)
        [worker] = psutil.Process(engine.pid).children()
        folder = Path(worker.cmdline()[-2].removeprefix("ipc://")).parent
        os.killpg(engine.pid, number)  # As a terminal does.
        _, errors = engine.communicate(timeout=60)
    assert engine.returncode == (130 if number == signal.SIGINT else -number)
    assert b"Traceback" not in errors
    eventually(lambda: is_gone(worker) and not folder.exists())


def test_a_link_that_cannot_be_made_again_fails_no_request(target, draft, monkeypatch):
    def exhausted(*arguments):
        attempts.append(None)
        raise zmq.ZMQError(errno.EMFILE)

    attempts = []
    with LLM(target, draft=draft, speculation=WAITING) as llm:
        [expected] = llm.generate("hello", WARM_UP)
        monkeypatch.setattr(link_module, "open_socket", exhausted)
        drafter_of(llm).connection.link.process.kill()
        while len(attempts) < 2:
            assert llm.generate("hello", WARM_UP)[0].token_ids == expected.token_ids


def test_a_link_closes_however_many_events_went_unread(monkeypatch):
    """A tunnel whose far end is dead accepts each connection, and hangs up."""
    monkeypatch.setattr(link_module, "_RECONNECT_MILLISECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as tunnel:
        tunnel.settimeout(30)
        link = link_module.SocketLink(f"tcp://127.0.0.1:{tunnel.getsockname()[1]}")
        for _ in range(1500):
            tunnel.accept()[0].close()
        with pytest.raises(link_module.LinkError):
            link.receive(0)
        link.close()
