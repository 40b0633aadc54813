"""Finding and dividing cores and memory."""

import os
import sys

import pytest

from foredraft import ForedraftError
from foredraft._backends.footprint import Footprint, GroupBytes
from foredraft._runtime.resources import cache_tokens, divide_cores, fitting_tokens
from foredraft._system import machine

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's own files")


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files of a made-up machine that has eight logical processors."""
    for name in ("_CPUS", "_PERFORMANCE_CPUS", "_CGROUPS", "_OWN_CGROUP"):
        monkeypatch.setattr(machine, name, tmp_path / name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))

    def write_file(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    return write_file


@linux_only
def test_cores_are_physical_fast_and_within_the_quota(write):
    assert machine.usable_cores() == 8
    for cpu in range(8):
        write(f"_CPUS/cpu{cpu}/topology/thread_siblings_list", str(cpu // 2))
    assert machine.usable_cores() == 4
    write("_PERFORMANCE_CPUS", "0-3,5\n")
    assert machine.usable_cores() == 3
    write("_OWN_CGROUP", "0::/outer/inner\n")
    write("_CGROUPS/outer/inner/cpu.max", "max 100000\n")
    write("_CGROUPS/outer/cpu.max", "250000 100000\n")
    assert machine.usable_cores() == 2
    write("_CGROUPS/cpu/cpu.cfs_quota_us", "50000")
    write("_CGROUPS/cpu/cpu.cfs_period_us", "100000")
    assert machine.usable_cores() == 1


@linux_only
def test_memory_is_within_the_cgroups_limit(write):
    write("_CGROUPS/memory.max", "5000\n")
    write("_CGROUPS/memory.stat", "anon 1200\nfile 3000\n")
    assert machine.available_memory() == 3800


@linux_only
def test_memory_high_and_all_that_cannot_be_reclaimed_count(write):
    write("_OWN_CGROUP", "0::/outer/inner\n")
    write("_CGROUPS/outer/inner/memory.max", "max\n")
    write("_CGROUPS/outer/memory.max", "9000\n")
    write("_CGROUPS/outer/memory.high", "5000\n")
    write(
        "_CGROUPS/outer/memory.stat",
        "anon 1000\nshmem 500\nactive_anon 900\ninactive_anon 600\nunevictable 40\n"
        "slab_unreclaimable 7\npagetables 3\nslab_reclaimable 800\nactive_file 2000\n",
    )
    assert machine.available_memory() == 5000 - 1550


@linux_only
@pytest.mark.parametrize("host_path", ["", "/docker/abc"], ids=["host", "container"])
def test_a_version_1_subgroup_and_its_ancestors_set_limits(write, host_path):
    own = f"{host_path}/slurm/job"
    write("_OWN_CGROUP", f"9:name=systemd:/\n4:memory:{own}\n1:cpu,cpuacct:{own}\n0::/\n")
    write("_CGROUPS/memory/memory.limit_in_bytes", "9223372036854771712\n")
    write("_CGROUPS/memory/slurm/job/memory.limit_in_bytes", "5000\n")
    write("_CGROUPS/memory/slurm/job/memory.stat", "rss 1\ntotal_rss 1000\ntotal_cache 3000\n")
    assert machine.available_memory() == 4000
    write("_CGROUPS/memory/slurm/memory.limit_in_bytes", "8000\n")
    write(
        "_CGROUPS/memory/slurm/memory.stat",
        "total_rss 4000\ntotal_active_anon 4000\ntotal_inactive_anon 900\ntotal_shmem 900\n",
    )
    assert machine.available_memory() == 3100
    write("_CGROUPS/memory/memory.stat", "hierarchical_memory_limit 7000\ntotal_rss 6000\n")
    assert machine.available_memory() == 1000
    write("_CGROUPS/cpu/slurm/job/cpu.cfs_quota_us", "300000")
    write("_CGROUPS/cpu/slurm/job/cpu.cfs_period_us", "100000")
    assert machine.usable_cores() == 3


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((1, None, None), (1, 1)),
        ((2, None, None), (1, 1)),
        ((16, None, None), (12, 4)),
        ((16, 10, None), (10, 6)),
        ((16, None, 2), (14, 2)),
        ((2, 2, 3), (2, 3)),
    ],
)
def test_verifier_and_worker_divide_the_cores(given, expected):
    assert divide_cores(*given) == expected


@pytest.mark.parametrize(
    ("room", "expected"), [(500, 500), (1500, 1000), (8000, 4000), (10**6, 64000)]
)
def test_the_cache_takes_half_the_room_but_one_context_if_it_can(room, expected):
    model = Footprint("model", weight_bytes=2**30, bytes_per_token=2**20)
    assert cache_tokens([model], 1000, None, 2**30 + room * 2**20) == expected


def test_a_cache_that_may_shrink_takes_what_fits():
    models, free = [Footprint("draft", 0, 2**20, working_bytes=0)], 500 * 2**20
    assert cache_tokens(models, 1000, 400, free, may_shrink=True) == 400
    assert cache_tokens(models, 1000, 600, free, may_shrink=True) == 500


WINDOWED = Footprint("windowed", 10**9, 0, group_bytes=GroupBytes(128, window_token=2**10))
HYBRID = Footprint("hybrid", 10**9, 2**14, group_bytes=GroupBytes(state=2**26, log_row=2**20))


@pytest.mark.parametrize("models", [[WINDOWED], [HYBRID], [WINDOWED, HYBRID]])
def test_the_tokens_that_fit_are_the_most_that_do(models):
    room = sum(model.cache_bytes(20_000) for model in models) + 12_345
    tokens = fitting_tokens(models, room + 10**9 * len(models))
    used, more = (sum(model.cache_bytes(n) for model in models) for n in (tokens, tokens + 1))
    assert used <= room < more


def test_a_cache_that_stops_growing_is_bounded_by_its_bookkeeping():
    assert WINDOWED.cache_bytes(10**7) == WINDOWED.cache_bytes(10**12)
    assert cache_tokens([WINDOWED], 32_768, None, 2 * 10**9) == 64 * 32_768
    with pytest.raises(ForedraftError, match=r"needs 48\.0 GB.*lower kv_cache_tokens"):
        cache_tokens([WINDOWED], 32_768, 10**9, 2 * 10**9)


def test_a_refusal_names_the_recurrent_states():
    states = f"{HYBRID.cache_bytes(0) / 1e9:.1f} GB for recurrent states"
    with pytest.raises(ForedraftError, match=f"1.0 GB for weights, {states}"):
        cache_tokens([HYBRID], 1000, None, 14 * 10**8)
