"""One seed gives one text and one set of logprobs, whatever else is going on."""

import math
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cases import long_except
from support.checkpoints import VOCABULARY, random_checkpoint
from support.clock import simulated_timings
from support.engines import (
    METHODS,
    assert_accepted_and_rejected,
    engine_of,
    essence,
    holds_no_pages,
    lockstep_llm,
    random_trees,
    scripted_llm,
)
from support.gguf_files import convert, random_blocks

from foredraft import LLM, SamplingParams, Speculation
from foredraft._runtime import drafts


def workload(seed, count=6, longest=300):
    """Prompts, and parameters that between them use every step of sampling."""
    rng = random.Random(seed)
    extras = {
        "top_k": 20,
        "top_p": 0.9,
        "min_p": 0.02,
        "repetition_penalty": 1.3,
        "presence_penalty": -0.6,
        "frequency_penalty": 0.4,
        "logit_bias": {1: 2.0, 50: 3.0},
        "stop": ["ab", "Z"],
        "prompt_logprobs": 1,
    }
    prompts = [rng.choices(range(3, 90), k=rng.randint(1, longest)) for _ in range(count)]
    params = [
        SamplingParams(
            temperature=[0, 0.8][index % 2],
            seed=rng.getrandbits(64),
            min_tokens=12,
            max_tokens=rng.randint(20, 50),
            logprobs=2,
            **dict(rng.sample(list(extras.items()), rng.randint(0, 4))),
        )
        for index in range(count)
    ]
    return prompts, params


def one_by_one(llm, prompts, params):
    return [llm.generate([prompt], each)[0] for prompt, each in zip(prompts, params, strict=True)]


def assert_same(completions, expected):
    assert list(map(essence, completions)) == list(map(essence, expected))


def gguf_of_many_types(folder):
    shape = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 16}
    rng, kinds = np.random.default_rng(0), iter(["Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q5_1", "Q2_K"])
    extra = {
        f"blk.{layer}.ffn_{module}.weight": (random_blocks(rng, Kind[kind], (256, 256)), Kind[kind])
        for layer in (0, 1)
        for module, kind in zip(("up", "gate", "down"), kinds, strict=False)
    }
    return convert(random_checkpoint(folder, **shape), folder / "m.gguf", extra=extra)


TARGETS = ["f32", "f16", "bf16", "int8", "int4", "smollm3", "granite", "gguf-kv"]


@pytest.fixture(scope="module", params=long_except(TARGETS, "bf16", "int8", "gguf-kv"))
def engines(request, draft, tmp_path_factory):
    """Plain decoding on one thread, then every method on one and two, with a real worker."""
    dtype, quantize = ("bf16", request.param) if "int" in request.param else (request.param, None)
    if request.param in ("smollm3", "granite"):
        # The other targets need no transformers, which a wheel's tests do not install.
        families = request.getfixturevalue("families")
        folder, draft = families / request.param, families / "drafts" / request.param
    elif request.param == "gguf-kv":
        folder = draft = gguf_of_many_types(tmp_path_factory.mktemp("target"))
    else:
        folder = random_checkpoint(tmp_path_factory.mktemp("target"), dtype=dtype)
    # With a prefix cache, a batch would skip the prefill of prompts that had been run alone.
    options = {"draft": draft, "quantize": quantize, "prefix_cache_tokens": 0}
    if request.param == "gguf-kv":
        options |= {"kv_quantize": "int8", "draft_quantize": "int4"}
    with ExitStack() as stack:
        # A quantized target is no larger than its draft, which `auto` would then drop.
        with simulated_timings(), mock.patch.object(drafts, "_LARGEST_USEFUL_DRAFT", math.inf):
            llms = {
                (method, threads): stack.enter_context(
                    LLM(folder, speculation=method, threads=threads, **options)
                )
                for method in METHODS
                for threads in (1, 2)
            }
        yield llms


@settings(max_examples=3)
@given(st.integers(0, 2**32))
def test_every_method_matches_plain_decoding_alone_and_in_a_batch(engines, seed):
    prompts, params = workload(seed)
    expected = one_by_one(engines["off", 1], prompts, params)
    for (method, _), llm in engines.items():
        alone, together = one_by_one(llm, prompts, params), llm.generate(prompts, params)
        assert_same(alone, expected)
        assert_same(together, expected)
        assert not any(each.stats.cached_prompt_tokens for each in together)
        assert holds_no_pages(engine_of(llm))
        if method not in ("off", "lookup"):
            assert_accepted_and_rejected(alone)
            assert_accepted_and_rejected(together)


@pytest.mark.usefixtures("simulated_clock")
def test_every_method_matches_on_a_large_vocabulary_with_default_penalties(modern, modern_draft):
    prompts, params = workload(4, count=4, longest=80)
    with LLM(modern, speculation="off", threads=1) as llm:
        expected = one_by_one(llm, prompts, params)
    for method in METHODS[1:]:
        with lockstep_llm(modern, draft=modern_draft, speculation=method, max_context=256) as llm:
            completions = llm.generate(prompts, params)
        assert_same(completions, expected)
        if method != "lookup":
            assert_accepted_and_rejected(completions)


