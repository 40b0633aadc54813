"""foredraft draft-worker, as another host would meet it, but on loopback."""

import json
import socket
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.commands import assert_refused, draft_worker, foredraft
from support.engines import assert_accepted_and_rejected, essence, eventually

from foredraft import LLM, ForedraftError, SamplingParams, Speculation
from foredraft._cli.worker import check_exposure
from foredraft._drafters.ssd.connection import Timeouts
from foredraft._drafters.ssd.keys import read_keys, write_keys
from foredraft._drafters.ssd.sockets import tcp_address
from foredraft._runtime import ssd as runtime_ssd

pytestmark = pytest.mark.usefixtures("simulated_clock")

PARAMS = SamplingParams(max_tokens=60, ignore_eos=True, temperature=0.7, seed=1, logprobs=1)
WAITING = Speculation("ssd", backup="draft")


def assert_drafts_for(llm, target, prompt="hello"):
    completions = llm.generate(prompt, PARAMS)
    with LLM(target, speculation="off") as plain:
        assert essence(completions[0]) == essence(plain.generate(prompt, PARAMS)[0])
    assert_accepted_and_rejected(completions)
    assert completions[0].stats.outcome_hits > 0


def test_one_worker_serves_several_engines_at_once(target, draft):
    def engine(prompt):
        with LLM(target, draft=worker.address, speculation=WAITING, threads=1) as llm:
            assert_drafts_for(llm, target, prompt)

    with draft_worker(draft) as worker, ThreadPoolExecutor(3) as pool:
        list(pool.map(engine, ["one", "two", "three"]))
        worker.terminate()
        assert worker.wait(60) == 0


def test_auto_means_ssd_with_a_worker(target, draft):
    with draft_worker(draft) as worker, LLM(target, draft=worker.address) as llm:
        assert llm.generate("hello", PARAMS)[0].stats.hit_rate is not None


def test_a_worker_that_starts_late_is_picked_up(target, draft, caplog, monkeypatch):
    monkeypatch.setattr(runtime_ssd, "REMOTE_TIMEOUTS", Timeouts(0.3, last_retry=0.1))
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
    # With a prefix cache, the repeated request would be drafted from its earlier answer.
    with LLM(target, draft=address, speculation=WAITING, prefix_cache_tokens=0) as llm:
        assert llm.generate("hello", PARAMS)[0].stats.outcome_hits == 0
        with draft_worker(draft, listen=address):
            eventually(lambda: llm.generate("hello", PARAMS)[0].stats.outcome_hits)
            assert_drafts_for(llm, target)
    [warning] = caplog.messages
    assert f"{address} does not answer" in warning


def test_only_the_matching_key_gets_in(target, draft, tmp_path):
    assert foredraft("draft-keys", tmp_path / "ours").returncode == 0
    ours, (_, theirs) = tmp_path / "ours" / "engine.key", write_keys(tmp_path / "theirs")
    # This one knows the worker's public key, and has a secret that the worker does not know.
    guest = tmp_path / "guest.key"
    guest.write_text(
        ours.read_text().replace(*(read_keys(k, "engine").secret for k in (ours, theirs)))
    )
    with draft_worker(draft, "--key", tmp_path / "ours" / "worker.key") as worker:
        for key in (None, theirs, guest):
            with pytest.raises(ForedraftError, match="matching keys"):
                LLM(target, draft=worker.address, draft_key=key)
        with LLM(target, draft=worker.address, draft_key=ours, speculation=WAITING) as llm:
            assert_drafts_for(llm, target)


def test_key_files_are_private_and_never_overwritten(tmp_path):
    files = write_keys(tmp_path)
    contents = [file.read_text() for file in files]
    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [0o600, 0o600]
    assert_refused(foredraft("draft-keys", tmp_path), "exists already")
    assert [file.read_text() for file in files] == contents


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_of_format_1_opens(tmp_path, encoding):
    stored = {"format": 1, "role": "engine", "secret": "a" * 40, "peer": "b" * 40}
    (tmp_path / "key").write_text(json.dumps(stored) + "\r\n", encoding)
    keys = read_keys(tmp_path / "key", "engine")
    assert (keys.secret, keys.peer) == ("a" * 40, "b" * 40)


def test_the_wrong_file_as_a_key_is_named(tmp_path):
    worker_key, _ = write_keys(tmp_path)
    (tmp_path / "short").write_text(worker_key.read_text()[:-9])
    for name, problem in (("worker.key", "worker's key"), ("short", "not a key"), ("no", "cannot")):
        with pytest.raises(ForedraftError, match=problem):
            read_keys(tmp_path / name, "engine")


@pytest.mark.parametrize("field", ["secret", "peer"])
def test_a_key_that_zeromq_cannot_decode_is_named(tmp_path, field):
    worker_key, _ = write_keys(tmp_path)
    worker_key.write_text(json.dumps(json.loads(worker_key.read_text()) | {field: "#" * 40}))
    with pytest.raises(ForedraftError, match="not a key"):
        read_keys(worker_key, "worker")


@pytest.mark.parametrize("host", ["0.0.0.0", "*", "[::]", "eth0", "192.0.2.1", "127.0.0.1.example"])
def test_other_addresses_need_keys_or_consent(host):
    address = tcp_address(f"tcp://{host}:7070")  # Only parsed: nothing listens or connects.
    with pytest.raises(ForedraftError, match="draft-keys"):
        check_exposure(address, has_key=False, insecure=False)
    check_exposure(address, has_key=True, insecure=False)
    check_exposure(address, has_key=False, insecure=True)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "[::1]"])
def test_loopback_needs_neither(host):
    assert check_exposure(tcp_address(f"tcp://{host}:1"), has_key=False, insecure=False) is None


def test_a_port_in_use_is_named(draft):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        assert_refused(foredraft("draft-worker", draft, "--listen", address), address, "in use")
