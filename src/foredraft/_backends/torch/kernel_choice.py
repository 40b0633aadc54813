"""Decides at load which kernels a model runs. The others fall back to their reference."""

import importlib
from collections.abc import Callable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, distributed

from foredraft._backends.torch.weights import TorchWeights
from foredraft._system.process import relayed_log

# Each is a module of `kernels`. Its `check` compiles it for a model, and compares it with the
# reference on a small input.
KERNELS = ("attention", "elementwise", "matmul", "experts", "recurrent", "sampler")

_chosen: WeakKeyDictionary[TorchWeights, frozenset[str]] = WeakKeyDictionary()


def working_kernels(weights: TorchWeights) -> frozenset[str]:
    if not weights.placement.triton:
        return frozenset()
    if weights not in _chosen:
        passed = [_passes_check(name, weights) for name in KERNELS]
        if weights.shard.ranks > 1:  # The kernels decide the padding, which all ranks must share.
            votes = torch.tensor(passed, dtype=torch.int32, device=weights.device)
            distributed.all_reduce(votes, distributed.ReduceOp.MIN)
            passed = votes.tolist()
        names = {name for name, has_passed in zip(KERNELS, passed, strict=True) if has_passed}
        if "attention" not in names:  # Only attention's ragged batches carry the states' plans.
            names.discard("recurrent")
        _chosen[weights] = frozenset(names)
    return _chosen[weights]


def seeded_normal(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    """Returns a function from sizes to random inputs for a kernel's check, the same in each run."""
    generator = torch.Generator().manual_seed(0)
    return lambda *sizes: torch.randn(sizes, generator=generator).to(device, dtype)


def _passes_check(name: str, weights: TorchWeights) -> bool:
    try:
        importlib.import_module(f"{__package__}.kernels.{name}").check(weights)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise  # The reference would fail on this device too.
    except Exception as error:
        relayed_log.debug("The check of the %s kernel failed", name, exc_info=True)
        relayed_log.warning(
            "The %s kernel does not work on %s (%s: %s), so PyTorch runs that part, more slowly",
            name,
            weights.device,
            type(error).__name__,
            " ".join(str(error).split())[:200],
        )
        return False
    return True
