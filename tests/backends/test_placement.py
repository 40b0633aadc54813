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
from support.gpus import FakeGpus

from foredraft import LLM, ForedraftError, SamplingParams, Speculation
from foredraft._backends import backend as backends
from foredraft._backends.placement import Placement
from foredraft._backends.torch.transfers import Download
from foredraft._bench.compare import total
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.source import open_source
from foredraft._core.limits import CPU_LIMITS, GPU_LIMITS, REFERENCE_GPU_LIMITS
from foredraft._runtime import resources
from foredraft._runtime.config import resolve_config
from foredraft._runtime.layout import reserve
from foredraft._runtime.placement import PlacementPolicy
from foredraft._runtime.summary import _faster_choice
from foredraft._system import extras, machine
from foredraft._types.options import EngineOptions

ONE, TWO = 1.01, 4  # A GPU's free memory, in units of what the tiny target needs.
OLD, NEW, UNKNOWN = 75, 90, 120  # PyTorch has no kernels for the last.


def needed_bytes(checkpoint, capability=NEW, quantize=None):
    placement = Placement("torch", ("cuda:0",), quantize, triton=capability >= 80)
    [footprint] = backends.open_backend(placement, 1).footprints(checkpoint)
    tokens = min(resources.USEFUL_CACHE_TOKENS, checkpoint.config.max_context)
    return footprint.weight_bytes + footprint.working_bytes + footprint.cache_bytes(tokens)


@pytest.fixture
def place(target, monkeypatch, caplog):
    """Places a pair on made-up GPUs. Each has `free` times what one model needs there."""
    caplog.set_level(logging.DEBUG, "foredraft")

    def place(free, prefers_own_gpu=True, kinds=(), model=target, **options):
        checkpoint, kinds = read_checkpoint(open_source(str(model))), kinds or [NEW] * len(free)
        shares = zip(free, kinds, strict=True)
        sizes = [int(share * needed_bytes(checkpoint, kind)) for share, kind in shares]
        gpus, policy = (
            FakeGpus(monkeypatch, sizes, kinds),
            PlacementPolicy(EngineOptions(**options)),
        )
        first = policy.place_target(checkpoint)
        second = policy.place_draft(checkpoint, prefers_own_gpu=prefers_own_gpu)
        assert not gpus.contexts
        return first, second

    return place


@pytest.fixture
def choose(place):
    return lambda free, **options: tuple(map(str, place(free, **options)))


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
        ([TWO], {"quantize": "int8"}, ("cuda:0 (torch)", "cuda:0 (torch)"), ""),
        ([0], {"quantize": "int8"}, ("cpu (native)", "cpu (native)"), "no GPU has room"),
        (
            [TWO],
            {"quantize": "int8", "kinds": [OLD]},
            ("cpu (native)", "cpu (native)"),
            "cannot keep quantized",
        ),
        (
            [TWO, TWO],
            {"quantize": "int8", "kinds": [OLD, NEW]},
            ("cuda:1 (torch)", "cuda:0 (torch)"),
            "without the faster kernels",
        ),
        ([], {"dtype": "float16"}, ("cpu (torch)", "cpu (native)"), ""),
        ([0], {"dtype": "float16"}, ("cpu (torch)", "cpu (native)"), "no GPU has room"),
        ([TWO], {"kv_quantize": "int8"}, ("cpu (native)", "cpu (native)"), "a quantized KV cache"),
        ([TWO], {"draft_quantize": "int4"}, ("cuda:0 (torch)", "cuda:0 (torch)"), ""),
        (
            [TWO],
            {"draft_quantize": "int4", "kinds": [OLD]},
            ("cuda:0 (torch)", "cpu (native)"),
            "cannot keep quantized",
        ),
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
        (
            [TWO],
            {"device": "cuda:0", "quantize": "int8", "kinds": [OLD]},
            "cannot keep int8 weights packed on cuda:0",
        ),
        ([], {"backend": "torch", "quantize": "int8"}, "cannot keep int8 weights packed on cpu"),
        ([TWO], {"device": "cuda", "kinds": [UNKNOWN]}, r"no kernels for cuda:0.*sm_120.*sm_90"),
        ([TWO] * 2, {"draft_device": "cuda:1", "kinds": [NEW, UNKNOWN]}, "another draft_device"),
        (
            [TWO] * 2,
            {"device": "cuda", "tensor_parallel": 2, "kinds": [NEW, UNKNOWN]},
            "no kernels for cuda:1",
        ),
        ([], {"dtype": "float32", "backend": "native"}, "dtype needs the torch back end"),
        ([], {"dtype": "float32", "quantize": "int8"}, "native back end, without dtype"),
        ([], {"dtype": "float32", "kv_quantize": "int8"}, "native back end, without dtype"),
        ([], {"dtype": "fp16"}, "dtype.*bfloat16"),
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


@pytest.mark.parametrize(
    ("kinds", "expected"), [([UNKNOWN], "cpu (native)"), ([UNKNOWN, NEW], "cuda:1 (torch)")]
)
def test_auto_passes_over_a_gpu_that_pytorch_has_no_kernels_for(choose, caplog, kinds, expected):
    assert choose([TWO] * len(kinds), kinds=kinds) == (expected, expected)
    [warning] = [each.message for each in caplog.records if each.levelno >= logging.WARNING]
    assert "no kernels for cuda:0, a Made-up GPU (sm_120)" in warning


