"""Chooses a device and a back end for the target and for its draft model."""

import logging
import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec import structs

from foredraft._backends import backend as backends
from foredraft._backends.backend import Placement, open_backend
from foredraft._backends.footprint import Footprint
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._runtime.budget import Workload, has_room_under_load
from foredraft._runtime.dtypes import log_dtype, with_dtype
from foredraft._runtime.resources import USEFUL_CACHE_TOKENS, fitting_tokens, group_by_device
from foredraft._system import machine
from foredraft._system.cache_folder import user_cache_folder
from foredraft._system.extras import has_extra, require_extra
from foredraft._types.errors import OptionError
from foredraft._types.options import BackendName, DtypeName, EngineOptions, Quantization
from foredraft._types.validation import user_path

_log = logging.getLogger("foredraft")

_FASTEST_DRAFT_FORMAT: Quantization = "int8"  # It halves the bytes that a draft step reads.
_KERNELS_NEED = (
    "Triton, a C compiler, Python's headers and an NVIDIA GPU of compute capability 8.0 or later"
)


class _ModelOptions(NamedTuple):
    """What the options ask for the target, or for the draft model."""

    prefix: str  # "draft_" for the draft's options.
    device: str
    backend: BackendName
    quantize: Quantization | None
    needs_quantize: bool  # If false, the weights stay as stored where they cannot be packed.
    dtype: DtypeName = "auto"


class PlacementPolicy:
    """Call `place_target` first if there is a target, since the draft gets what it leaves."""

    def __init__(self, options: EngineOptions) -> None:
        self._options = options
        self._target: Placement | None = None
        self._target_footprints: list[Footprint] = []

    def place_target(self, checkpoint: Checkpoint) -> Placement:
        options, backend = self._options, _target_backend(self._options)
        device, quantize = full_device_name(options.device), options.quantize
        asked = _ModelOptions("", device, backend, quantize, bool(quantize), options.dtype)
        self._check(asked)
        if options.kv_quantize and (backend == "torch" or device not in ("auto", "cpu")):
            raise OptionError(
                f"the torch back end has no {options.kv_quantize} KV cache; leave kv_quantize out, "
                f"or {_native_remedy(asked)}"
            )
        self._target = self._placement_on(
            checkpoint, self._target_devices(checkpoint, asked), asked
        )
        if not self._target.is_cpu:
            self._target_footprints = open_backend(self._target, 1).footprints(checkpoint)
        if self._target.backend == "torch":
            _log_choice(checkpoint, self._target, asked)
        return self._target

    def place_draft(self, checkpoint: Checkpoint, *, prefers_own_gpu: bool) -> Placement:
        options = self._options
        device, backend = full_device_name(options.draft_device), options.draft_backend
        asked = _ModelOptions(
            "draft_", device, backend, draft_format(options), names_draft_format(options)
        )
        self._check(asked)
        if device == "auto" and draft_needs_cpu(options):
            device = "cpu"
        elif device == "auto":
            candidates = [(gpu,) for gpu in self._draft_candidates(prefers_own_gpu)]
            [device] = self._first_suitable(checkpoint, candidates, asked) or ("cpu",)
        chosen = self._placement_on(checkpoint, (device,), asked)
        if chosen.backend == "torch":
            _log_choice(checkpoint, chosen, asked)
        elif self._target and self._target.backend == "torch":
            _log.debug("Running %s on %s", checkpoint.name, chosen)
        return chosen

    def _check(self, asked: _ModelOptions) -> None:
        """Refuses a device or a back end that cannot be had."""
        prefix, device = asked.prefix, asked.device
        is_gpu = device not in ("auto", "cpu")
        if is_gpu and asked.backend == "native":
            raise OptionError(
                f"the native back end runs on the CPU, not on {device}; leave {prefix}backend out"
            )
        if is_gpu or asked.backend == "torch":
            require_extra("torch", f"the device {device}" if is_gpu else "the torch back end")
        if is_gpu and device not in (found := backends.accelerators()):
            raise OptionError(
                f"{prefix}device is {device}, but PyTorch finds {', '.join(found) or 'no GPU'} here"
            )

    def _target_devices(self, checkpoint: Checkpoint, asked: _ModelOptions) -> tuple[str, ...]:
        device, ranks = asked.device, self._options.tensor_parallel
        on_cpu = ("cpu",) * ranks
        if device == "cpu" or asked.backend == "native":
            return on_cpu
        if device != "auto":
            gpus = backends.accelerators()
            gpus = gpus[gpus.index(device) :]
        else:
            gpus = self._usable_gpus if asked.backend == "torch" else self._gpus
            if not gpus or (ranks > 1 and gpus == ["mps"]):
                return on_cpu
        if len(gpus) < ranks:
            raise OptionError(
                f"tensor_parallel is {ranks}, but the available GPUs are {', '.join(gpus)}; "
                "lower it, or set device to cpu"
            )
        if device != "auto":
            return rank_devices(device, ranks)
        if self._options.kv_quantize:
            _log.info("Running on the CPU, since %s cannot keep a quantized KV cache", gpus[0])
            return on_cpu
        candidates = [tuple(gpus[first : first + ranks]) for first in range(len(gpus) - ranks + 1)]
        candidates.sort(key=_has_kernels, reverse=True)
        return self._first_suitable(checkpoint, candidates, asked) or on_cpu

    def _first_suitable(
        self, checkpoint: Checkpoint, candidates: Sequence[tuple[str, ...]], asked: _ModelOptions
    ) -> tuple[str, ...] | None:
        """Returns the first set of GPUs that can run the model, or else says why none can."""
        able = [each for each in candidates if not asked.needs_quantize or _has_kernels(each)]
        for devices in able:
            if self._fits(checkpoint, self._placement_on(checkpoint, devices, asked)):
                return devices
        if able and asked.needs_quantize and asked.backend == "torch":
            return able[0]  # The CPU cannot run that either, and the budget will say what is short.
        if able:
            _log.warning("Running %s on the CPU, since no GPU has room for it", checkpoint.name)
        elif candidates:
            _log.info(
                "Running %s on the CPU, since %s cannot keep quantized weights; that needs %s",
                checkpoint.name,
                candidates[0][0],
                _KERNELS_NEED,
            )
        return None

    def _draft_candidates(self, prefers_own_gpu: bool) -> Iterator[str]:
        """Yields the GPUs for the draft model, best first.

        A GPU of its own helps only a drafter that runs while the target verifies.
        """
        if not self._target:
            yield from self._gpus
        elif not self._target.is_cpu:
            shared = shared_device(self._target.devices)
            spare = [gpu for gpu in self._usable_gpus if gpu not in self._target.devices]
            yield from (*spare, shared) if prefers_own_gpu else (shared, *spare)

    @cached_property
    def _gpus(self) -> list[str]:
        """The GPUs that device="auto" may choose."""
        if not machine.may_have_cuda():
            return []
        if not has_extra("torch"):
            _log.info("This machine has a GPU; pip install 'foredraft[torch]' to use it")
            return []
        if not backends.accelerators():
            _log.info("Running on the CPU, since PyTorch cannot use this machine's GPU")
        return self._usable_gpus

    @cached_property
    def _usable_gpus(self) -> list[str]:
        usable = []
        for gpu in backends.accelerators():
            if reason := backends.reason_against(gpu):
                _log.warning("Not using %s: %s", gpu, reason)
            else:
                usable.append(gpu)
        return usable

    def _fits(self, checkpoint: Checkpoint, placement: Placement) -> bool:
        options = self._options
        useful = min(USEFUL_CACHE_TOKENS, checkpoint.config.max_context)
        tokens = options.kv_cache_tokens or options.max_context or useful
        neighbours = [each for each in self._target_footprints if each.device in placement.devices]
        own = open_backend(placement, 1).footprints(checkpoint)
        if neighbours:  # A draft can run elsewhere, so it must leave the target its reserves.
            vocabulary, limits = checkpoint.config.vocabulary, placement.limits
            workload = Workload(neighbours, vocabulary, tokens, own, limits=limits)
            return has_room_under_load(workload, tokens)
        return all(fitting_tokens(group, free) >= tokens for group, free in group_by_device(own))

    def _placement_on(
        self, checkpoint: Checkpoint, devices: tuple[str, ...], asked: _ModelOptions
    ) -> Placement:
        options = self._options
        if asked.backend != "torch" and devices[0] == "cpu":
            return Placement(
                "native",
                devices,
                asked.quantize,
                weight_cache=weight_cache_folder(options),
                kv_quantize=options.kv_quantize,
            )
        for device in devices:
            if reason := backends.reason_against(device):
                raise OptionError(f"{reason}, or choose another {asked.prefix}device")
        placement = Placement("torch", devices, cuda_graphs=options.cuda_graphs)
        if _has_kernels(devices):
            placement = structs.replace(placement, triton=True, quantize=asked.quantize)
        elif asked.needs_quantize:
            raise OptionError(
                f"the torch back end cannot keep {asked.quantize} weights packed on {devices[0]}, "
                f"as that needs {_KERNELS_NEED}; leave {asked.prefix}quantize out, or "
                f"{_native_remedy(asked)}"
            )
        return with_dtype(checkpoint, placement, asked.dtype)


