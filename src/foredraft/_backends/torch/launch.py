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

from foredraft._backends.torch.devices import pinned, upload
from foredraft._backends.torch.padded_batch import BatchShape, PaddedBatch
from foredraft._backends.torch.ragged_batch import RaggedBatch, RaggedShape

# Either kind of batch is its shape and then its arrays. The first array starts with the tokens.
HostBatch = PaddedBatch[NDArray[Any]] | RaggedBatch[NDArray[Any]]
DeviceBatch = PaddedBatch[Tensor] | RaggedBatch[Tensor]
Forward = Callable[[DeviceBatch], Tensor]
_Shape = BatchShape | RaggedShape

_MAX_GRAPHS = 96
_MAX_LOGIT_BYTES = 512 << 20  # For all graphs together. Each holds its own output tensor.
# A larger pass runs eagerly. Its kernels take far longer than their launches, so a graph would
# hold memory and save little time.
_MAX_ROWS = 512
_MAX_INPUT_ELEMENTS = 1 << 22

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
    """A replay reads the tensors of `batch` and writes `logits`, always at the same addresses."""

    cuda_graph: torch.cuda.CUDAGraph
    batch: DeviceBatch
    logits: Tensor


class GraphLauncher(Launcher):
    """Runs a shape eagerly the first time, captures it the second time, and then replays it.

    The eager pass loads the weights and initializes CUDA's libraries, which a capture cannot do.
    One model's graphs share a memory pool, and the least recently used graph is evicted first.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.graphs: OrderedDict[_Shape, _CapturedGraph] = OrderedDict()
        self._seen: set[_Shape] = set()
        self._too_large: set[_Shape] = set()
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def launch(self, forward: Forward, batch: HostBatch, tokens: Tensor | None = None) -> Tensor:
        shape = batch.shape
        if shape not in self.graphs:
            elements = max(array.size for array in batch[1:])
            is_small = shape.rows <= _MAX_ROWS and elements <= _MAX_INPUT_ELEMENTS
            if is_small and shape in self._seen and shape not in self._too_large:
                self._capture(forward, batch)
            self._seen.add(shape)
        if shape not in self.graphs:
            return super().launch(forward, batch, tokens)
        self.graphs.move_to_end(shape)
        graph = self.graphs[shape]
        for tensor, array in zip(graph.batch[1:], batch[1:], strict=True):
            tensor.copy_(pinned(array, self._device), non_blocking=True)
        _set_tokens(graph.batch.indices, tokens)
        graph.cuda_graph.replay()
        return graph.logits.clone()  # Graphs share a pool, so any replay may overwrite the logits.

    def warm_up(self, forward: Forward, batch: HostBatch) -> None:
        for _ in range(2):  # One eager pass, then the capture.
            self.launch(forward, batch)

    def _capture(self, forward: Forward, batch: HostBatch) -> None:
        inputs, cuda_graph = self.upload_batch(batch), torch.cuda.CUDAGraph()
        try:
            with self._capturing(cuda_graph):
                logits = forward(inputs)
        except torch.OutOfMemoryError:  # The pool cannot use the eager allocator's cached blocks.
            self._too_large.add(batch.shape)
            return
        self.graphs[batch.shape] = _CapturedGraph(cuda_graph, inputs, logits)
        while len(self.graphs) > _MAX_GRAPHS or self._logit_bytes() > _MAX_LOGIT_BYTES:
            self._seen.remove(self.graphs.popitem(last=False)[0])

    def _logit_bytes(self) -> int:
        return sum(graph.logits.nbytes for graph in self.graphs.values())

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
