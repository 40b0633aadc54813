"""When passes are captured and replayed, with a stand-in for CUDA's graphs."""

import gc
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from foredraft._backends.torch import launch
from foredraft._backends.torch.padded_batch import BatchShape, pad_batch
from foredraft._core.records import Segment


@pytest.fixture
def fake_graphs(monkeypatch):
    """A function that launches a pass, and the list of the passes that were not replays.

    As a real graph does, the stand-in replays on the same tensors that it captured.
    """
    capturing, events = [], []

    def make_graph():
        graph = mock.create_autospec(real_graph, instance=True)
        graph.capture_begin.side_effect = lambda *_, **__: capturing.append(graph)
        graph.capture_end.side_effect = capturing.pop
        return graph

    def compute(padded):
        """The first token, plus the number of keys that the first query sees."""
        return padded.indices[:1] + padded.mask[0, 0].sum()

    def forward(padded):
        logits = compute(padded)
        events.append("capture" if capturing else "eager")
        if capturing:
            assert not gc.isenabled()
            output = launcher._outputs[padded.shape]
            capturing[0].replay.side_effect = lambda: output.copy_(compute(padded))
        return logits

    real_graph = torch.cuda.CUDAGraph
    for name in ("graph_pool_handle", "Stream"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", make_graph)
    launcher = launch.GraphLauncher(torch.device("cpu"))

    def forward_out_of_memory(padded):
        logits = forward(padded)
        if capturing:
            raise torch.OutOfMemoryError
        return logits

    def launch_rows(token, rows=1, start=0, has_memory=True):
        batch = [Segment(range(400), start, [token] * rows)]
        padded = pad_batch(batch, BatchShape.of(batch).bucket())
        return launcher.launch(forward if has_memory else forward_out_of_memory, padded)

    return launch_rows, events


def test_a_shape_is_captured_the_second_time_and_replayed_on_new_inputs(fake_graphs):
    launch_rows, events = fake_graphs
    results = [launch_rows(token, rows=token, start=10 * token).item() for token in (1, 2, 3, 4)]
    assert results == [12, 23, 34, 45]
    assert events == ["eager", "capture"]
    assert gc.isenabled()


@pytest.mark.parametrize(("rows", "start"), [(600, 0), (300, 9000)], ids=["rows", "mask"])
def test_a_large_pass_is_never_captured(fake_graphs, rows, start):
    launch_rows, events = fake_graphs
    for _ in range(3):
        launch_rows(1, rows, start)
    assert events == ["eager"] * 3


def test_a_pass_with_no_memory_for_its_graph_runs_without_one(fake_graphs):
    launch_rows, events = fake_graphs
    assert [launch_rows(token, has_memory=False).item() for token in (1, 2, 3)] == [2, 3, 4]
    assert events == ["eager", "capture", "eager", "eager"]
    assert torch.cuda.graph_pool_handle.call_count == 2  # The first pool lost its only graph.
    assert gc.isenabled()


def test_graphs_share_the_memory_of_their_logits(fake_graphs):
    launch_rows, _ = fake_graphs
    replayed = [launch_rows(1, rows) for rows in (16, 16, 32, 32, 64, 64)][1::2]
    assert len({each.data_ptr() for each in replayed}) == 1


def test_the_least_recently_used_graph_is_evicted(fake_graphs, monkeypatch):
    launch_rows, events = fake_graphs
    monkeypatch.setattr(launch, "_MAX_GRAPHS", 2)
    for rows in (16, 16, 32, 32, 16, 64, 64):
        launch_rows(1, rows)
    events.clear()
    for rows in (16, 64):
        launch_rows(1, rows)
    assert events == []
    launch_rows(1, 32)
    assert events == ["eager"]
