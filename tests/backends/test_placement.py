"""Which device and back end each model gets, and what is said of it."""

import logging
import math
from unittest import mock

import psutil
import pytest
import torch
from support.checkpoints import random_checkpoint
from support.commands import served_in_thread
from support.engines import assert_accepted_and_rejected, drafter_of, engine_of, lockstep_llm
from support.families import TOKENS

from foredraft import LLM, ForedraftError, SamplingParams, Speculation
from foredraft._backends import backend as backends
from foredraft._backends.torch import logits, shard
from foredraft._bench.compare import total
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.source import open_source
from foredraft._runtime import resources
from foredraft._runtime.config import resolve_config
from foredraft._runtime.layout import reserve
from foredraft._runtime.placement import PlacementPolicy
from foredraft._system import extras, machine
from foredraft._types.options import EngineOptions

ONE = shard._WORKING_BYTES["accelerator"] + 10**7  # Room for one tiny model.
TWO = 2 * ONE


@pytest.fixture
def choose(target, monkeypatch, caplog):
    """Places a pair on made-up GPUs that have these free bytes."""
    checkpoint = read_checkpoint(open_source(str(target)))
    caplog.set_level(logging.DEBUG, "foredraft")

    def choose(free, prefers_own_gpu=True, **options):
        memory = {f"cuda:{index}": size for index, size in enumerate(free)}
        monkeypatch.setattr(machine, "may_have_cuda", lambda: bool(free))
        monkeypatch.setattr(backends, "accelerators", lambda: list(memory))
        monkeypatch.setattr(resources, "free_memory", memory.__getitem__)
        policy = PlacementPolicy(EngineOptions(**options))
        first = policy.place_target(checkpoint)
        return str(first), str(policy.place_draft(checkpoint, prefers_own_gpu=prefers_own_gpu))

    return choose


@pytest.mark.parametrize(
    ("free", "options", "expected", "words"),
    [
        ([], {}, ("cpu (native)", "cpu (native)"), ""),
        ([], {"backend": "torch"}, ("cpu (torch)", "cpu (native)"), "on cpu (torch)"),
        ([TWO], {}, ("cuda:0 (torch)", "cuda:0 (torch)"), "on cuda:0"),
        ([TWO, TWO], {}, ("cuda:0 (torch)", "cuda:1 (torch)"), "on cuda:1"),
        ([TWO, TWO], {"prefers_own_gpu": False}, ("cuda:0 (torch)", "cuda:0 (torch)"), ""),
        ([ONE], {}, ("cuda:0 (torch)", "cpu (native)"), "no GPU has room"),
        ([0, TWO], {}, ("cuda:1 (torch)", "cuda:1 (torch)"), ""),
        ([0], {}, ("cpu (native)", "cpu (native)"), "no GPU has room"),
        ([TWO], {"quantize": "int8"}, ("cpu (native)", "cpu (native)"), "cannot keep quantized"),
        ([TWO], {"kv_quantize": "int8"}, ("cpu (native)", "cpu (native)"), "a quantized KV cache"),
        ([TWO], {"draft_quantize": "int4"}, ("cuda:0 (torch)", "cpu (native)"), ""),
        ([TWO], {"draft_device": "cpu"}, ("cuda:0 (torch)", "cpu (native)"), ""),
        ([TWO], {"device": "cpu", "draft_device": "cuda"}, ("cpu (native)", "cuda:0 (torch)"), ""),
        ([TWO] * 3, {"tensor_parallel": 2}, ("cuda:0, cuda:1 (torch)", "cuda:2 (torch)"), ""),
        ([], {"tensor_parallel": 2}, ("cpu, cpu (torch)", "cpu (native)"), ""),
    ],
)
def test_auto_picks_and_says_what(choose, caplog, free, options, expected, words):
    assert choose(free, **options) == expected
    assert words in caplog.text
    has_warned = any(record.levelno >= logging.WARNING for record in caplog.records)
    assert has_warned == (words == "no GPU has room")


@pytest.mark.parametrize(
    ("free", "options", "problem"),
    [
        ([], {"device": "cuda"}, "finds no GPU"),
        ([TWO], {"draft_device": "cuda:1"}, "draft_device is cuda:1, but PyTorch finds cuda:0"),
        ([TWO], {"device": "gpu"}, "expected auto, cpu"),
        ([TWO], {"device": "cuda:0", "backend": "native"}, "runs on the CPU"),
        ([TWO], {"device": "cuda:0", "quantize": "int8"}, "cannot keep int8 weights packed"),
        ([TWO], {"device": "cuda:0", "kv_quantize": "int8"}, "has no int8 KV cache"),
        ([], {"tensor_parallel": 2, "kv_quantize": "int8"}, "leave kv_quantize out"),
        ([], {"draft_backend": "torch", "draft_quantize": "int4"}, "leave draft_quantize out"),
        ([], {"tensor_parallel": 2, "backend": "native"}, "needs the torch back end"),
        ([TWO], {"tensor_parallel": 2}, "the available GPUs are cuda:0"),
    ],
)
def test_what_cannot_run_is_refused(choose, free, options, problem):
    with pytest.raises(ForedraftError, match=problem):
        choose(free, **options)


