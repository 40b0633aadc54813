"""Made-up GPUs. They answer PyTorch's and NVML's questions, and can run nothing."""

from contextlib import nullcontext
from types import SimpleNamespace

import pynvml
import torch

from foredraft._backends.torch import devices
from foredraft._system import machine

TOTAL_BYTES = 80 << 30
ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90"]


class FakeGpus:
    """`free` is what a process could allocate on each, after it has made its context there."""

    def __init__(self, monkeypatch, free, capabilities=(), architectures=ARCHITECTURES):
        self.free = list(free)
        self.cached = [0] * len(free)  # The blocks that PyTorch holds and does not use.
        self.contexts = set()
        self.nvml_total = TOTAL_BYTES
        self._capabilities = capabilities or [90] * len(free)
        answers = {
            "is_available": lambda: bool(free),
            "device_count": lambda: len(free),
            "get_arch_list": lambda: architectures,
            "get_device_name": lambda device: "Made-up GPU",
            "get_device_capability": lambda device: divmod(self._capabilities[_index(device)], 10),
            "get_device_properties": self._properties,
            "memory_reserved": lambda device: self.cached[_index(device)],
            "device": lambda device: nullcontext(),
            "empty_cache": self._empty_cache,
            "mem_get_info": self._mem_get_info,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(machine, "may_have_cuda", lambda: bool(free))
        monkeypatch.setattr(devices, "find_spec", lambda name: name == "triton")
        monkeypatch.setenv("CC", "cc")
        monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
        monkeypatch.setattr(pynvml, "nvmlShutdown", lambda: None)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", self._handle)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", self._memory_info)

    def _properties(self, device):
        return SimpleNamespace(uuid=f"feed-{_index(device)}", total_memory=TOTAL_BYTES)

    def _empty_cache(self):
        self.free = [free + cached for free, cached in zip(self.free, self.cached, strict=True)]
        self.cached = [0] * len(self.free)

    def _mem_get_info(self, device):
        self.contexts.add(device)
        return self.free[_index(device)], TOTAL_BYTES

    def _handle(self, uuid):
        return int(uuid.removeprefix("GPU-feed-"))

    def _memory_info(self, handle):
        free = self.free[handle] + devices.CUDA_CONTEXT_BYTES
        return pynvml.c_nvmlMemory_t(total=self.nvml_total, free=free)


def _index(device):
    return int(device.removeprefix("cuda:"))
