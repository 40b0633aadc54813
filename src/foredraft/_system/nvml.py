"""Asks NVIDIA's management library for a GPU's memory. Unlike CUDA, it needs no context there."""

import ctypes


class GpuMemory(ctypes.Structure):
    """nvmlMemory_t, in bytes."""

    _fields_ = (("total", ctypes.c_uint64), ("free", ctypes.c_uint64), ("used", ctypes.c_uint64))


def gpu_memory(uuid: str) -> GpuMemory | None:
    """Returns None if the library is missing or does not know, as for an integrated GPU.

    The library numbers GPUs in another order than CUDA, and ignores CUDA_VISIBLE_DEVICES. So a GPU
    is named by its UUID.
    """
    try:
        library = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if library.nvmlInit_v2():  # Each function returns 0 if it succeeds.
        return None
    try:
        handle, memory = ctypes.c_void_p(), GpuMemory()
        if library.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}".encode(), ctypes.pointer(handle)):
            return None
        return None if library.nvmlDeviceGetMemoryInfo(handle, ctypes.pointer(memory)) else memory
    finally:
        library.nvmlShutdown()