@pytest.mark.parametrize("method", ["auto", "chain", "ssd"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"draft_threads": 3},
        {"draft_device": "cuda"},
        {"device": "cuda"},
        {"device": "cuda", "draft_device": "cuda:0"},
        {"device": "cuda:0", "draft_device": "cuda:1"},
        {"device": "cuda", "draft_backend": "native"},
        {"device": "cuda:1", "tensor_parallel": 2},
        {"device": "cuda", "tensor_parallel": 2, "draft_device": "cuda:1"},
    ],
    ids=str,
)
def test_an_engine_uses_exactly_what_was_reserved_for_it(
    choose, target, draft, monkeypatch, method, options
):
    reserved = reserve(method, EngineOptions(draft=draft, **options), cores=8)
    choose([TWO] * reserved.gpus)
    monkeypatch.setattr(machine, "usable_cores", lambda: 64)  # Other replicas have the rest.
    monkeypatch.setattr("foredraft._runtime.drafts._LARGEST_USEFUL_DRAFT", math.inf)
    config = resolve_config(str(target), Speculation(method), reserved.options)
    ranks, [draft_device] = config.placement.devices, config.draft.placement.devices
    computes_on_cpu = ranks[0] == "cpu" or (draft_device == "cpu" and config.method != "ssd")
    engine_cores = config.threads if computes_on_cpu else len(ranks)
    assert engine_cores + config.draft_threads == reserved.cores <= 8
    assert not reserved.gpus or f"cuda:{reserved.gpus - 1}" in (*ranks, draft_device)


@pytest.mark.parametrize(("method", "device"), [("auto", "cuda:1"), ("tree", "cuda:0")])
def test_only_ssd_takes_a_second_gpu_for_its_draft(choose, target, draft, method, device):
    choose([TWO, TWO])
    config = resolve_config(str(target), Speculation(method), EngineOptions(draft=str(draft)))
    assert config.draft.placement.devices == (device,)


def test_a_missing_extra_is_named(choose, monkeypatch, caplog):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    assert choose([TWO]) == ("cpu (native)", "cpu (native)")
    assert "foredraft[torch]" in caplog.text
    with pytest.raises(ForedraftError, match=r"foredraft\[torch\]"):
        choose([], backend="torch")


def test_a_gpu_that_pytorch_cannot_use_is_mentioned(choose, monkeypatch, caplog, target):
    choose([TWO])
    monkeypatch.setattr(backends, "accelerators", list)
    assert (
        PlacementPolicy(EngineOptions())
        .place_target(read_checkpoint(open_source(str(target))))
        .is_cpu
    )
    assert "PyTorch cannot use this machine's GPU" in caplog.text


def test_a_device_that_fails_while_it_is_awaited_is_a_fault(target, monkeypatch):
    with LLM(target, backend="torch") as llm:
        monkeypatch.setattr(logits, "fetch", mock.Mock(side_effect=torch.AcceleratorError("lost")))
        with pytest.raises(ForedraftError, match="cpu has failed: lost"):
            llm.generate("a")
        assert engine_of(llm).model.fault


def test_a_server_whose_device_has_failed_is_unhealthy(target, monkeypatch):
    with served_in_thread(target, backend="torch") as server:
        assert server.http.get("/health").is_success
        monkeypatch.setattr(logits, "fetch", mock.Mock(side_effect=torch.AcceleratorError("lost")))
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 500
        health = server.http.get("/health")
    assert (health.status_code, "lost" in health.text) == (500, True)


@pytest.mark.parametrize(("backend", "warnings"), [("torch", 1), ("native", 0)])
def test_a_seed_is_said_once_not_to_fix_the_text(target, caplog, backend, warnings):
    with LLM(target, backend=backend) as llm:
        llm.generate("a", SamplingParams(max_tokens=1))
        assert "a seed fixes" not in caplog.text
        llm.generate(["a", "b"], SamplingParams(max_tokens=1, seed=1))
    assert caplog.text.count("a seed fixes the noise but not the rounding") == warnings


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_mixed_pair_keeps_its_hit_rate(target, draft, device):
    params = [
        SamplingParams(temperature=1, seed=s, max_tokens=100, ignore_eos=True) for s in range(16)
    ]
    speculation, stats = Speculation("ssd", draft_tokens=3, outcomes=6, backup="draft"), []
    for options in ({"backend": "native"}, {"backend": "torch", "device": device}):
        with lockstep_llm(
            target, draft=draft, draft_device="cpu", speculation=speculation, threads=1, **options
        ) as llm:
            stats.append(total([each.stats for each in llm.generate([TOKENS[:9]] * 16, params)]))
    native, mixed = stats
    assert native.hit_rate > 0.4
    assert mixed.hit_rate == pytest.approx(native.hit_rate, abs=0.05)
    assert mixed.acceptance_rate == pytest.approx(native.acceptance_rate, abs=0.05)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_worker_process_can_run_on_torch(tmp_path, draft, device):
    target, params = random_checkpoint(tmp_path), SamplingParams(max_tokens=60, ignore_eos=True)
    options = {"draft": draft, "draft_backend": "torch", "draft_device": device, "device": "cpu"}
    ssd = Speculation("ssd", draft_tokens=3, backup="draft")  # Every round waits for its draft.
    with LLM(target, speculation=ssd, **options) as llm, LLM(target, device="cpu") as plain:
        answers = llm.generate("hello", params)
        assert answers[0].token_ids == plain.generate("hello", params)[0].token_ids
        worker = drafter_of(llm).connection.link.process
        assert '"backend":"torch"' in " ".join(worker.args)
    assert_accepted_and_rejected(answers)


@pytest.mark.gpu
def test_a_cpu_drafter_works_beside_a_gpu_and_takes_none_of_its_memory(target, draft):
    with LLM(target, draft=draft, draft_device="cpu") as llm:
        [answer] = llm.generate("hello", SamplingParams(max_tokens=60, ignore_eos=True))
        worker = psutil.Process(drafter_of(llm).connection.link.process.pid)
        libraries = " ".join(each.path for each in worker.memory_maps())
    assert "libcuda" not in libraries
    assert "_native" in libraries
    assert answer.stats.outcome_hits