@pytest.fixture(scope="module")
def plain(target):
    with LLM(target, speculation="off") as llm:
        yield llm


@given(st.integers(0, 2**32))
def test_any_tree_gives_the_same_text(target, plain, seed):
    prompts, params = workload(seed, count=3, longest=60)
    expected = plain.generate(prompts, params)
    random_tree = random_trees(params, expected, seed)
    with scripted_llm(target, random_tree, speculation=Speculation(draft_tokens=14)) as llm:
        completions = llm.generate(prompts, params)
    assert_same(completions, expected)
    assert_accepted_and_rejected(completions)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.usefixtures("simulated_clock")
def test_preemption_changes_nothing(target, draft, plain, method):
    prompts, params = workload(1, count=8, longest=30)
    params = [SamplingParams(**vars(p) | {"max_tokens": 130, "min_tokens": 130}) for p in params]
    with lockstep_llm(target, draft=draft, speculation=method, kv_cache_tokens=256) as llm:
        engine, evicted = engine_of(llm), []
        release = engine.scheduler._on_evict
        engine.scheduler._on_evict = lambda number: (evicted.append(number), release(number))
        completions = llm.generate(prompts, params)
        assert len(evicted) > len(prompts)
        assert holds_no_pages(engine)
    assert_same(completions, one_by_one(plain, prompts, params))
    if method != "off":
        assert_accepted_and_rejected(completions)


@pytest.mark.parametrize("method", METHODS[1:])
def test_a_planner_that_follows_the_clock_changes_nothing(target, draft, plain, method):
    prompts, params = workload(3)
    with LLM(target, draft=draft, speculation=method, prefix_cache_tokens=0) as llm:
        completions = one_by_one(llm, prompts, params) + llm.generate(prompts, params)
    assert_same(completions, plain.generate(prompts, params) * 2)


@pytest.mark.usefixtures("simulated_clock")
def test_callers_on_many_threads_get_their_own_texts(target, draft, plain):
    prompts, params = workload(2, count=80, longest=40)
    with LLM(target, draft=draft) as llm, ThreadPoolExecutor(80) as pool:
        answers = list(pool.map(lambda prompt, p: llm.generate([prompt], p)[0], prompts, params))
    assert_same(answers, plain.generate(prompts, params))
    assert_accepted_and_rejected(answers)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.usefixtures("simulated_clock")
def test_unseeded_requests_differ_and_leave_a_seeded_one_alone(target, draft, plain, method):
    unseeded = SamplingParams(temperature=1, max_tokens=30, ignore_eos=True)
    seeded = SamplingParams(**vars(unseeded) | {"seed": -5})
    with lockstep_llm(target, draft=draft, speculation=method) as llm:
        first, middle, last = llm.generate(["hi"] * 3, [unseeded, seeded, unseeded])
    assert_same([middle], plain.generate("hi", seeded))
    assert len({tuple(each.token_ids) for each in (first, middle, last)}) == 3
    if method not in ("off", "lookup"):
        assert_accepted_and_rejected([first, middle, last])


@pytest.mark.parametrize("method", ["chain", "auto", "ssd"])
@pytest.mark.parametrize("sizes", [(VOCABULARY + 90, VOCABULARY), (VOCABULARY, VOCABULARY + 90)])
@pytest.mark.usefixtures("simulated_clock")
def test_tables_padded_to_different_sizes_work(tmp_path, method, sizes):
    target = random_checkpoint(tmp_path / "target", vocab_size=sizes[0])
    draft = random_checkpoint(tmp_path / "draft", noise=0.12, vocab_size=sizes[1])
    params = SamplingParams(max_tokens=100, ignore_eos=True, logprobs=0)
    with lockstep_llm(target, draft=draft, speculation=method) as llm:
        completions = llm.generate("padded", params)
    with LLM(target, speculation="off") as llm:
        assert_same(completions, llm.generate("padded", params))
    assert_accepted_and_rejected(completions)
    assert (max(completions[0].token_ids) >= VOCABULARY) == (sizes[0] > VOCABULARY)


@pytest.mark.parametrize("method", ["chain", "auto", "ssd"])
@pytest.mark.usefixtures("simulated_clock")
def test_a_draft_with_a_shorter_context_drops_out(tmp_path, target, plain, method):
    short = random_checkpoint(tmp_path, noise=0.12, max_position_embeddings=40)
    params = SamplingParams(max_tokens=90, ignore_eos=True)
    prompts = ["brief", "too long for the draft " * 4]
    with lockstep_llm(target, draft=short, speculation=method) as llm:
        completions = llm.generate(prompts, params)
    assert_same(completions, plain.generate(prompts, params))
    assert_accepted_and_rejected(completions[:1])


def test_prompt_logprobs_are_those_that_generation_reports(plain):
    [made] = plain.generate("x" * 250, SamplingParams(max_tokens=20, ignore_eos=True, logprobs=3))
    text = made.prompt_token_ids + made.token_ids
    [scored] = plain.generate([text], SamplingParams(max_tokens=1, prompt_logprobs=3))
    assert scored.prompt_logprobs[0] is None
    assert [each.token_id for each in scored.prompt_logprobs[1:]] == text[1:]
    assert scored.prompt_logprobs[-20:] == made.logprobs
