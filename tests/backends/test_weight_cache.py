"""Mapped weights have the bits of packed ones, whatever has happened to the cache."""

import errno
import fcntl
import gc
import logging
import os
import re
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from gguf import GGMLQuantizationType
from support.checkpoints import random_checkpoint
from support.commands import COMMAND, assert_refused, draft_worker, invoke
from support.engines import essence, eventually, load_model
from support.gguf_files import convert
from support.passes import one_pass

from foredraft import LLM, ForedraftError, SamplingParams, _native
from foredraft._backends.backend import Placement, open_backend
from foredraft._backends.footprint import Footprint
from foredraft._backends.native import packed_file, packed_key, weight_cache, weights
from foredraft._backends.native.packing import choose_formats
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.source import open_source
from foredraft._checkpoint.tensors import Interleaved
from foredraft._core.records import Segment
from foredraft._runtime.budget import Workload, plan_memory
from foredraft._runtime.resources import size_cache
from foredraft._server.ray.config import RayConfig
from foredraft._system import cache_folder, machine

TOKENS = list(range(3, 43))
PARAMS = SamplingParams(temperature=1, seed=0, max_tokens=12, ignore_eos=True, logprobs=1)
LIMIT = "FOREDRAFT_WEIGHT_CACHE_GB"


@pytest.fixture
def folder(tmp_path, caplog):
    caplog.set_level(logging.INFO, "foredraft")
    return tmp_path / "weights"


@pytest.fixture
def packs(monkeypatch):
    """Gathers the tensors that are packed for the cache."""
    packed, pack = [], weight_cache.pack

    def recording(device, tensor, format_):
        packed.append(tensor)
        return pack(device, tensor, format_)

    monkeypatch.setattr(weight_cache, "pack", recording)
    return packed


@pytest.fixture
def start(folder, packs):
    """Loads a model as a new process would, checks its logits, and says what the cache did."""

    def start(model, quantize=None):
        packs.clear()
        gc.collect()
        place = Placement(quantize=quantize, weight_cache=str(folder))
        loaded = load_model(model, threads=2, place=place)
        expected = one_pass(load_model(model, quantize), TOKENS)
        np.testing.assert_array_equal(one_pass(loaded, TOKENS), expected)
        if not loaded._weights.is_mapped:
            return "skipped"
        return "written" if packs else "read"

    return start


def checkpoint_of(model):
    return read_checkpoint(open_source(str(model)))


def entries(folder):
    return sorted(folder.glob("*.foredraft-weights*"))


def flip(path, offset):
    with path.open("r+b") as file:
        file.seek(offset)
        [byte] = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_a_second_start_maps_what_the_first_wrote(start, target, isa, quantize):
    assert [start(target, quantize), start(target, quantize)] == ["written", "read"]


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "qwen3_5_moe", "gemma4", "gpt2"])
def test_experts_views_and_disk_tables_keep_their_bits(start, families, family):
    assert [start(families / family), start(families / family)] == ["written", "read"]


def test_a_split_gguf_file_keeps_its_bits(start, tmp_path):
    model = random_checkpoint(tmp_path / "model", hidden_size=64, intermediate_size=96)
    convert(model, tmp_path / "tiny.gguf", GGMLQuantizationType.F16, parts=2)
    first, second = sorted(tmp_path.glob("*.gguf"))
    assert [start(first), start(first)] == ["written", "read"]
    second.touch()
    assert start(first) == "written"


def test_a_trimmed_draft_copies_its_rows_from_the_mapping(target, folder):
    checkpoint = checkpoint_of(target)
    checkpoint = replace(checkpoint, config=replace(checkpoint.config, trimmed_vocabulary=45))

    def logits(cache):
        model = open_backend(Placement(quantize="int8", weight_cache=cache), 1).load(checkpoint, 64)
        model.swap_tokens([3, 40], [200, 64])
        assert model._weights.is_mapped == bool(cache)
        return np.asarray(model.run([Segment([0, 1], 0, TOKENS, num_logits=40)]).rows)

    for _ in range(2):
        np.testing.assert_array_equal(logits(str(folder)), logits(None))