def _target_backend(options: EngineOptions) -> BackendName:
    """An option that only the torch back end has selects it."""
    for name in ("tensor_parallel", "dtype"):
        if getattr(options, name) != getattr(EngineOptions, name):
            if options.backend == "native":
                raise OptionError(f"{name} needs the torch back end; leave backend or {name} out")
            return "torch"
    return options.backend


def _native_remedy(asked: _ModelOptions) -> str:
    remedy = "run on the CPU with the native back end"
    return remedy if asked.dtype == "auto" else f"{remedy}, without dtype"


def _has_kernels(devices: tuple[str, ...]) -> bool:
    return all(map(backends.has_kernels, devices))


def _log_choice(checkpoint: Checkpoint, placement: Placement, asked: _ModelOptions) -> None:
    _log.debug("Running %s on %s", checkpoint.name, placement)
    if placement.devices[0].startswith("cuda") and not placement.triton:
        _log.info(
            "Running %s without the faster kernels, which need %s", checkpoint.name, _KERNELS_NEED
        )
    log_dtype(checkpoint, placement, asked.dtype)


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


def names_draft_format(options: EngineOptions) -> bool:
    return options.draft_quantize not in ("auto", None)


def draft_needs_cpu(options: EngineOptions) -> bool:
    """Whether the options ask for something that only a draft model on the CPU can have."""
    return options.draft_backend == "native" or bool(options.draft_threads)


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
