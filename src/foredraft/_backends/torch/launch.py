"""Two ways to launch a forward pass: eagerly, kernel by kernel, or by replaying a CUDA graph."""

import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from foredraft._backends.torch.padded_batch import (
    MAX_GRAPH_ROWS,
    BatchShape,
    PaddedBatch,
    next_power_of_two,
)
from foredraft._backends.torch.ragged_batch import RaggedBatch, RaggedShape
from foredraft._backends.torch.transfers import pinned, upload

# Either kind of batch is its shape and then its arrays. The first array starts with the tokens.
HostBatch = PaddedBatch[NDArray[Any]] | RaggedBatch[NDArray[Any]]
DeviceBatch = PaddedBatch[Tensor] | RaggedBatch[Tensor]
Forward = Callable[[DeviceBatch], Tensor]
_Shape = BatchShape | RaggedShape

_MAX_GRAPHS = 96
_MAX_INPUT_ELEMENTS = 1 << 22
_MIN_OUTPUT_ROWS = 64

_capture_lock = threading.Lock()  # PyTorch supports one capture at a time in a process.


class Launcher:
    """Runs every pass eagerly."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def launch(self, forward: Forward, batch: HostBatch, tokens: Tensor | None = None) -> Tensor:
        """`tokens` is on the device, and takes the place of the batch's."""
        return forward(self.upload_batch(batch, tokens))

    def warm_up(self, forward: Forward, batch: HostBatch) -> None:
        """Does the one-time work for this batch's shape, so that no request pays for it."""
        forward(self.upload_batch(batch))

    def upload_batch(self, batch: HostBatch, tokens: Tensor | None = None) -> DeviceBatch:
        tensors = [upload(array, self._device) for array in batch[1:]]
        _set_tokens(tensors[0], tokens)
        if isinstance(batch, RaggedBatch):
            return RaggedBatch(batch.shape, *tensors)
        return PaddedBatch(batch.shape, *tensors)


def _set_tokens(indices: Tensor, tokens: Tensor | None) -> None:
    if tokens is not None:
        indices[: len(tokens)] = tokens


class _CapturedGraph(NamedTuple):
    """A replay reads the tensors of `batch`, always at the same addresses."""

    cuda_graph: torch.cuda.CUDAGraph
    batch: DeviceBatch


class GraphLauncher(Launcher):
    """Runs a shape eagerly the first time, captures it the second time, and then replays it.

    The eager pass loads the weights and initializes CUDA's libraries, which a capture cannot do.
    One model's graphs share a memory pool and their outputs' buffers, so a replay's logits last
    only until the next launch. The least recently used graph is evicted first.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.graphs: OrderedDict[_Shape, _CapturedGraph] = OrderedDict()
        self._outputs: dict[_Shape, Tensor] = {}  # For each small shape that has run once.
        self._buffers: dict[int, Tensor] = {}  # By their rows.
        self._too_large: set[_Shape] = set()
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def launch(self, forward: Forward, batch: HostBatch, tokens: Tensor | None = None) -> Tensor:
        shape = batch.shape
        elements = max(array.size for array in batch[1:])
        if (
            shape.rows > MAX_GRAPH_ROWS
            or elements > _MAX_INPUT_ELEMENTS
            or shape in self._too_large
        ):
            return super().launch(forward, batch, tokens)
        if shape not in self._outputs:
            logits = super().launch(forward, batch, tokens)
            self._outputs[shape] = self._output_like(logits)
            return logits
        if shape not in self.graphs and not self._capture(forward, batch):
            return super().launch(forward, batch, tokens)
        self.graphs.move_to_end(shape)
        graph = self.graphs[shape]
        for tensor, array in zip(graph.batch[1:], batch[1:], strict=True):
            tensor.copy_(pinned(array, self._device), non_blocking=True)
        _set_tokens(graph.batch.indices, tokens)
        graph.cuda_graph.replay()
        return self._outputs[shape]

    def warm_up(self, forward: Forward, batch: HostBatch) -> None:
        for _ in range(2):  # One eager pass, then the capture.
            self.launch(forward, batch)

    def _output_like(self, logits: Tensor) -> Tensor:
        rows = next_power_of_two(len(logits), _MIN_OUTPUT_ROWS)
        if rows not in self._buffers:
            self._buffers[rows] = logits.new_empty(rows, *logits.shape[1:])
        return self._buffers[rows][: len(logits)]

    def _capture(self, forward: Forward, batch: HostBatch) -> bool:
        """Returns whether there was enough memory."""
        inputs, cuda_graph = self.upload_batch(batch), torch.cuda.CUDAGraph()
        try:
            with self._capturing(cuda_graph):
                self._outputs[batch.shape].copy_(forward(inputs))
        except torch.OutOfMemoryError:  # The pool cannot use the eager allocator's cached blocks.
            self._too_large.add(batch.shape)
            if not self.graphs:  # PyTorch refuses to reuse a pool whose last graph is gone.
                self._pool = torch.cuda.graph_pool_handle()
            return False
        self.graphs[batch.shape] = _CapturedGraph(cuda_graph, inputs)
        if len(self.graphs) > _MAX_GRAPHS:
            del self._outputs[self.graphs.popitem(last=False)[0]]
        return True

    @contextmanager
    def _capturing(self, cuda_graph: torch.cuda.CUDAGraph) -> Iterator[None]:
        """Like torch.cuda.graph, but does not synchronize a device that other engines may share."""
        with _capture_lock, torch.cuda.stream(self._stream), ExitStack() as cleanup:
            if gc.isenabled():
                # A collection could destroy a closed engine's graphs, which a capture forbids.
                gc.disable()
                cleanup.callback(gc.enable)
            cuda_graph.capture_begin(self._pool, capture_error_mode="thread_local")
            cleanup.callback(cuda_graph.capture_end)
            yield
