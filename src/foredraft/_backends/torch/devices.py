"""Finds accelerators, and copies data between them and the host."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from foredraft._types.errors import ForedraftError


def accelerators() -> list[str]:
    if torch.cuda.is_available():
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return ["mps"] if torch.backends.mps.is_available() else []


def describe(device: str) -> str:
    name = torch.cuda.get_device_name(device) if device.startswith("cuda") else device
    return f"PyTorch {torch.__version__} on {name}"


def free_memory(accelerator: str) -> int:
    if accelerator == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    torch.cuda.empty_cache()  # The driver counts the blocks that PyTorch has cached as used.
    return torch.cuda.mem_get_info(accelerator)[0]


@contextmanager
def inference_on(device: torch.device) -> Iterator[None]:
    """Enters inference mode and selects the device.

    Both settings are thread-local, and any thread may call a model, so every call sets them.
    """
    with torch.inference_mode(), torch.cuda.device(device) if _is_cuda(device) else nullcontext():
        yield


def pinned(array: NDArray[Any], device: torch.device) -> Tensor:
    """The array as a host tensor. For CUDA it is pinned, which allows an asynchronous copy."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if _is_cuda(device) else tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return pinned(array, device).to(device, non_blocking=_is_cuda(device))


def fetch(*tensors: Tensor) -> list[NDArray[Any]]:
    """Copies tensors to the host, with one synchronization. Nothing else waits for the device."""
    device = tensors[0].device
    copies = [tensor.to("cpu", non_blocking=_is_cuda(device)) for tensor in tensors]
    if _is_cuda(device):
        torch.cuda.current_stream(device).synchronize()
    return [copy.numpy() for copy in copies]


def _is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


class DeviceStatus:
    """Whether a model may still run. Its parts share this, so that none need refer to the model."""

    def __init__(self, device: torch.device) -> None:
        self.fault: str | None = None
        self.is_halted = False
        self._device = device

    def check_running(self) -> None:
        if self.is_halted:
            raise RuntimeError("the model has been halted")

    @contextmanager
    def context(self) -> Iterator[None]:
        """Selects the model's device, and turns its failures into ForedraftError."""
        device = self._device
        try:
            with inference_on(device):
                yield
        except torch.OutOfMemoryError:
            raise ForedraftError(
                f"{device} has run out of memory; lower kv_cache_tokens, or free some of its memory"
            ) from None
        except torch.AcceleratorError as error:  # The device stays unusable until the process ends.
            self.fault = f"{device} has failed: {str(error).splitlines()[0]}"
            raise ForedraftError(self.fault) from error
