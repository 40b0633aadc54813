"""Opens the back end for a placement, and says what a model weighs there."""

from collections import Counter
from typing import Protocol, cast

from msgspec import structs

from foredraft._backends.footprint import Footprint
from foredraft._backends.native import model as native
from foredraft._backends.native import weights as native_weights
from foredraft._backends.native.packing import choose_formats
from foredraft._backends.placement import HeadSpec
from foredraft._backends.placement import Placement as Placement
from foredraft._backends.torch import shard
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._core.costs import ExpertRouting
from foredraft._core.interfaces import Model, Network
from foredraft._core.limits import Limits
from foredraft._system import machine


class Backend(Protocol):
    def footprints(self, checkpoint: Checkpoint) -> list[Footprint]:
        """Returns the memory that the model would need on each of its devices."""

    def load(
        self, checkpoint: Checkpoint, cache_tokens: int, head: HeadSpec | None = None
    ) -> Model: ...


def open_backend(placement: Placement, threads: int, beside: Backend | None = None) -> Backend:
    """Opens the back end for a placement.

    Give `beside` if the two back ends' models never run at the same time: native back ends then
    share one thread pool. PyTorch is imported only for a placement that needs it.
    """
    if placement.backend == "native":
        if isinstance(beside, native.NativeBackend):
            return beside.beside(placement)
        return native.NativeBackend.start(threads, placement)
    if len(placement.devices) > 1:
        from foredraft._backends.torch.parallel import ParallelBackend

        return ParallelBackend(placement, threads)
    from foredraft._backends.torch.model import TorchBackend

    return TorchBackend(placement, threads)


class _KernelUser(Protocol):
    """Any model or head of the torch back end."""

    kernels: frozenset[str]  # Those that passed their checks at load.


def limits_of(network: Network, placement: Placement) -> Limits:
    """The limits for a loaded model or head. Its attention kernel may have failed its check."""
    if placement.triton and "attention" not in cast(_KernelUser, network).kernels:
        placement = structs.replace(placement, triton=False)
    return placement.limits


def weight_bytes(checkpoint: Checkpoint, placement: Placement) -> int:
    """Returns the bytes of all the weights that are loaded, summed over the ranks."""
    return sum(_loaded_sizes(checkpoint, placement).values())


def active_weight_bytes(checkpoint: Checkpoint, placement: Placement) -> int:
    """Returns the same, but with only as many experts as one token reads."""
    return sum(active_sizes(checkpoint, placement).values())


def expert_routing(checkpoint: Checkpoint, placement: Placement) -> ExpertRouting | None:
    """Returns None for a dense model."""
    config = checkpoint.config
    routed = {name: spec for name, spec in config.tensors.items() if spec.top_k}
    if not routed:
        return None
    sizes = active_sizes(checkpoint, placement)
    if not config.tied_output:
        sizes.pop("embedding", None)  # A token reads only its own row.
    share = sum(sizes[name] for name in routed) / sum(sizes.values())
    first, *_ = routed.values()
    assert first.top_k
    return ExpertRouting(first.top_k, first.shape[0], share)


def _loaded_sizes(checkpoint: Checkpoint, placement: Placement) -> dict[str, int]:
    if placement.backend == "native":
        return native_weights.packed_sizes(checkpoint, placement.quantize)
    return shard.loaded_sizes(checkpoint, shard.Shard(checkpoint.config), placement)


def active_sizes(checkpoint: Checkpoint, placement: Placement) -> dict[str, int]:
    """Returns each tensor's part of `active_weight_bytes`."""
    sizes = _loaded_sizes(checkpoint, placement)
    return sizes | {
        name: sizes[name] * spec.top_k // spec.shape[0]
        for name, spec in checkpoint.config.tensors.items()
        if spec.top_k
    }


def weight_format(checkpoint: Checkpoint, placement: Placement) -> str:
    """Names the format that most of the loaded weights' bytes have."""
    formats, totals = _format_names(checkpoint, placement), Counter[str]()
    for name, size in _loaded_sizes(checkpoint, placement).items():
        totals[formats[name]] += size
    return max(totals, key=totals.__getitem__)


def _format_names(checkpoint: Checkpoint, placement: Placement) -> dict[str, str]:
    if placement.backend == "native":
        formats = choose_formats(checkpoint, placement.quantize)
        return {name: packed.name for name, packed in formats.items()}
    return shard.format_names(checkpoint, placement)


def hardware_name(placement: Placement) -> str:
    if placement.backend == "native":
        return f"native kernels for {native.instruction_set()}"
    from foredraft._backends.torch import devices

    return devices.describe(placement.devices[0])


def accelerators() -> list[str]:
    from foredraft._backends.torch import devices

    return devices.accelerators()


def reason_against(device: str) -> str | None:
    from foredraft._backends.torch import devices

    return devices.reason_against(device)


def has_kernels(device: str) -> bool:
    from foredraft._backends.torch import devices

    return devices.has_kernels(device)


def emulates_bfloat16(device: str) -> bool:
    from foredraft._backends.torch import devices

    return devices.emulates_bfloat16(device)


def free_memory(device: str) -> int:
    if device == "cpu":
        return machine.available_memory()
    from foredraft._backends.torch import devices

    return devices.free_memory(device)