@pytest.mark.parametrize("size", [1, 4096, (2 << 20) - 4096, 2 << 20, (5 << 20) + 3])
def test_the_file_is_written_in_whole_huge_pages(tmp_path, size):
    rng = np.random.default_rng(0)
    matrices = [rng.integers(256, size=each, dtype=np.uint8) for each in (size, 3 << 20, 77, size)]
    layout = packed_file.PackedFile(b"key", [len(each) for each in matrices])
    with (tmp_path / "file").open("w+b", 0) as file, ThreadPoolExecutor(2) as pool:
        with mock.patch("os.write", wraps=os.write) as write:
            layout.write(file, map(packed_file.Checksummed.of, matrices))
        mapped = layout.map(file, huge_pages=True)
        assert layout.is_intact(mapped, range(4), pool)
    assert all(len(call.args[1]) % (2 << 20) == 0 for call in write.call_args_list[:-1])
    for index, matrix in enumerate(matrices):
        np.testing.assert_array_equal(layout.matrix(mapped, index), matrix)


def test_a_system_without_huge_pages_maps_too(start, target, monkeypatch):
    monkeypatch.delattr("mmap.MADV_HUGEPAGE", raising=False)
    assert [start(target), start(target)] == ["written", "read"]


def test_a_changed_source_replaces_its_entry(start, copy, folder, tmp_path, caplog):
    assert start(copy) == "written"
    file, other = (
        copy / "model.safetensors",
        random_checkpoint(tmp_path / "b", seed=1, dtype="bf16"),
    )
    before = file.stat()
    shutil.copyfile(other / file.name, file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    assert [start(copy), start(copy)] == ["written", "read"]
    assert len(entries(folder)) == 1
    assert "stale or damaged" in caplog.text


@pytest.mark.parametrize(
    "change",
    [
        (_native, "LAYOUT_VERSION", -1),
        (packed_file, "FORMAT_VERSION", 0),
        (packed_key, "_version", lambda: "99"),
    ],
    ids=lambda change: change[1],
)
def test_another_version_replaces_the_entry(start, target, folder, monkeypatch, change):
    assert start(target) == "written"
    monkeypatch.setattr(*change)
    assert [start(target), start(target)] == ["written", "read"]
    assert len(entries(folder)) == 1


def test_formats_instruction_sets_and_views_are_in_the_key(target):
    checkpoint = checkpoint_of(target)

    def key(quantize=None, isa="portable", **changed):
        formats = choose_formats(checkpoint, quantize)
        return packed_key.PackedKey.of(checkpoint.tensors | changed, formats, isa)

    query = checkpoint.tensors["0.query"]
    views = [query.view_as(Interleaved, head_dim=size) for size in (2, 4)]
    others = [key("int8"), key("int4"), key(isa="avx2")]
    assert len({each.name for each in (key(), *others)}) == 4
    others += [key(**{"0.query": each}) for each in (*views, replace(query, offset=0))]
    assert len({each.contents for each in (key(), key(), *others)}) == 7


@pytest.mark.parametrize("where", [0, 18, 30, 4095, 4096, 0.5, -4096, -200, -1])
def test_a_changed_bit_anywhere_is_noticed(start, target, folder, where):
    start(target)
    [entry] = entries(folder)
    size, before = entry.stat().st_size, entry.read_bytes()
    flip(entry, int(where * size) if isinstance(where, float) else where % size)
    assert [start(target), start(target)] == ["written", "read"]
    assert entry.read_bytes() == before


@pytest.mark.parametrize("share", [0, 0.001, 0.9, 1.1])
def test_a_file_of_another_length_is_rebuilt(start, target, folder, share):
    start(target)
    [entry] = entries(folder)
    os.truncate(entry, int(share * entry.stat().st_size))
    assert [start(target), start(target)] == ["written", "read"]


def test_a_running_model_outlives_the_replacement_of_its_entry(start, copy, folder):
    running = load_model(copy, place=Placement(weight_cache=str(folder)))
    expected = one_pass(running, TOKENS)
    random_checkpoint(copy, seed=1)
    assert start(copy) == "written"
    shutil.rmtree(folder)
    np.testing.assert_array_equal(one_pass(running, TOKENS), expected)


def no_locks(*_):
    raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("name", "stand_in", "words"),
    [
        ("shutil.disk_usage", lambda _: SimpleNamespace(free=10**8), "the disk has no room"),
        ("foredraft._backends.native.packed_file._AlignedWriter.flush", no_space, "No space left"),
        ("os.access", lambda _, mode: not mode & os.W_OK, "it is read-only"),
        ("fcntl.flock", no_locks, "No locks"),
    ],
)
def test_a_disk_that_cannot_be_used_is_skipped_with_one_line(
    start, target, draft, folder, caplog, name, stand_in, words
):
    with mock.patch(name, stand_in):
        assert [start(target), start(draft)] == ["skipped", "skipped"]
    [warning] = warnings_in(caplog)
    assert f"Not using the weight cache in {folder}: " in warning
    assert words in warning
    assert not any(each.stat().st_size for each in entries(folder))
    assert start(target) == "written"


