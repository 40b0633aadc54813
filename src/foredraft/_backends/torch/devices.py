"""Finds accelerators, and says what each can run and how much memory it has free."""

import os
import re
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

import torch

from foredraft._backends.footprint import CUDA_CONTEXT_BYTES
from foredraft._system import nvml

# A compute capability is written here as 10 * major + minor, as in "sm_86".
_FIRST_WITH_BFLOAT16 = 80
_TEGRA = (53, 62, 72, 87)  # These integrated GPUs share no binary code with any other.
_RENAMED = {101: 110}  # CUDA 13 renumbered Thor.


def accelerators() -> list[str]:
    if torch.cuda.is_available():
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return ["mps"] if torch.backends.mps.is_available() else []


def describe(device: str) -> str:
    name = torch.cuda.get_device_name(device) if device.startswith("cuda") else device
    return f"PyTorch {torch.__version__} on {name}"


def reason_against(device: str) -> str | None:
    """Says why this PyTorch cannot run on a device that it has found, if it cannot."""
    capability = _capability(device)
    if capability is None:
        return None
    architectures = torch.cuda.get_arch_list()
    if not architectures or any(_runs_on(each, capability) for each in architectures):
        return None
    return (
        f"PyTorch {torch.__version__} has no kernels for {device}, a "
        f"{torch.cuda.get_device_name(device)} (sm_{capability}), only for "
        f"{', '.join(architectures)}; install a build of PyTorch for this GPU"
    )


def has_kernels(device: str) -> bool:
    """Whether our Triton kernels can run on a device. Triton builds their launchers from C."""
    if (_capability(device) or 0) < _FIRST_WITH_BFLOAT16:
        return False
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(has_compiler and _has_python_headers() and find_spec("triton"))


def _has_python_headers() -> bool:
    # Debian's default scheme names /usr/local, but its headers are in the usual place.
    return Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").is_file()


def emulates_bfloat16(device: str) -> bool:
    capability = _capability(device)
    return capability is not None and capability < _FIRST_WITH_BFLOAT16


def _capability(device: str) -> int | None:
    """Returns None unless the device is NVIDIA's. Asking makes no context."""
    if not (device.startswith("cuda") and torch.version.cuda):  # ROCm's devices are "cuda" too.
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _runs_on(architecture: str, capability: int) -> bool:
    """Whether code for an architecture such as sm_86, sm_90a or compute_120 runs on a GPU.

    Binary code (sm) runs on later GPUs of the same major version, and the driver compiles PTX
    (compute) for any later GPU. The suffix f keeps code to its major version, and a to its GPU.
    """
    if not (parts := re.fullmatch(r"(sm|compute)_(\d+)([af]?)", architecture)):
        return True  # A name of a new kind is no reason to refuse a GPU.
    is_binary, suffix = parts[1] == "sm", parts[3]
    built, capability = (_RENAMED.get(each, each) for each in (int(parts[2]), capability))
    if suffix == "a" or (is_binary and (built in _TEGRA or capability in _TEGRA)):
        return built == capability
    if is_binary or suffix == "f":
        return built // 10 == capability // 10 and built <= capability
    return built <= capability


def free_memory(accelerator: str) -> int:
    """The bytes that this process could allocate, once it has a context on the device.

    Asking CUDA would make that context, which holds its memory until the process ends. So CUDA is
    asked only about a GPU that this process already uses, or if there is no other way.
    """
    if accelerator == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    if not torch.cuda.memory_reserved(accelerator):
        properties = torch.cuda.get_device_properties(accelerator)
        memory = nvml.gpu_memory(str(properties.uuid))
        # If CUDA sees far less memory, this process has only a slice of the GPU, as under MIG.
        if memory and properties.total_memory > 0.8 * memory.total:
            return max(memory.free - CUDA_CONTEXT_BYTES, 0)
    with torch.cuda.device(accelerator):
        torch.cuda.empty_cache()  # The driver counts the blocks that PyTorch has cached as used.
        return torch.cuda.mem_get_info(accelerator)[0]
