"""Copies between the host and a device. In a pass, only `Download.wait` makes the host wait."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def pinned(array: NDArray[Any], device: torch.device) -> Tensor:
    """The array as a host tensor. For CUDA it is pinned, which allows an asynchronous copy."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return pinned(array, device).to(device, non_blocking=device.type == "cuda")


class Download:
    """A copy that is queued behind the device's other work.

    A device works in order. So once any later copy has arrived, reading this one costs no wait.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        is_cuda = tensors[0].is_cuda
        self._copies = [tensor.to("cpu", non_blocking=is_cuda) for tensor in tensors]
        self._arrival = None
        if is_cuda:
            self._arrival = torch.cuda.current_stream(tensors[0].device).record_event()

    def wait(self) -> list[NDArray[Any]]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return [copy.numpy() for copy in self._copies]
