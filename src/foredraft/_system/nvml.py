"""Asks NVIDIA's management library for a GPU's memory. Unlike CUDA, it needs no context there."""

from typing import NamedTuple

import pynvml


class GpuMemory(NamedTuple):
    total: int  # In bytes.
    free: int


def gpu_memory(uuid: str) -> GpuMemory | None:
    """Returns None if the library is missing or does not know, as for an integrated GPU.

    The library numbers GPUs in another order than CUDA, and ignores CUDA_VISIBLE_DEVICES. So a GPU
    is named by its UUID.
    """
    try:
        pynvml.nvmlInit()
        try:
            memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}"))
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None
    return GpuMemory(memory.total, memory.free)
