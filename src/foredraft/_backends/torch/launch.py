"""Two ways to start a pass: kernel by kernel, or by replaying a CUDA graph."""

import gc
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from foredraft._backends.torch.devices import staged, upload
from foredraft._backends.torch.frame import Extent, Frame

Pass = Callable[[Frame[Tensor]], Tensor]
HostFrame = Frame[NDArray[Any]]

_MOST_GRAPHS = 96
_MOST_LOGIT_BYTES = 512 << 20  # Each graph keeps its own.
# Past these, the kernels take so long that launching them is no cost, and a graph would only
# hold on to memory.
_MOST_ROWS = 512
_MOST_MASK_CELLS = 1 << 22

_capturing = threading.Lock()  # CUDA allows a process one capture at a time.


class Launcher:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def launch(self, run: Pass, frame: HostFrame) -> Tensor:
        return run(self._uploaded(frame))

    def prepare(self, run: Pass, frame: HostFrame) -> None:
        """Makes the first pass of this extent as quick as the later ones."""
        run(self._uploaded(frame))

    def _uploaded(self, frame: HostFrame) -> Frame[Tensor]:
        device = self._device
        return Frame(frame.extent, upload(frame.indices, device), upload(frame.visible, device))


class _Graph(NamedTuple):
    kernels: torch.cuda.CUDAGraph
    frame: Frame[Tensor]
    logits: Tensor


class GraphLauncher(Launcher):
    """Captures an extent when it comes a second time. One model's graphs share their memory."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.graphs: OrderedDict[Extent, _Graph] = OrderedDict()
        self._seen: set[Extent] = set()
        self._too_large: set[Extent] = set()
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def launch(self, run: Pass, frame: HostFrame) -> Tensor:
        extent = frame.extent
        if extent not in self.graphs:
            is_small = extent.rows <= _MOST_ROWS and frame.visible.size <= _MOST_MASK_CELLS
            if is_small and extent in self._seen and extent not in self._too_large:
                self._capture(run, frame)
            self._seen.add(extent)
        if extent not in self.graphs:
            return super().launch(run, frame)
        self.graphs.move_to_end(extent)
        graph = self.graphs[extent]
        graph.frame.indices.copy_(staged(frame.indices, self._device), non_blocking=True)
        graph.frame.visible.copy_(staged(frame.visible, self._device), non_blocking=True)
        graph.kernels.replay()
        return graph.logits.clone()  # The next replay of any graph may write over them.

    def prepare(self, run: Pass, frame: HostFrame) -> None:
        for _ in range(2):
            self.launch(run, frame)

    def _capture(self, run: Pass, frame: HostFrame) -> None:
        inputs, kernels = self._uploaded(frame), torch.cuda.CUDAGraph()
        try:
            with self._recording(kernels):
                logits = run(inputs)
        except torch.OutOfMemoryError:  # A capture cannot use what eager passes have set aside.
            self._too_large.add(frame.extent)
            return
        self.graphs[frame.extent] = _Graph(kernels, inputs, logits)
        while len(self.graphs) > _MOST_GRAPHS or self._logit_bytes() > _MOST_LOGIT_BYTES:
            self._seen.remove(self.graphs.popitem(last=False)[0])

    def _logit_bytes(self) -> int:
        return sum(graph.logits.nbytes for graph in self.graphs.values())

    @contextmanager
    def _recording(self, kernels: torch.cuda.CUDAGraph) -> Iterator[None]:
        """torch.cuda.graph would stall the whole device, which other engines may be using."""
        with _capturing, torch.cuda.stream(self._stream), ExitStack() as cleanup:
            if gc.isenabled():
                gc.disable()  # Destroying a closed engine's graphs is not allowed during a capture.
                cleanup.callback(gc.enable)
            kernels.capture_begin(self._pool, capture_error_mode="thread_local")
            cleanup.callback(kernels.capture_end)
            yield
