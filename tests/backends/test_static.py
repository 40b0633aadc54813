"""The reference's pass has static shapes, and never waits. Fake tensors show it without a GPU."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from support.backends import DYNAMIC_FAMILIES, PLACES, running
from support.checkpoints import random_checkpoint
from support.engines import load_model
from support.families import SMALL, TOKENS, make
from support.heads import HEADS, make_head, make_target
from support.passes import one_pass
from support.sampling import query
from torch.fx.experimental.proxy_tensor import make_fx

from foredraft import LLM, SamplingParams
from foredraft._backends.placement import HeadSpec, Placement
from foredraft._backends.torch import model, passes
from foredraft._backends.torch.ops import TorchOps
from foredraft._backends.torch.padded_batch import BatchShape, PaddedBatch, pad_batch
from foredraft._backends.torch.sampler import Sampler
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.heads import read_head
from foredraft._checkpoint.source import open_source
from foredraft._core.records import Segment

CHAINS = [Segment([0, 1], 40, [5, 6], [40], 2, [1, 0]), Segment([2], 3, [7], window_pages=[2])]
TREES = [
    Segment([9], 1, [1], window_pages=[8]),
    Segment([3, 4, 5], 70, [8] * 6, [70, 70, 71, 73, 72], 6, [5, 3, 4]),
]
EVERY_STEP = query(
    200,
    history=[1, 2, 2],
    temperature=0.7,
    top_k=20,
    top_p=0.9,
    min_p=0.01,
    presence_penalty=1.0,
    bias=((3, 1.0),),
    withheld=(1,),
    withheld_until=9,
)._replace(allowed=np.full(25, 0xF7, np.uint8))


def trace(function, *tensors):
    """Records the function's operations, on tensors that have shapes but no values."""
    with torch.inference_mode():
        return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*tensors)


def padded_for(loaded, batch):
    window = loaded.cache_groups.window
    return pad_batch(batch, BatchShape.of(batch, window).bucket(), window)


def trace_pass(loaded, batch):
    shape, *arrays = padded_for(loaded, batch)
    return trace(
        lambda indices, mask: loaded.forward(PaddedBatch(shape, indices, mask), batch),
        *map(torch.from_numpy, arrays),
    )


def operations(graph):
    nodes = [node for node in graph.graph.nodes if node.op == "call_function"]
    return [(str(node.target), getattr(node.meta.get("val"), "shape", None)) for node in nodes]


def reads_no_value(graph):
    return not any(
        "_local_scalar_dense" in name or "nonzero" in name for name, _ in operations(graph)
    )


def has_static_shapes(graph):
    return all(type(size) is int for _, shape in operations(graph) for size in shape or ())


@pytest.mark.parametrize("family", [name for name in SMALL if name not in DYNAMIC_FAMILIES])
def test_one_trace_serves_every_batch_of_a_bucket(families, family):
    assert_one_trace_serves(families / family)


def test_layers_that_share_a_kv_cache_are_static_too(tmp_path):
    make(tmp_path / "model", SMALL["gemma4"] | {"hidden_size_per_layer_input": 0}, TOKENS[:1])
    assert_one_trace_serves(tmp_path / "model")


@pytest.mark.parametrize("family", sorted(DYNAMIC_FAMILIES))
def test_a_model_with_dynamic_passes_gets_neither_graphs_nor_padding(families, family):
    with running("padded"):
        loaded = load_model(families / family, place=PLACES["padded"])
    with mock.patch.object(loaded.launcher, "launch", wraps=loaded.launcher.launch) as launch:
        one_pass(loaded, [1, 2, 3])
    assert launch.call_args.args[1].shape.rows == 3
    assert not passes.has_static_passes(loaded._config, loaded.kernels)