def test_a_read_only_folder_is_still_read(start, target, draft):
    start(target)
    with (
        mock.patch("os.access", lambda _, mode: not mode & os.W_OK),
        mock.patch("os.utime", side_effect=PermissionError),
    ):
        assert [start(target), start(draft)] == ["read", "skipped"]


def test_a_folder_that_cannot_be_made_is_skipped(start, target, folder, caplog):
    folder.write_text("a file")
    assert start(target) == "skipped"
    assert "is not a folder" in caplog.text


@pytest.mark.parametrize("failure", [ForedraftError("cannot read"), KeyboardInterrupt()])
def test_a_failed_write_leaves_nothing(start, target, folder, failure):
    with mock.patch.object(weight_cache, "pack", side_effect=failure), pytest.raises(type(failure)):
        start(target)
    assert entries(folder) == []


@pytest.fixture
def three(start, target, folder, tmp_path, monkeypatch):
    """Three models of one size, and a cache that has room for two and holds the first."""
    models = [shutil.copytree(target, tmp_path / name) for name in "abc"]
    start(models[0])
    monkeypatch.setenv(LIMIT, str(2.5 * entries(folder)[0].stat().st_size / 1e9))
    return models


def test_the_least_recently_used_entry_is_evicted_and_no_other_file(start, three, folder):
    a, b, c = three
    digits = "0" * 32
    names = ["notes", "x.partial", f"{digits}.partial", "mine.foredraft-weights"]
    for name in names:
        (folder / name).write_bytes(bytes(1 << 20))
        os.utime(folder / name, (0, 0))
    (link := folder / f"{digits}.foredraft-weights").symlink_to(folder / "notes")
    assert [start(b), start(a), start(c)] == ["written", "read", "written"]
    assert [start(a), start(c), start(b)] == ["read", "read", "written"]
    assert all((folder / name).exists() for name in [*names, link.name])


def test_entries_in_use_are_not_evicted(start, three, folder, caplog):
    a, b, c = three
    running = [load_model(each, place=Placement(weight_cache=str(folder))) for each in (a, b)]
    assert start(c) == "skipped"
    assert "files that are in use" in caplog.text
    running.pop()
    assert start(c) == "written"
    running.pop()
    assert start(a) == "read"


def test_a_model_above_the_limit_evicts_nothing(start, target, draft, caplog, monkeypatch):
    start(target)
    monkeypatch.setenv(LIMIT, "0.00001")
    assert [start(draft), start(target)] == ["skipped", "read"]
    assert LIMIT in caplog.text


@pytest.mark.parametrize("limit", ["lots", "-1", "nan", "inf"])
def test_a_bad_limit_is_refused(target, monkeypatch, limit):
    monkeypatch.setenv(LIMIT, limit)
    with pytest.raises(ForedraftError, match=LIMIT):
        LLM(target)


_WRITER_THAT_HANGS = """
import sys, time
from foredraft import LLM
from foredraft._backends.footprint import Footprint
from foredraft._backends.native import packed_file
packed_file._AlignedWriter.flush = lambda _: (print(flush=True), time.sleep(600))
LLM(sys.argv[1], speculation="off", weight_cache=sys.argv[2])
"""


def test_a_stalled_writer_is_left_alone_and_a_killed_one_is_cleared_up(
    start, target, draft, folder, monkeypatch, caplog
):
    monkeypatch.setattr(cache_folder, "_STALL_SECONDS", 0.1)
    command = [sys.executable, "-c", _WRITER_THAT_HANGS, target, folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            assert [start(target), start(draft)] == ["skipped", "written"]
            assert "has stopped while writing" in caplog.text
            [leftover] = folder.glob("*.partial")
        finally:
            writer.kill()
    assert start(draft) == "read"
    assert not leftover.exists()
    leftover.write_bytes(b"x" * (8 << 20))
    assert [start(target), start(target)] == ["written", "read"]


def test_an_engine_waits_for_another_that_is_writing(start, target, folder, caplog):
    start(target)
    [entry] = entries(folder)
    unfinished = entry.rename(f"{entry}.partial")
    with unfinished.open("r+b") as file, ThreadPoolExecutor(1) as pool:
        gc.collect()
        fcntl.flock(file, fcntl.LOCK_EX)
        waiting = pool.submit(start, target)
        eventually(lambda: "Waiting for another engine" in caplog.text)
        unfinished.rename(entry)
        fcntl.flock(file, fcntl.LOCK_SH)
        assert waiting.result() == "read"
    assert entries(folder) == [entry]


def test_loaders_that_start_at_once_pack_once(target, folder, packs):
    checkpoint, barrier = checkpoint_of(target), threading.Barrier(6)
    formats, device = choose_formats(checkpoint, None), _native.Device("portable", 1)

    def load(_):
        barrier.wait()
        sizes = weights.packed_sizes(checkpoint, None)
        cached = weight_cache.CachedMatrices(str(folder), checkpoint, formats, sizes, "portable")
        return b"".join(each.packed.tobytes() for each in cached.load(device, 1).values())

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(load, range(6)))) == 1
    assert (len(packs), len(entries(folder))) == (len(formats), 1)