@pytest.mark.parametrize(
    ("kind", "options", "target_has", "draft_has"),
    [
        (NEW, {}, (True, None, None), (True, "int8", None)),
        (
            NEW,
            {"quantize": "int4", "draft_quantize": None},
            (True, "int4", None),
            (True, None, None),
        ),
        (NEW, {"dtype": "float16"}, (True, None, "f16"), (True, "int8", None)),
        (OLD, {}, (False, None, "f16"), (False, None, "f16")),
        (OLD, {"dtype": "bfloat16"}, (False, None, "bf16"), (False, None, "f16")),
    ],
)
def test_a_gpu_decides_the_kernels_the_format_and_the_type(
    place, caplog, kind, options, target_has, draft_has
):
    pair = place([TWO], kinds=[kind], **options)
    assert [(each.triton, each.quantize, each.dtype) for each in pair] == [target_has, draft_has]
    assert pair[0].limits is (GPU_LIMITS if kind == NEW else REFERENCE_GPU_LIMITS)
    assert ("in float16, since bfloat16 is slow on cuda:0" in caplog.text) == (kind == OLD)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gpt_oss"])
def test_a_model_that_overflows_in_float16_gets_it_only_if_asked(place, families, caplog, family):
    with mock.patch("foredraft._runtime.dtypes.compute_dtype", return_value="bf16"):
        assert place([TWO], kinds=[OLD], model=families / family)[0].dtype is None
    assert "could overflow in float16; float32 is faster" in caplog.text
    assert place([TWO], model=families / family, dtype="float16")[0].dtype == "f16"
    assert "can overflow in float16, and then" in caplog.text


def test_a_model_stored_in_float32_keeps_it_on_an_old_gpu(place, tmp_path):
    assert (
        place([TWO], kinds=[OLD], model=random_checkpoint(tmp_path, dtype="f32"))[0].dtype is None
    )


def test_a_gpus_room_is_judged_with_the_format_and_type_that_will_be_loaded(choose, target):
    checkpoint = read_checkpoint(open_source(str(target)))
    between = (1 + needed_bytes(checkpoint, quantize="int4") / needed_bytes(checkpoint)) / 2
    assert choose([between])[0] == "cpu (native)"
    assert choose([between], quantize="int4")[0] == "cuda:0 (torch)"
    assert choose([2 - between])[0] == "cuda:0 (torch)"
    assert choose([2 - between], dtype="float32")[0] == "cpu (torch)"


def test_the_interpreter_gets_the_kernels_and_keeps_a_cpus_limits(place, monkeypatch):
    monkeypatch.setattr("foredraft._backends.torch.devices.has_kernels", lambda device: True)
    first, _ = place([], backend="torch", quantize="int8")
    assert (first.triton, first.quantize, first.limits) == (True, "int8", CPU_LIMITS)


@pytest.mark.parametrize(("kind", "can_quantize"), [(NEW, True), (OLD, False)])
def test_quantizing_is_advised_only_on_a_gpu_that_can(place, target, kind, can_quantize):
    first, _ = place([ONE], kinds=[kind])
    assert ("--quantize int8" in str(_faster_choice(first, "bf16"))) == can_quantize
    models = backends.open_backend(first, 1).footprints(read_checkpoint(open_source(str(target))))
    with pytest.raises(ForedraftError, match="use more devices") as refusal:
        resources.cache_tokens(models, 4096, None, 0)
    assert ("quantize to int8" in str(refusal.value)) == can_quantize


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"backend": "torch"}])
def test_the_torch_back_end_on_a_cpu_is_not_told_to_quantize(target, monkeypatch, options):
    monkeypatch.setattr(machine, "available_memory", lambda: 0)
    with pytest.raises(ForedraftError, match="use the native back end") as refusal:
        LLM(target, device="cpu", **options)
    assert "quantize to int8" not in str(refusal.value)


def test_dtype_is_the_type_that_the_target_computes_in(target, caplog):
    caplog.set_level(logging.INFO, "foredraft")
    params, found = SamplingParams(max_tokens=1, logprobs=0), {}
    for dtype in ("auto", "bfloat16", "float16", "float32"):
        with LLM(target, dtype=dtype, backend="torch" if dtype == "auto" else "auto") as llm:
            found[dtype] = llm.generate("hello", params)[0].logprobs[0].logprob
    assert found["auto"] == found["bfloat16"]
    assert 0 < abs(found["float16"] - found["float32"]) < abs(found["bfloat16"] - found["float32"])
    assert "Ready: f32 weights on cpu (PyTorch" in caplog.text
    assert "--backend native, without --dtype" in caplog.text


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
        {"device": "cuda", "quantize": "int4", "draft_quantize": "int4"},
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
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert (
        PlacementPolicy(EngineOptions())
        .place_target(read_checkpoint(open_source(str(target))))
        .is_cpu
    )
    assert "PyTorch cannot use this machine's GPU" in caplog.text


def test_a_device_that_fails_while_it_is_awaited_is_a_fault(target, monkeypatch):
    with LLM(target, backend="torch") as llm:
        monkeypatch.setattr(Download, "wait", mock.Mock(side_effect=torch.AcceleratorError("lost")))
        with pytest.raises(ForedraftError, match="cpu has failed: lost"):
            llm.generate("a")
        assert engine_of(llm).model.fault


def test_a_server_whose_device_has_failed_is_unhealthy(target, monkeypatch):
    with served_in_thread(target, backend="torch") as server:
        assert server.http.get("/health").is_success
        monkeypatch.setattr(Download, "wait", mock.Mock(side_effect=torch.AcceleratorError("lost")))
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
