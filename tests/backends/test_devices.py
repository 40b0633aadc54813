"""What is found out about a GPU before any model is put on it."""

from unittest import mock

import pynvml
import pytest
import torch
from support.gpus import TOTAL_BYTES, FakeGpus

from foredraft._backends.torch import devices
from foredraft._system import nvml


@pytest.mark.parametrize(
    ("architectures", "runs_on", "fails_on"),
    [
        ("sm_75 sm_80 sm_86 sm_90", [75, 80, 86, 89, 90], [61, 70, 87, 100, 120]),
        ("sm_86", [86, 89], [80, 90]),
        ("sm_90 compute_90", [90, 100, 120], [89]),
        ("sm_87", [87], [86, 89]),
        ("sm_100a compute_100a", [100], [103, 120]),
        ("sm_100f compute_100f", [100, 103], [110, 120]),
        ("sm_101", [101, 110], [100, 103]),
        ("", [61, 120], []),
    ],
)
def test_a_gpu_needs_binary_code_of_its_family_or_earlier_ptx(
    monkeypatch, architectures, runs_on, fails_on
):
    capabilities = runs_on + fails_on
    FakeGpus(monkeypatch, [0] * len(capabilities), capabilities, architectures.split())
    gpus = zip(devices.accelerators(), capabilities, strict=True)
    assert [capability for gpu, capability in gpus if devices.reason_against(gpu)] == fails_on


def test_the_kernels_need_an_nvidia_gpu_from_sm80_on(monkeypatch):
    FakeGpus(monkeypatch, [0, 0], [75, 80])
    names = ["cpu", "mps", "cuda:0", "cuda:1"]
    assert list(filter(devices.has_kernels, names)) == ["cuda:1"]
    assert list(filter(devices.emulates_bfloat16, names)) == ["cuda:0"]


@pytest.mark.parametrize("missing", ["triton", "compiler", "headers", "nvidia"])
def test_a_gpu_can_be_used_without_the_kernels(monkeypatch, missing):
    FakeGpus(monkeypatch, [0])
    if missing == "triton":
        monkeypatch.setattr(devices, "find_spec", lambda name: None)
    elif missing == "compiler":
        monkeypatch.delenv("CC")
        monkeypatch.setenv("PATH", "")
    elif missing == "headers":
        monkeypatch.setattr(devices.sysconfig, "get_path", lambda *_: "/nowhere")
    else:
        monkeypatch.setattr(torch.version, "cuda", None)
    assert not devices.has_kernels("cuda:0")
    assert devices.reason_against("cuda:0") is None


def test_asking_for_free_memory_makes_no_context_and_allows_for_one(monkeypatch):
    gpus = FakeGpus(monkeypatch, [5 << 30, 7 << 30, -1])
    assert list(map(devices.free_memory, devices.accelerators())) == [5 << 30, 7 << 30, 0]
    assert not gpus.contexts


def test_the_blocks_that_this_process_has_cached_count_as_free(monkeypatch):
    gpus = FakeGpus(monkeypatch, [5 << 30, 7 << 30])
    gpus.cached[1] = 2 << 30
    assert list(map(devices.free_memory, devices.accelerators())) == [5 << 30, 9 << 30]
    assert gpus.contexts == {"cuda:1"}


@pytest.mark.parametrize(
    "fault", ["a slice", "nvmlInit", "nvmlDeviceGetHandleByUUID", "nvmlDeviceGetMemoryInfo"]
)
def test_cuda_is_asked_where_nvml_cannot_tell(monkeypatch, fault):
    gpus = FakeGpus(monkeypatch, [5 << 30])
    if fault == "a slice":
        gpus.nvml_total = 2 * TOTAL_BYTES
    else:
        error = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        monkeypatch.setattr(pynvml, fault, mock.Mock(side_effect=error))
    assert devices.free_memory("cuda:0") == 5 << 30
    assert gpus.contexts == {"cuda:0"}


def test_nvml_knows_no_made_up_gpu_whether_or_not_a_driver_is_installed():
    assert nvml.gpu_memory("00000000-0000-0000-0000-000000000000") is None


@pytest.mark.gpu
def test_nvml_and_cuda_agree_on_a_real_gpu():
    assert devices.reason_against("cuda:0") is None
    free, total = torch.cuda.mem_get_info("cuda:0")
    memory = nvml.gpu_memory(str(torch.cuda.get_device_properties("cuda:0").uuid))
    if not memory or memory.total > 1.25 * total:
        pytest.skip("NVML does not know this GPU, or this process has only a slice of it")
    assert memory.free == pytest.approx(free, abs=256 << 20)