def test_processes_that_start_at_once_all_work(target, folder):
    arguments = ["generate", target, "Hi", "--max-tokens", "9", "--threads", "1", "--weight-cache"]
    command = [*COMMAND, *arguments, folder]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    texts = {each.communicate()[0].decode() for each in processes}
    assert [each.returncode for each in processes] == [0, 0, 0]
    assert texts == {invoke(*arguments, "none").stdout}
    assert len(entries(folder)) == 1


def test_a_first_start_holds_few_matrices_at_once(start, target, monkeypatch):
    held, most, checksummed = set(), [], packed_file.Checksummed.of

    def recording(data):
        held.add(id(data))
        weakref.finalize(data, held.discard, id(data))
        most.append(len(held))
        return checksummed(data)

    monkeypatch.setattr(packed_file.Checksummed, "of", recording)
    monkeypatch.setattr(machine, "available_memory", lambda: 1000)
    assert start(target) == "written"
    assert max(most) <= 3 < 12 < len(most)


def test_experts_larger_than_memory_are_checked_only_after_a_write(
    start, families, folder, monkeypatch
):
    model, checked, is_intact = families / "granitemoe", [], packed_file.PackedFile.is_intact

    def counting(layout, mapped, indices, pool):
        checked.append(len(indices))
        return is_intact(layout, mapped, indices, pool)

    monkeypatch.setattr(packed_file.PackedFile, "is_intact", counting)
    assert [start(model), start(model)] == ["written", "read"]
    monkeypatch.setattr(machine, "available_memory", lambda: 1000)
    assert [start(model), start(model)] == ["read", "read"]
    [entry] = entries(folder)
    flip(entry, entry.stat().st_size // 2)
    assert [start(model), start(model)] == ["written", "read"]
    everything, experts = checked[0], 3 * checkpoint_of(model).config.layers
    assert checked[:4] == [everything, everything, everything - experts, everything]
    assert checked[-1] == everything - experts


@pytest.fixture
def leave_half_the_experts(families, monkeypatch):
    """Leaves memory for a small KV cache, and for all but half of a mixture's idle experts."""
    model = families / "granitemoe"
    place = Placement(weight_cache=str(families))
    [footprint] = open_backend(place, 1).footprints(checkpoint_of(model))
    free = footprint.weight_bytes + footprint.working_bytes + footprint.cache_bytes(256)
    monkeypatch.setattr(machine, "available_memory", lambda: free - footprint.pageable_bytes // 2)
    return model


def test_a_mixture_larger_than_memory_runs_only_if_it_is_mapped(
    leave_half_the_experts, folder, caplog, monkeypatch
):
    model, options = leave_half_the_experts, {"threads": 1, "max_context": 256}
    with pytest.raises(ForedraftError, match="for weights"):
        LLM(model, weight_cache=None, **options)
    with LLM(model, weight_cache=folder, **options) as llm:
        [answer] = llm.generate([TOKENS], PARAMS)
    assert re.search(r"\d+ MB of experts do not fit in memory", caplog.text)
    monkeypatch.setenv(LIMIT, "0")
    LLM(model, weight_cache=folder, **options).close()  # Its entry needs no more room.
    with pytest.raises(ForedraftError, match="for weights"):
        LLM(model, weight_cache=folder / "other", **options)
    monkeypatch.undo()
    with LLM(model, weight_cache=None, **options) as llm:
        assert essence(llm.generate([TOKENS], PARAMS)[0]) == essence(answer)


def test_a_mixture_larger_than_memory_is_refused_if_the_disk_fills(start, families, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 1000)
    monkeypatch.setattr(packed_file._AlignedWriter, "flush", no_space)
    with pytest.raises(ForedraftError, match=r"needs the weight cache.*No space left"):
        start(families / "granitemoe")


def test_a_dense_model_larger_than_memory_is_refused(target, folder, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 10_000)
    with pytest.raises(ForedraftError, match="quantize to int8"):
        LLM(target, weight_cache=folder)
    assert not folder.exists()


def test_mapped_weights_are_shared_but_still_count_against_available_memory(target, folder):
    place, checkpoint = Placement(weight_cache=str(folder)), checkpoint_of(target)
    first, second = (load_model(target, place=place) for _ in range(2))
    assert first._weights is second._weights is not load_model(target)._weights
    sizes = weights.packed_sizes(checkpoint, None)
    assert open_backend(place, 1).footprints(checkpoint)[0].weight_bytes == sum(sizes.values())


@pytest.mark.parametrize("method", ["tree", "ssd"])
def test_auto_keeps_the_target_and_its_draft_in_the_users_cache(
    target, draft, tmp_path, monkeypatch, method
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    LLM(target, draft=draft, speculation=method, weight_cache=None).close()
    assert not any(tmp_path.iterdir())
    LLM(target, draft=draft, speculation=method).close()
    assert len(entries(tmp_path / "foredraft" / "weights")) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_folders_may_have_names_that_are_not_utf8(target, draft, tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    draft = shutil.copytree(draft, folder.with_suffix(".draft"))
    LLM(target, draft=draft, speculation="ssd", weight_cache=folder).close()
    assert len(entries(folder)) == 2


@pytest.mark.parametrize("given", ["", "relative"])
def test_without_an_absolute_xdg_cache_home_the_cache_is_in_the_home(monkeypatch, given):
    monkeypatch.setenv("XDG_CACHE_HOME", given)
    assert cache_folder.user_cache_folder() == Path.home() / ".cache" / "foredraft"


def test_a_user_with_no_home_gets_no_cache(target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(os.path, "expanduser", lambda name: name)
    LLM(target, speculation="off").close()
    assert not any(tmp_path.iterdir())


def test_a_damaged_entry_is_rebuilt_where_there_is_room_for_only_one(
    start, target, folder, monkeypatch
):
    start(target)
    [entry] = entries(folder)
    assert entry.stat().st_mode & 0o077 == 0
    monkeypatch.setenv(LIMIT, str(1.5 * entry.stat().st_size / 1e9))
    flip(entry, 5000)
    held, check = [], packed_file.PackedFile.is_intact

    def holding(self, mapped, *rest):
        held.append(mapped)  # As a thread that is still checking another matrix would.
        return check(self, mapped, *rest)

    monkeypatch.setattr(packed_file.PackedFile, "is_intact", holding)
    assert start(target) == "written"


def test_experts_stay_in_memory_unless_the_model_would_be_refused(monkeypatch):
    model = Footprint("m", 18 * 10**9, 96_000, pageable_bytes=16 * 10**9)

    def plan(free):
        monkeypatch.setattr(machine, "available_memory", lambda: free)
        return plan_memory(Workload([model], 1000, 32768))

    assert plan(18_100 * 10**6).bytes_on_disk == 0
    paged = plan(18_000 * 10**6)
    assert paged.bytes_on_disk > 0
    assert paged.cache_tokens == 4096
    # An automatic draft must pass this check.
    with pytest.raises(ForedraftError, match="for weights"):
        size_cache([model], 32768, None)


def test_a_worker_and_ray_take_the_option(draft, folder):
    with draft_worker(draft, "--weight-cache", str(folder)):
        assert len(entries(folder)) == 1
    assert RayConfig.of({"model": "m", "weight-cache": "none"}).options.weight_cache is None


def test_a_bad_folder_is_refused(target):
    for bad in ("", "none", "a\0b", 3, target / "config.json"):
        with pytest.raises(ForedraftError, match="weight_cache"):
            LLM(target, weight_cache=bad)
    done = invoke("generate", target, "Hi", "--weight-cache", target / "config.json")
    assert_refused(done, "is a file")


def test_the_torch_back_end_warns_that_it_has_no_use_for_a_folder(target, folder, caplog):
    LLM(target, backend="torch", speculation="off", weight_cache=folder).close()
    assert "The option weight_cache has no effect" in caplog.text
    assert not folder.exists()
