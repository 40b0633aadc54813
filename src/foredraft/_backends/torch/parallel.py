"""Tensor parallelism: a model whose shards each run in a child process, called a rank.

The engine's process is not a rank and joins no collective, so a dead rank cannot hang it. When a
rank dies, the engine kills the other ranks and reports the cause.
"""

import shutil
import socket
import struct
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foredraft._backends.footprint import Footprint
from foredraft._backends.placement import HeadSpec, Placement
from foredraft._backends.torch import messages
from foredraft._backends.torch.checks import check_move, check_segment
from foredraft._backends.torch.messages import SerializedSampleRequest
from foredraft._backends.torch.shard import Shard, footprint, log_conversions
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._core.cache_groups import PAGE_SIZE, CacheGroups
from foredraft._core.interfaces import Logits
from foredraft._core.records import Batch, SampleRequest, TopK
from foredraft._system.process import Child, relayed_log, to_argument
from foredraft._types.errors import ForedraftError
from foredraft._types.results import TokenLogprob

# How long the engine waits on a rank's socket. The ranks' own timeout on collectives is not
# enough: it covers neither sampling nor the collectives inside a replayed CUDA graph.
_TIMEOUT_SECONDS = 600


class RankGroup:
    """The rank processes of one model. If one of them ends, all are stopped."""

    def __init__(self) -> None:
        self.children: list[Child] = []
        self.fault: str | None = None  # Why the ranks were stopped, once they have been.
        self.kernels = frozenset[str]()  # The ranks agree on these as they load.
        self._connections: list[Connection] = []
        self._timeout_seconds: int | None = None
        self._lock = threading.RLock()
        self._stopped = threading.Event()
        self.folder = tempfile.mkdtemp(prefix="foredraft-")  # Holds the rendezvous file.

    def start(self, config: messages.RankConfig) -> None:
        engine_end, rank_end = socket.socketpair()
        with engine_end, rank_end:
            for end in (engine_end, rank_end):
                end.setblocking(True)  # socket.setdefaulttimeout makes new sockets non-blocking.
            arguments = [to_argument(config), str(rank_end.fileno()), self.folder]
            child = Child(["-m", f"{__package__}.rank", *arguments], rank_end.fileno())
            self._connections.append(Connection(engine_end.detach()))
        self.children.append(child)

    def await_loading(self) -> None:
        for rank in range(len(self.children)):
            threading.Thread(target=self._watch, args=(rank,), daemon=True).start()
        with self._stop_on_failure():
            for connection in self._connections:
                self.kernels = messages.receive(connection, frozenset[str])
        for warning in dict.fromkeys(each for child in self.children for each in child.warnings()):
            relayed_log.warning("%s", warning)
        self.set_timeout(_TIMEOUT_SECONDS)  # Not before, because a large model loads slowly.

    def set_timeout(self, seconds: int) -> None:
        """Limits how long each later send or receive may block."""
        self._timeout_seconds = seconds
        for connection in self._connections:
            with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as alias:
                alias.setblocking(True)
                for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                    alias.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))

    def broadcast(self, command: messages.Command) -> None:
        with self._stop_on_failure():
            for connection in self._connections:
                messages.send(connection, command)

    def call(self, request: messages.LogitsCall, reply_type: Any) -> Any:
        with self._stop_on_failure():
            messages.send(self._connections[0], request)
            return messages.receive(self._connections[0], reply_type)

    def stop(self, reason: str = "the model has been halted") -> None:
        with self._lock:
            if not self.fault:
                self.fault = reason
                for child in self.children:
                    child.close()
                shutil.rmtree(self.folder, ignore_errors=True)
                self._stopped.set()

    def _watch(self, rank: int) -> None:
        child = self.children[rank]
        child.process.wait()
        with self._lock:
            if not self.fault:
                self.stop(
                    f"rank {rank} of {len(self.children)} has died ({child.exit_reason()}); "
                    "the model must be loaded again"
                )

    @contextmanager
    def _stop_on_failure(self) -> Iterator[None]:
        """Turns a socket's failure into a ForedraftError, once every rank has been stopped."""
        try:
            yield
        except BlockingIOError:  # The socket has timed out.
            self.stop(
                f"the ranks have been silent for {self._timeout_seconds} s; "
                "the model must be loaded again"
            )
            raise ForedraftError(self.fault) from None
        except (EOFError, OSError):
            # A socket breaks only when its rank ends. That rank's watcher records the cause.
            self._stopped.wait()
            raise ForedraftError(self.fault) from None


