"""Whole models through the kernels, and what happens at load when a kernel does not work."""

import logging
from unittest import mock

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from support.backends import PLACES, assert_close, logprobs_alone, running
from support.engines import assert_accepted_and_rejected, engine_of, essence, load_model
from support.families import TOKENS, keeping_large_drafts
from support.passes import new_cache, next_segment
from torch.utils._python_dispatch import TorchDispatchMode

from foredraft import LLM, SamplingParams, Speculation
from foredraft._backends.backend import limits_of
from foredraft._backends.torch import devices, kernel_choice
from foredraft._backends.torch.kernel_choice import KERNELS
from foredraft._backends.torch.kernels import attention, elementwise, experts, matmul, recurrent
from foredraft._backends.torch.passes import has_static_passes
from foredraft._core.cache import CachePools

pytestmark = pytest.mark.long

DENSE, EXPERTS, HYBRID = "llama3", "gpt_oss", "qwen3_5"
# Between them, these use every operation. A GPU runs all the families, in test_conformance.py.
FAMILIES = [DENSE, EXPERTS, "gpt2", "gemma4", "qwen3_5_moe", "lfm2"]
NATIVE_DRAFT = {"draft_backend": "native", "draft_device": "cpu"}  # It saves the interpreter time.


@pytest.fixture
def way(device):
    return "cuda" if device.type == "cuda" else "interpreted"


@pytest.fixture
def options(way):
    with running(way) as options:
        yield options


@pytest.fixture
def unchecked():
    """Skips the checks at load, which take the interpreter seconds for each model."""
    with mock.patch.object(kernel_choice, "_passes_check", return_value=True):
        yield


@pytest.mark.parametrize("family", FAMILIES)
def test_every_check_passes_and_the_logits_match_transformers(options, way, families, family):
    model = load_model(families / family, place=PLACES[way], cache_tokens=256)
    assert model.kernels == set(KERNELS)
    assert_close(logprobs_alone(model, TOKENS[:45]), np.load(families / family / "logits.npy")[:45])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (DENSE, {"dtype": "bfloat16", "quantize": "int4"}),
        (EXPERTS, {"dtype": "float16", **NATIVE_DRAFT}),
        (HYBRID, NATIVE_DRAFT),
    ],
    ids=["dense", "experts", "hybrid"],
)
@pytest.mark.usefixtures("unchecked")
@keeping_large_drafts()
def test_trees_give_the_tokens_and_logprobs_of_plain_decoding(options, families, family, settings):
    """Plain decoding runs each prompt alone, and the trees run both in one batch."""
    prompts = [TOKENS[:3], TOKENS[:29]]
    common = {"max_tokens": 7, "ignore_eos": True, "presence_penalty": 9, "logprobs": 2, "seed": 1}
    params = [SamplingParams(temperature=t, top_p=0.9, **common) for t in (0, 0.8)]
    options |= settings | {"kv_cache_tokens": 256, "prefix_cache_tokens": 0}
    with LLM(families / family, speculation="off", **options) as llm:
        plain = [
            llm.generate([prompt], each)[0] for prompt, each in zip(prompts, params, strict=True)
        ]
    tree = Speculation("tree", draft_tokens=6)
    with LLM(
        families / family, draft=families / "drafts" / family, speculation=tree, **options
    ) as llm:
        assert engine_of(llm).model.kernels == set(KERNELS)
        answers = llm.generate(prompts, params)
    assert list(map(essence, answers)) == list(map(essence, plain))
    assert_accepted_and_rejected(answers)


class HostTraffic(TorchDispatchMode):
    """Records the operations that read a value on the host, or make a tensor from one."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(
            name in str(function) for name in ("item", "_local_scalar", "nonzero", "lift_fresh")
        ):
            self.names.append(str(function))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("family", [EXPERTS, "qwen3_5_moe"])
@pytest.mark.usefixtures("unchecked")
def test_a_pass_depends_only_on_its_encoded_batch(options, way, families, family):
    """A CUDA graph needs that: it replays the launches that were made for another batch."""
    model = load_model(families / family, place=replace(PLACES[way], quantize="int8"))
    assert has_static_passes(model._config, model.kernels)
    pools = CachePools(model)
    batch = [next_segment(new_cache(model, pools), TOKENS[:count]) for count in (3, 2)]
    expected = model.run(batch).rows.clone()
    encoded = model.launcher.upload_batch(model.layout.encode(batch, pads=True))
    assert (
        encoded.shape
        == model.layout.encode([next_segment(new_cache(model, pools), [1] * 8)], pads=True).shape
    )
    with torch.inference_mode(), HostTraffic() as traffic:
        logits = model.forward(encoded, batch=None)
        assert traffic.names == []
        logits.max().item()
        assert traffic.names  # The negative control.
    assert torch.equal(logits[:5], expected)


def wrong(function):
    return lambda *arguments, **named: function(*arguments, **named) * 1.5 + 0.5


def uncompilable(_):
    return mock.Mock(side_effect=RuntimeError("ptxas failed"))


@pytest.mark.parametrize(
    ("name", "owner", "function", "spoil"),
    [
        ("attention", attention.RaggedAttention, "attend", wrong),
        ("elementwise", elementwise, "rotary", uncompilable),
        ("matmul", matmul, "linear", wrong),
        ("experts", experts, "experts", wrong),
        ("recurrent", recurrent, "delta_rule", wrong),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_kernel_that_fails_gives_way_to_the_reference(
    options, way, families, monkeypatch, caplog, name, owner, function, spoil
):
    passes_check = kernel_choice._passes_check
    monkeypatch.setattr(kernel_choice, "_chosen", {})
    monkeypatch.setattr(
        kernel_choice, "_passes_check", lambda each, w: each != name or passes_check(each, w)
    )
    monkeypatch.setattr(owner, function, spoil(getattr(owner, function)))
    folder = families / "qwen3_5_moe"
    model = load_model(folder, place=PLACES[way], cache_tokens=256)
    assert set(KERNELS) - model.kernels == {name} | (
        {"recurrent"} if name == "attention" else set()
    )
    assert (limits_of(model, PLACES[way]).prefill_rows == 256) == (name == "attention")
    [warning] = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert f"The {name} kernel does not work" in warning
    assert ("ptxas failed" in warning) == (spoil is uncompilable)
    assert_close(logprobs_alone(model, TOKENS[:5]), np.load(folder / "logits.npy")[:5])


@pytest.mark.parametrize("options", [{"tensor_parallel": 2}, {"speculation": "ssd"}], ids=str)
def test_a_child_process_whose_kernels_fail_says_so(target, draft, options, monkeypatch, caplog):
    """Outside the interpreter no kernel runs on a CPU, so the reference reads packed weights."""
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(devices, "has_kernels", lambda _: True)
    if "speculation" in options:
        options = options | {"draft": draft, "draft_backend": "torch"}
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    with LLM(target, device="cpu", quantize="int8", **options) as llm:
        [answer] = llm.generate([TOKENS[:9]], params)
    assert len(answer.token_ids) == 8
    assert caplog.text.count("The matmul kernel does not work on cpu") == 1