def assert_one_trace_serves(folder):
    loaded = load_model(folder, place=PLACES["torch"])
    assert passes.has_static_passes(loaded._config, loaded.kernels)
    graph = trace_pass(loaded, CHAINS)
    assert reads_no_value(graph)
    assert has_static_shapes(graph)
    assert any("scaled_dot_product" in name for name, _ in operations(graph))

    loaded.run(
        [
            each._replace(start=0, tokens=TOKENS[: each.start], parents=(), num_logits=0)
            for each in TREES
        ]
    )
    _, *arrays = padded_for(loaded, TREES)
    with torch.inference_mode():
        replayed = graph(*map(torch.from_numpy, arrays))
    torch.testing.assert_close(replayed[:7], loaded.run(TREES).rows)


@pytest.mark.parametrize("request_", [query(200), query(200, temperature=1.0), EVERY_STEP])
def test_sampling_reads_no_value_on_the_host(request_):
    graph = trace(lambda rows: Sampler(rows, [request_]).top_k(4, noisy=True), torch.ones(16, 261))
    assert reads_no_value(graph)
    assert has_static_shapes(graph)


def test_the_trace_shows_a_planted_wait(target, monkeypatch):
    loaded = load_model(target, place=PLACES["torch"])
    monkeypatch.setattr(TorchOps, "keep_logit_rows", lambda _, x: x * x.max().item())
    assert not reads_no_value(trace_pass(loaded, CHAINS))


@pytest.mark.parametrize(("window", "reach"), [(None, 0), (512, 768)])
def test_the_rounds_of_one_request_have_few_shapes(window, reach):
    rng = random.Random(0)
    sizes = [(rng.randrange(4000), rng.randint(1, 49)) for _ in range(2000)]
    batches = [[Segment([], at, [0] * n, num_logits=n)] for at, n in sizes]
    shapes = {BatchShape.of(batch, window).bucket() for batch in batches}
    warmed_up = [
        BatchShape(r, r, 1, r, keys, reach)
        for r in passes._WARM_UP_PADDED_ROWS
        for keys in passes._WARM_UP_KEYS
    ]
    assert shapes == set(warmed_up)


@pytest.mark.gpu
def test_graphs_are_replayed_unless_turned_off(target):
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
    ) as replay:
        for cuda_graphs in (True, False):
            with LLM(target, speculation="off", cuda_graphs=cuda_graphs) as llm:
                replay.reset_mock()
                llm.generate("x", SamplingParams(max_tokens=20, ignore_eos=True))
            assert replay.call_count == 20 * cuda_graphs


@pytest.mark.gpu
def test_graphs_captured_on_another_thread_give_the_eager_logits(tmp_path):
    """A model loads on one thread and runs on another, and CUDA's libraries keep state for each."""
    folder = random_checkpoint(tmp_path, dtype="bf16", head_dim=128)
    graphed, eager = (load_model(folder, place=PLACES[way]) for way in ("cuda", "cuda-eager"))
    graphs_at_load = len(graphed.launcher.graphs)

    def run_batches(loaded):
        return [
            loaded.run([Segment([i], 0, TOKENS[at + i :][:9]) for i in range(sequences)]).rows.cpu()
            for at in range(4)
            for sequences in (1, 2, 8)
        ]

    with ThreadPoolExecutor(1) as thread:
        actual, expected = thread.map(run_batches, (graphed, eager))
    assert len(graphed.launcher.graphs) == graphs_at_load + 1  # For the 72 rows of eight sequences.
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["eagle3", "medusa"])
def test_storing_features_and_trimming_are_static(tmp_path, name):
    folder = make_target(tmp_path / "target", "llama")
    target = read_checkpoint(open_source(str(folder)))
    head = read_head(open_source(str(make_head(tmp_path / "head", HEADS[name], folder))), target)
    target = replace(target, config=replace(target.config, trimmed_vocabulary=40))
    loaded = model.TorchBackend(PLACES["torch"], 1).load(
        target, 512, HeadSpec(head, Placement("torch"))
    )
    graph = trace_pass(loaded, [Segment([0, 1], 0, [5] * 40, num_logits=2)])
    assert reads_no_value(graph)
    assert has_static_shapes(graph)