class ParallelLogits(Logits):
    """Calls rank 0, which holds a pass's logits until the next pass. Every call waits for it."""

    def __init__(self, ranks: RankGroup) -> None:
        self._call = ranks.call

    def top_k(
        self, requests: Sequence[SampleRequest], count: int, *, noisy: bool = True
    ) -> list[TopK]:
        call = messages.TopKCall(list(map(SerializedSampleRequest.of, requests)), count, noisy)
        return list(self._call(call, list[TopK]))

    def probabilities(self, requests: Sequence[SampleRequest]) -> list[NDArray[np.float32]]:
        call = messages.ProbabilitiesCall(list(map(SerializedSampleRequest.of, requests)))
        return [np.frombuffer(row, np.float32) for row in self._call(call, list[bytes])]

    def logprobs(self, picks: Sequence[tuple[int, int]], count: int) -> list[TokenLogprob]:
        return list(self._call(messages.LogprobsCall(list(picks), count), list[TokenLogprob]))


class ParallelModel:
    """Implements Model by sending each call to every rank."""

    page_size = PAGE_SIZE
    head = None

    def __init__(self, checkpoint: Checkpoint, cache_tokens: int, ranks: RankGroup) -> None:
        self.vocabulary = checkpoint.config.vocabulary
        self.max_context = checkpoint.config.max_context
        self.page_count = -(-cache_tokens // self.page_size)
        self.cache_groups = CacheGroups.sized(
            cache_tokens, checkpoint.config.window, is_recurrent=bool(checkpoint.config.recurrences)
        )
        self.ranks = ranks
        self.kernels = ranks.kernels

    @property
    def fault(self) -> str | None:
        return self.ranks.fault

    def run(self, batch: Batch) -> ParallelLogits:
        for segment in batch:
            check_segment(segment, self)
        self.ranks.broadcast(messages.ForwardCommand(list(batch)))
        logits = ParallelLogits(self.ranks)
        if not any(segment.num_logits for segment in batch):
            # The planner times each pass, and nothing will be sampled from this one. An empty
            # call waits for rank 0 to finish it.
            logits.top_k([], 1)
        return logits

    def move(
        self,
        pages: Sequence[int],
        moves: Sequence[tuple[int, int]],
        window_pages: Sequence[int] = (),
    ) -> None:
        check_move(pages, moves, window_pages, self)
        self.ranks.broadcast(messages.MoveCommand(list(pages), list(moves), list(window_pages)))

    def swap_tokens(self, places: Sequence[int], tokens: Sequence[int]) -> None:
        raise NotImplementedError("only a target is sharded, and a target is never trimmed")

    def halt(self) -> None:
        self.ranks.stop()


class ParallelBackend:
    """Implements Backend, with one rank on each device."""

    def __init__(self, placement: Placement, threads: int) -> None:
        self._placement = placement
        self._count = len(placement.devices)
        self._threads = max(1, threads // self._count)

    def footprints(self, checkpoint: Checkpoint) -> list[Footprint]:
        return [
            footprint(checkpoint, Shard(checkpoint.config, rank, self._count), self._placement)
            for rank in range(self._count)
        ]

    def load(
        self, checkpoint: Checkpoint, cache_tokens: int, head: HeadSpec | None = None
    ) -> ParallelModel:
        assert head is None, "a head needs the whole target on one device"
        log_conversions(checkpoint, self._placement)
        ranks = RankGroup()
        rendezvous_file = str(Path(ranks.folder, "store"))
        settings = self._placement, self._threads, cache_tokens, rendezvous_file
        try:
            for rank in range(self._count):
                ranks.start(messages.RankConfig(str(checkpoint.location), rank, *settings))
            ranks.await_loading()
        except BaseException:
            ranks.stop()
            raise
        return ParallelModel(checkpoint, cache_tokens, ranks)
