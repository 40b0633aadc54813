"""Tensor parallelism: a target sharded over rank processes."""

import random
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from support.backends import assert_close, assert_trees_see_their_ancestors_alone, logprobs_alone
from support.cases import long_except
from support.checkpoints import random_checkpoint
from support.engines import assert_accepted_and_rejected, eventually, load_model
from support.families import SMALL, TOKENS

from foredraft import LLM, ForedraftError, SamplingParams, Speculation
from foredraft._backends.backend import Placement
from foredraft._backends.torch.padded_batch import FIRST_PAGE_SLOT
from foredraft._backends.torch.parallel import ParallelBackend
from foredraft._backends.torch.shard import Shard, footprint
from foredraft._backends.torch.weights import read
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.source import open_source
from foredraft._core.records import Segment
from foredraft._models.tensor_spec import KvHeadSplit

PROMPTS = [TOKENS[:5], TOKENS * 2, TOKENS[:40]]
PARAMS = [
    SamplingParams(max_tokens=40, ignore_eos=True),
    SamplingParams(max_tokens=40, min_tokens=40, repetition_penalty=1.2, logprobs=2),
    SamplingParams(regex="[a-z]{30}", temperature=0.8, seed=2, logit_bias={70: -np.inf}),
]
CACHE_TOKENS = 2048


@pytest.fixture(scope="module")
def float32_pair(tmp_path_factory):
    """A target and a draft. Two ranks divide their three KV heads and their vocabulary unevenly."""
    return [
        random_checkpoint(tmp_path_factory.mktemp("model"), noise=noise, num_key_value_heads=3)
        for noise in (0.0, 0.1)
    ]


@pytest.fixture(scope="module")
def unsharded_answers(float32_pair):
    with LLM(float32_pair[0], backend="torch", speculation="off", threads=1) as llm:
        return llm.generate(PROMPTS, PARAMS)


@pytest.fixture(scope="module")
def sharded():
    """Gives a folder's model on two ranks.

    Each rank takes seconds to import PyTorch, so tests share a model until one of them stops it.
    """
    models = {}

    def model_of(folder):
        if folder not in models or models[folder].fault:
            placement = Placement("torch", ("cpu", "cpu"))
            models[folder] = load_model(folder, None, 1, CACHE_TOKENS, placement)
        return models[folder]

    yield model_of
    for model in models.values():
        model.halt()


def llm_over(model, folder, **options):
    """An LLM whose ranks are those of `model`, which is already loaded from `folder`."""
    with mock.patch.object(ParallelBackend, "load", return_value=model) as load:
        llm = LLM(folder, tensor_parallel=2, kv_cache_tokens=CACHE_TOKENS, **options)
    load.assert_called_once()
    return llm


def checkpoint_of(folder):
    return read_checkpoint(open_source(str(folder)))


def exit_codes(model):
    return [child.process.poll() for child in model.ranks.children]


def assert_matches_transformers(model, folder):
    assert_close(logprobs_alone(model, TOKENS), np.load(folder / "logits.npy"))


@pytest.mark.parametrize("method", ["tree", "ssd"])
def test_two_ranks_give_one_ranks_tokens(sharded, float32_pair, unsharded_answers, method):
    target, draft = float32_pair
    model, speculation = sharded(target), Speculation(method, draft_tokens=6)
    with (
        mock.patch.object(model, "halt"),  # The ranks outlive this LLM, for the next test.
        llm_over(model, target, draft=draft, speculation=speculation) as llm,
    ):
        answers = llm.generate(PROMPTS, PARAMS)
    assert [each.token_ids for each in answers] == [each.token_ids for each in unsharded_answers]
    expected_top = unsharded_answers[1].logprobs[9].top
    assert answers[1].logprobs[9].top == pytest.approx(expected_top, abs=1e-4)
    assert_accepted_and_rejected(answers)


def test_closing_the_llm_kills_its_ranks(sharded, float32_pair):
    model = sharded(float32_pair[0])
    with llm_over(model, float32_pair[0], speculation="off"):
        assert exit_codes(model) == [None, None]
    assert exit_codes(model) == [-signal.SIGKILL] * 2


@pytest.mark.parametrize(
    "family", long_except(["llama2", "gemma4", "gpt2", "qwen3_5_moe", "gpt_oss"], "gpt_oss")
)
def test_two_ranks_match_transformers(sharded, families, family):
    """Between them, these families have every kind of split, and biases beside each."""
    assert_matches_transformers(sharded(families / family), families / family)
    assert_trees_see_their_ancestors_alone(sharded(families / family), random.Random(0))


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("triton", [False, True])
def test_a_rank_on_each_gpu_matches_transformers(families, ranks, triton):
    """One rank covers the rank's process on CUDA. Only two ranks run NCCL's collectives."""
    if torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    gpus = [f"cuda:{index}" for index in range(ranks)]
    model = ParallelBackend(Placement("torch", tuple(gpus), triton=triton), 2).load(
        checkpoint_of(families / "gpt2"), 512
    )
    try:
        assert_matches_transformers(model, families / "gpt2")
    finally:
        model.halt()


