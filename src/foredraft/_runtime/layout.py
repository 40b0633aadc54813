"""When a draft model gets a worker process, and how many threads each process gets.

The rules need only the names of devices. So they serve both an engine that is about to load its
models, and a scheduler such as Ray, which must reserve hardware before any model is opened.
"""

from dataclasses import dataclass, replace

from foredraft._drafters.ssd.sockets import is_address
from foredraft._runtime.placement import (
    draft_needs_cpu,
    full_device_name,
    names_draft_format,
    rank_devices,
    shared_device,
)
from foredraft._runtime.resources import divide_cores
from foredraft._types.options import METHODS_WITH_A_MODEL, EngineOptions, Method


@dataclass(frozen=True)
class DeviceLayout:
    """The devices of an engine's models on this host."""

    target: tuple[str, ...]  # One device for each rank.
    draft: str | None = None  # None if no draft model runs on this host.
    has_worker: bool = False  # Whether the draft model runs in an SSD worker process.

    @property
    def devices(self) -> tuple[str, ...]:
        return (*self.target, self.draft) if self.draft else self.target

    @property
    def engine_uses_cpu(self) -> bool:
        """Whether the engine's own process runs a model on the CPU."""
        return self.target[0] == "cpu" or (self.draft == "cpu" and not self.has_worker)

    @property
    def worker_uses_cpu(self) -> bool:
        return self.has_worker and self.draft == "cpu"

    def thread_counts(self, cores: int, options: EngineOptions) -> tuple[int, int]:
        """Returns the engine's threads and the worker's threads, which are 0 without a worker."""
        if not self.has_worker:
            return options.threads or cores, 0
        # A model on GPUs needs only one core for each GPU, to launch its kernels.
        threads = options.threads or (None if self.engine_uses_cpu else len(self.target))
        draft_threads = options.draft_threads or (None if self.worker_uses_cpu else 1)
        return divide_cores(cores, threads, draft_threads)


def draft_has_own_hardware(target: tuple[str, ...], draft: str, options: EngineOptions) -> bool:
    """Whether the draft model can run while the target verifies. If so, "auto" chooses SSD."""
    return draft not in target or (draft == "cpu" and bool(options.draft_threads))


@dataclass(frozen=True)
class Reservation:
    """The hardware to set aside for one engine, and the options that keep the engine within it."""

    options: EngineOptions
    cores: int
    gpus: int  # The engine must see them as cuda:0, cuda:1 and so on.


def reserve(method: Method, options: EngineOptions, cores: int) -> Reservation:
    """Fixes the devices and thread counts of an engine whose share of the host is `cores`.

    Left to itself, an engine would take every core and any GPU that it finds. Options that would
    have no effect stay unset, because the engine warns about them.
    """
    layout = _expected_layout(method, options)
    threads, draft_threads = layout.thread_counts(cores, options)
    pinned = replace(options, device=layout.target[0])
    if layout.draft and layout.target[0] != "cpu":
        pinned = replace(pinned, draft_device=layout.draft)
    if layout.engine_uses_cpu:
        pinned = replace(pinned, threads=threads)
    if layout.worker_uses_cpu:
        pinned = replace(pinned, draft_threads=draft_threads)
    engine_cores = max(pinned.threads or 1, len(layout.target))
    gpus = [int(name.removeprefix("cuda:")) for name in layout.devices if name.startswith("cuda:")]
    return Reservation(pinned, engine_cores + draft_threads, max(gpus, default=-1) + 1)


def _expected_layout(method: Method, options: EngineOptions) -> DeviceLayout:
    """Uses no GPU that the options do not name, and assumes that draft="auto" finds a model."""
    device = "cpu" if options.device == "auto" else options.device
    target = rank_devices(device, options.tensor_parallel)
    if options.draft is None or is_address(options.draft) or method not in METHODS_WITH_A_MODEL:
        return DeviceLayout(target)
    draft = full_device_name(options.draft_device)
    if draft == "auto":
        # Not every GPU can keep weights packed, and it is not yet known which one will be given.
        on_cpu = draft_needs_cpu(options) or names_draft_format(options)
        draft = "cpu" if on_cpu else shared_device(target)
    chooses_ssd = method == "auto" and draft_has_own_hardware(target, draft, options)
    return DeviceLayout(target, draft, has_worker=method == "ssd" or chooses_ssd)
