"""The cores, memory and GPUs that this process may use, within its container's limits."""

import ctypes
import gc
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import psutil

_CPUS = Path("/sys/devices/system/cpu")
_PERFORMANCE_CPUS = Path("/sys/devices/cpu_core/cpus")
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")
_GPU_DRIVERS = [Path("/dev/nvidiactl"), Path("/dev/dxg")]  # WSL has /dev/dxg.

# What a cgroup cannot reclaim without swap, as memory.stat names it. Files in shared memory are on
# the lists of anonymous pages. Version 1 does not report the kernel's own memory there.
_UNRECLAIMABLE = (
    *("active_anon", "inactive_anon", "unevictable"),
    *("slab_unreclaimable", "kernel_stack", "pagetables", "sock"),
)


def usable_cores() -> int:
    """Counts the physical performance cores within the affinity mask and any cgroup quota."""
    if sys.platform == "darwin":
        asked = subprocess.run(["sysctl", "-n", "hw.perflevel0.physicalcpu"], capture_output=True)
        return int(asked.stdout or psutil.cpu_count(logical=False) or 1)
    allowed = os.sched_getaffinity(0)
    if performance := allowed & _cpu_list(_read(_PERFORMANCE_CPUS)):
        allowed = performance
    # Hyperthreads of one core have the same list of siblings, so each core counts once.
    cores = {_read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed}
    return max(1, min([len(cores), *_cpu_quotas()]))


def release_freed_memory() -> None:
    """Returns freed heap memory to the system.

    glibc would keep it for later calls of malloc, but packed weights are not allocated by malloc.
    """
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def available_memory() -> int:
    """Returns the bytes that can be allocated without swapping or exceeding a cgroup's limit."""
    headrooms = [psutil.virtual_memory().available]
    for group in _cgroups():
        stat = _memory_stat(group)
        used = max(stat.get("anon", 0), sum(stat.get(name, 0) for name in _UNRECLAIMABLE))
        # Above memory.high, the kernel slows a process almost to a halt.
        limits = [_read(group / name) for name in ("memory.max", "memory.high")]
        headrooms += [int(limit) - used for limit in limits if limit.isdigit()]
    for group in _cgroups("memory"):
        stat = _memory_stat(group)
        used = sum(stat.get(f"total_{name}", 0) for name in _UNRECLAIMABLE)
        used = max(stat.get("total_rss", 0), used)
        if (limit := _read(group / "memory.limit_in_bytes")).isdigit():
            # The hierarchical limit includes those of ancestors that a container cannot see.
            headrooms.append(
                min(int(limit), stat.get("hierarchical_memory_limit", int(limit))) - used
            )
    return max(0, min(headrooms))


def resident_memory() -> int:
    return int(psutil.Process().memory_info().rss)


def processor_name() -> str:
    named = re.search(r"^model name\s*: (.+)", _read(Path("/proc/cpuinfo")), re.MULTILINE)
    return named[1] if named else platform.processor() or platform.machine()


def may_have_cuda() -> bool:
    """Looks for a GPU driver without importing PyTorch, which takes seconds."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(path.exists() for path in _GPU_DRIVERS)


def _cpu_quotas() -> list[int]:
    """Returns the whole cores that each cgroup with a CPU quota allows."""
    quotas = [_read(group / "cpu.max").partition(" ")[::2] for group in _cgroups()]
    for group in _cgroups("cpu"):
        quotas.append((_read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")))
    return [int(quota) // int(period) for quota, period in quotas if quota.isdigit()]


def _cgroups(controller: str = "") -> list[Path]:
    """Returns this process's cgroup and its ancestors, each of which may set limits.

    Version 1 has a hierarchy for each `controller`. Version 2 has one, with an empty name.
    """
    root, names = _CGROUPS / controller, []
    for line in _read(_OWN_CGROUP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            names = list(filter(None, path.split("/")))
    # A container may be told the host's path, though only its own part of the tree is mounted.
    while names and not os.access(root.joinpath(*names), os.F_OK):
        del names[0]
    return [root.joinpath(*names[:depth]) for depth in range(len(names) + 1)]


def _memory_stat(group: Path) -> dict[str, int]:
    lines = _read(group / "memory.stat").splitlines()
    return {name: int(count) for name, count in map(str.split, lines)}


def _cpu_list(text: str) -> set[int]:
    """Parses the kernel's notation for a set of processors, such as "0-3,5"."""
    spans = [[int(end) for end in span.split("-")] for span in text.split(",") if span]
    return {cpu for span in spans for cpu in range(span[0], span[-1] + 1)}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
