"""What real models' shapes get on made-up GPUs. No weights are read."""

import json
import math
from contextlib import ExitStack

import pytest
from gpu_models import config_of
from support.checkpoints import write_tokenizer
from support.gpus import FakeGpus

from foredraft import ForedraftError, Speculation
from foredraft._backends.footprint import CUDA_CONTEXT_BYTES
from foredraft._checkpoint.hf_config import family_of, parse_config
from foredraft._runtime.build import _EngineBuilder
from foredraft._system import machine
from foredraft._types.options import EngineOptions


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Llama 3.1 8B and Llama 3.2 1B, in sparse files."""
    root = tmp_path_factory.mktemp("sparse")
    for role in ("target", "draft"):
        config, header, size = config_of(role, tiny=False), {}, 0
        for spec in parse_config(config, "").tensors.values():
            offsets = size, size + 2 * math.prod(spec.shape)
            name, size = family_of(config, "").layout.name_of(spec), offsets[1]
            header[name] = {"dtype": "BF16", "shape": spec.shape, "data_offsets": offsets}
        (root / role).mkdir()
        with (root / role / "model.safetensors").open("wb") as file:
            encoded = json.dumps(header).encode()
            file.write(len(encoded).to_bytes(8, "little") + encoded)
            file.truncate(file.tell() + size)
        (root / role / "config.json").write_text(json.dumps(config))
        write_tokenizer(root / role)
    return root


@pytest.fixture
def plan(models, monkeypatch):
    def plan(gigabytes, kinds=(), method="auto", **options):
        FakeGpus(monkeypatch, [int(each * 1e9) for each in gigabytes], kinds)
        monkeypatch.setattr(machine, "available_memory", lambda: 32 * 10**9)
        options = EngineOptions(**{"draft": str(models / "draft")} | options)
        return _EngineBuilder(str(models / "target"), Speculation(method), options, ExitStack())

    return plan


def test_an_8b_model_at_four_bits_is_placed_in_6_gb(plan, caplog):
    planned = plan([6.0], quantize="int4", draft=None)
    assert (str(planned._config.placement), planned._max_context) == ("cuda:0 (torch)", 4096)
    planned._budget.log()
    assert "Memory may run out under heavy load" in caplog.text
    assert not plan([7.0], quantize="int4", draft=None)._budget.overflows_a_gpu


def test_a_draft_joins_its_target_only_if_that_leaves_a_useful_context(plan):
    plans = [plan([free], quantize="int4") for free in (7, 8.05, 8.5, 9, 10, 11, 12)]
    assert all(each._max_context >= 4096 for each in plans)
    assert not any(each._budget.overflows_a_gpu for each in plans)
    assert {each._config.draft.placement.devices[0] for each in plans} == {"cpu", "cuda:0"}


def test_a_worker_on_its_targets_gpu_is_charged_for_its_own_context(plan):
    local, worker = (plan([24], method=each)._workload(4096).drafts[0] for each in ("tree", "ssd"))
    assert worker.weight_bytes - local.weight_bytes == CUDA_CONTEXT_BYTES


def test_the_target_gets_the_gpu_that_runs_the_kernels(plan):
    assert plan([24, 24], [75, 90])._config.placement.devices == ("cuda:1",)


def test_options_that_need_a_gpu_report_its_lack_of_memory(plan):
    with pytest.raises(ForedraftError, match=r"5\.0 GB of memory on cuda:0 is available"):
        plan([5], quantize="int8", dtype="float16")