@pytest.mark.parametrize("family", SMALL)
def test_a_rank_reads_only_its_shard(families, family):
    checkpoint = checkpoint_of(families / family)
    shards = [Shard(checkpoint.config, rank, 2) for rank in range(2)]
    for name, spec in checkpoint.config.tensors.items():
        if spec.split.axis is None:
            continue
        parts = [read(checkpoint, name, shard.spans(name), torch.float32) for shard in shards]
        is_copied = isinstance(spec.split, KvHeadSplit) and spec.split.kv_heads == 1
        whole = parts[1] if is_copied else torch.cat(parts, spec.split.axis)
        np.testing.assert_array_equal(
            whole, checkpoint.tensors[name].read_floats().reshape(spec.shape)
        )
        assert parts[0].numel() == pytest.approx(parts[1].numel(), rel=0.01)


def test_reordered_delta_heads_are_refused_before_a_rank_starts(families):
    checkpoint = checkpoint_of(families / "qwen3_5")
    first, *others = checkpoint.config.layer_configs
    mixer = replace(first.mixer, heads=first.mixer.heads._replace(cyclic_heads=True))
    config = replace(checkpoint.config, layer_configs=(replace(first, mixer=mixer), *others))
    with pytest.raises(ForedraftError, match="tensor_parallel cannot split the delta net"):
        ParallelBackend(Placement("torch", ("cpu", "cpu")), 2).footprints(
            replace(checkpoint, config=config)
        )


@pytest.mark.parametrize("family", SMALL)
def test_a_footprint_is_what_the_model_holds(families, family):
    checkpoint = checkpoint_of(families / family)
    shard = Shard(checkpoint.config)
    model, predicted = (
        load_model(families / family, place=Placement("torch")),
        footprint(checkpoint, shard, Placement("torch", ("cpu",) * shard.ranks)),
    )
    states = model._state_cache
    held = [entries[FIRST_PAGE_SLOT:] for entries in model._kv_cache.layers.values()]
    held += [*states.slots.values(), *states.logs.values()]
    assert predicted.cache_bytes(CACHE_TOKENS) == sum(each.nbytes for each in held)
    loaded = [name for name in checkpoint.tensors if name != "layer_embedding"]
    assert predicted.weight_bytes == sum(checkpoint.tensors[name].size for name in loaded)


@pytest.mark.parametrize("ranks", [3, 8])
def test_heads_that_cannot_be_divided_are_refused(target, ranks):
    with pytest.raises(ForedraftError, match=f"tensor_parallel cannot be {ranks}"):
        LLM(target, tensor_parallel=ranks)


@pytest.mark.parametrize(("rank", "family"), [(0, "llama2"), (1, "gemma4")])
def test_a_dead_rank_fails_the_requests_and_the_health_check(
    sharded, families, draft, rank, family
):
    params = SamplingParams(max_tokens=1000, ignore_eos=True, temperature=1)
    speculation = Speculation("chain", draft_tokens=2, acceptance="ratio")
    model = sharded(families / family)
    with llm_over(model, families / family, draft=draft, speculation=speculation) as llm:
        streams = [llm.stream("a", params), llm.stream("b", params)]
        for stream in streams * 3:
            next(stream)
        model.ranks.children[rank].process.kill()
        for fails in (streams[0], streams[1], llm.stream("c", params)):
            with pytest.raises(
                ForedraftError, match=f"rank {rank} of 2 has died .killed by signal 9"
            ):
                list(fails)
        with pytest.raises(ForedraftError, match="has died"):
            llm._service.check_health()
        assert None not in exit_codes(model)


def test_a_stalled_rank_is_given_up_on(sharded, families):
    model = sharded(families / "gpt2")
    assert model.ranks._timeout_seconds == 600
    model.ranks.set_timeout(1)
    model.ranks.children[0].process.send_signal(signal.SIGSTOP)
    with pytest.raises(ForedraftError, match="silent for 1 s"):
        model.run([Segment([0], 0, [1], num_logits=1)]).logprobs([(0, 1)], 1)
    assert model.fault
    assert None not in exit_codes(model)


def test_a_rank_that_cannot_load_says_why(copy):
    checkpoint = checkpoint_of(copy)
    (copy / "model.safetensors").unlink()
    with pytest.raises(ForedraftError, match=r"has died.*model\.safetensors"):
        ParallelBackend(Placement("torch"), 1).load(checkpoint, 64)


def test_ranks_listen_on_loopback_and_end_with_a_killed_engine(target):
    """The engine also answers first, in a program that has set a default socket timeout."""
    script = (
        "import socket, sys, foredraft; socket.setdefaulttimeout(60);"
        "llm = foredraft.LLM(sys.argv[1], tensor_parallel=2);"
        "llm.generate('a', foredraft.SamplingParams(max_tokens=3));"
        "print(llm._service._engine_thread._engine.model.ranks.folder, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, target], **pipes) as engine:
        folder = Path(engine.stdout.readline().strip())
        ranks = psutil.Process(engine.pid).children()
        addresses = {each.laddr.ip for rank in ranks for each in rank.net_connections()}
        engine.kill()
    assert (len(ranks), addresses) == (2, {"127.0.0.1"})
    eventually(lambda: all(not r.is_running() or r.status() == psutil.STATUS_ZOMBIE for r in ranks))
    assert not folder.exists()
