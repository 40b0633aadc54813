"""Chooses a device and a back end for the target and for its draft model."""

import logging
import os
from collections.abc import Iterator
from functools import cached_property

from foredraft._backends import backend as backends
from foredraft._backends.backend import Placement, open_backend
from foredraft._backends.footprint import Footprint
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._runtime.resources import USEFUL_CACHE_TOKENS, fitting_tokens, group_by_device
from foredraft._system import machine
from foredraft._system.cache_folder import user_cache_folder
from foredraft._system.extras import has_extra, require_extra
from foredraft._types.errors import OptionError
from foredraft._types.options import BackendName, EngineOptions, Quantization
from foredraft._types.validation import user_path

_log = logging.getLogger("foredraft")

_FASTEST_DRAFT_FORMAT: Quantization = "int8"


class PlacementPolicy:
    """Call `place_target` first if there is a target, since the draft gets what it leaves."""

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self._target: Placement | None = None
        self._target_footprints: list[Footprint] = []

    def place_target(self, checkpoint: Checkpoint) -> Placement:
        options, ranks = self._options, self._options.tensor_parallel
        backend = options.backend
        if ranks > 1:
            if backend == "native":
                raise OptionError("tensor_parallel needs the torch back end; leave backend out")
            backend = "torch"
        self._check("", options.device, backend, options.quantize)
        if options.kv_quantize and (backend == "torch" or options.device not in ("auto", "cpu")):
            raise OptionError(
                f"the torch back end has no {options.kv_quantize} KV cache; leave kv_quantize out, "
                "or run on the CPU with the native back end"
            )
        devices = self._target_devices(checkpoint, backend)
        self._target = self._placement_on(devices, backend, options.quantize)
        if not self._target.is_cpu:
            self._target_footprints = self._footprints(checkpoint, devices)
        if self._target.backend == "torch":
            _log.debug("Running %s on %s", checkpoint.name, self._target)
        return self._target

    def place_draft(self, checkpoint: Checkpoint, *, prefers_own_gpu: bool) -> Placement:
        options = self._options
        asked = None if options.draft_quantize == "auto" else options.draft_quantize
        self._check("draft_", options.draft_device, options.draft_backend, asked)
        device = full_device_name(options.draft_device)
        if device == "auto":
            needs_cpu = draft_needs_cpu(options)
            device = "cpu" if needs_cpu else self._draft_device(checkpoint, prefers_own_gpu)
        chosen = self._placement_on((device,), options.draft_backend, draft_format(options))
        is_target_on_torch = self._target is not None and self._target.backend == "torch"
        if chosen.backend == "torch" or is_target_on_torch:
            _log.debug("Running %s on %s", checkpoint.name, chosen)
        return chosen

    def _check(
        self, prefix: str, device: str, backend: BackendName, quantize: Quantization | None
    ) -> None:
        """Refuses options that cannot run together.

        `prefix` is "draft_" for the draft's options.
        """
        is_gpu = device not in ("auto", "cpu")
        if is_gpu and backend == "native":
            raise OptionError(
                f"the native back end runs on the CPU, not on {device}; leave {prefix}backend out"
            )
        if not (is_gpu or backend == "torch"):
            return
        if quantize:
            raise OptionError(
                f"the torch back end cannot keep {quantize} weights packed; leave {prefix}quantize "
                "out, or run on the CPU with the native back end"
            )
        require_extra("torch", f"the device {device}" if is_gpu else "the torch back end")
        if is_gpu and full_device_name(device) not in (found := backends.accelerators()):
            raise OptionError(
                f"{prefix}device is {device}, but PyTorch finds {', '.join(found) or 'no GPU'} here"
            )

    def _target_devices(self, checkpoint: Checkpoint, backend: BackendName) -> tuple[str, ...]:
        device, ranks = full_device_name(self._options.device), self._options.tensor_parallel
        on_cpu = ("cpu",) * ranks
        if device == "cpu" or backend == "native":
            return on_cpu
        gpus = backends.accelerators() if backend == "torch" or device != "auto" else self._gpus
        if device == "auto" and (not gpus or (ranks > 1 and gpus == ["mps"])):
            return on_cpu
        gpus = gpus if device == "auto" else gpus[gpus.index(device) :]
        if len(gpus) < ranks:
            raise OptionError(
                f"tensor_parallel is {ranks}, but the available GPUs are {', '.join(gpus)}; "
                "lower it, or set device to cpu"
            )
        if device != "auto":
            return rank_devices(device, ranks)
        if self._options.quantize or self._options.kv_quantize:
            what = "quantized weights" if self._options.quantize else "a quantized KV cache"
            _log.info("Running on the CPU, since %s cannot keep %s", gpus[0], what)
            return on_cpu
        for first in range(len(gpus) - ranks + 1):
            if self._fits(checkpoint, devices := tuple(gpus[first : first + ranks])):
                return devices
        _log.warning("Running %s on the CPU, since no GPU has room for it", checkpoint.name)
        return on_cpu

    def _draft_device(self, checkpoint: Checkpoint, prefers_own_gpu: bool) -> str:
        candidates = list(self._draft_candidates(prefers_own_gpu))
        for device in candidates:
            if self._fits(checkpoint, (device,)):
                return device
        if candidates:
            _log.warning("Running %s on the CPU, since no GPU has room for it", checkpoint.name)
        return "cpu"

    def _draft_candidates(self, prefers_own_gpu: bool) -> Iterator[str]:
        """Yields the GPUs for the draft model, best first.

        A GPU of its own helps only a drafter that runs while the target verifies.
        """
        if not self._target:
            yield from self._gpus
        elif not self._target.is_cpu:
            shared = shared_device(self._target.devices)
            spare = [gpu for gpu in backends.accelerators() if gpu not in self._target.devices]
            yield from (*spare, shared) if prefers_own_gpu else (shared, *spare)

    @cached_property
    def _gpus(self) -> list[str]:
        """The GPUs that device="auto" may choose."""
        if not machine.may_have_cuda():
            return []
        if not has_extra("torch"):
            _log.info("This machine has a GPU; pip install 'foredraft[torch]' to use it")
            return []
        if not (gpus := backends.accelerators()):
            _log.info("Running on the CPU, since PyTorch cannot use this machine's GPU")
        return gpus

    def _fits(self, checkpoint: Checkpoint, devices: tuple[str, ...]) -> bool:
        options = self._options
        useful = min(USEFUL_CACHE_TOKENS, checkpoint.config.max_context)
        tokens = options.kv_cache_tokens or options.max_context or useful
        neighbours = [each for each in self._target_footprints if each.device in devices]
        groups = group_by_device(neighbours + self._footprints(checkpoint, devices))
        return all(fitting_tokens(group, free) >= tokens for group, free in groups)

    def _footprints(self, checkpoint: Checkpoint, gpus: tuple[str, ...]) -> list[Footprint]:
        return open_backend(self._placement_on(gpus, "torch", None), 1).footprints(checkpoint)

    def _placement_on(
        self, devices: tuple[str, ...], backend: BackendName, quantize: Quantization | None
    ) -> Placement:
        if backend == "torch" or devices[0] != "cpu":
            return Placement("torch", devices, cuda_graphs=self._options.cuda_graphs)
        return Placement(
            "native",
            devices,
            quantize,
            weight_cache=weight_cache_folder(self._options),
            kv_quantize=self._options.kv_quantize,
        )


def weight_cache_folder(options: EngineOptions) -> str | None:
    if options.weight_cache is None:
        return None
    if options.weight_cache == "auto":
        if cache := user_cache_folder():
            return str(cache / "weights")
        _log.info("Not using the weight cache, since this user has no home folder")
        return None
    folder = user_path(options.weight_cache).absolute()
    if os.path.isfile(folder):  # noqa: PTH113
        raise OptionError(f"weight_cache must be a folder, but {folder} is a file")
    return str(folder)


def draft_format(options: EngineOptions) -> Quantization | None:
    return _FASTEST_DRAFT_FORMAT if options.draft_quantize == "auto" else options.draft_quantize


def draft_needs_cpu(options: EngineOptions) -> bool:
    """Whether the options ask for something that only a draft model on the CPU can have."""
    is_quantized = options.draft_quantize not in ("auto", None)
    return is_quantized or options.draft_backend == "native" or bool(options.draft_threads)


def rank_devices(device: str, ranks: int) -> tuple[str, ...]:
    """Returns each rank's device. On CUDA, the ranks take consecutive GPUs from `device` on."""
    kind, _, first = full_device_name(device).partition(":")
    if kind != "cuda":
        return (kind,) * ranks
    return tuple(f"cuda:{int(first) + rank}" for rank in range(ranks))


def shared_device(target: tuple[str, ...]) -> str:
    """Returns the target's device that a draft model shares when it has none of its own."""
    return target[-1]


def full_device_name(device: str) -> str:
    return "cuda:0" if device == "cuda" else device
