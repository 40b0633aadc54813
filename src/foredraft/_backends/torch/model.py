"""Loads checkpoints, or shards of them, into models that run on PyTorch."""

from collections.abc import Sequence
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from foredraft._backends.footprint import Footprint
from foredraft._backends.placement import HeadSpec, Placement
from foredraft._backends.torch.attention import PagedKvCache
from foredraft._backends.torch.checks import check_move, check_segment
from foredraft._backends.torch.device_status import DeviceStatus
from foredraft._backends.torch.head import TorchHead
from foredraft._backends.torch.kernel_choice import working_kernels
from foredraft._backends.torch.launch import DeviceBatch, GraphLauncher, Launcher
from foredraft._backends.torch.logits import TorchLogits
from foredraft._backends.torch.ops import ModelParts
from foredraft._backends.torch.passes import (
    WARM_UP_BATCH,
    has_static_passes,
    layout_for,
    ops_for,
    sampler_for,
)
from foredraft._backends.torch.shard import Shard, compute_dtype, footprint, log_conversions
from foredraft._backends.torch.states import StateCache
from foredraft._backends.torch.transfers import Download
from foredraft._backends.torch.trimmed import TrimmedTables
from foredraft._backends.torch.weights import TorchWeights, is_loaded, shared_weights
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._core.cache_groups import PAGE_SIZE, CacheGroups
from foredraft._core.records import Batch
from foredraft._models.draft_ops import forward_with_taps
from foredraft._models.transformer import Taps


class TorchModel:
    """Implements Model, for a whole model or one shard of it."""

    page_size = PAGE_SIZE

    def __init__(
        self, weights: TorchWeights, cache_tokens: int, head: TorchWeights | None = None
    ) -> None:
        self._config = weights.shard.model
        self.vocabulary = self._config.vocabulary
        self.max_context = self._config.max_context
        self.page_count = -(-cache_tokens // self.page_size)
        self.cache_groups = CacheGroups.sized(
            cache_tokens, self._config.window, is_recurrent=bool(self._config.recurrences)
        )
        self._status = DeviceStatus(weights.device)
        with self._status.context():
            shard, groups, device = weights.shard, self.cache_groups, weights.device
            self.kernels = kernels = working_kernels(weights)
            is_static = has_static_passes(self._config, kernels)
            self._pads = is_static and _gains_from_padding(weights.placement)
            uses_graphs = self._pads and weights.placement.uses_graphs
            self.launcher = (GraphLauncher if uses_graphs else Launcher)(device)
            self.layout = layout_for(self._config, kernels, groups.window)
            self._sampler = sampler_for(kernels)
            self._kv_cache = PagedKvCache(
                shard.kv_shapes, self.page_count, groups.window_pages, weights.dtype, device
            )
            self._state_cache = StateCache(shard, groups, device)
            caches, check = (self._kv_cache, self._state_cache), self._status.check_running
            self._parts = ModelParts(weights, *caches, TrimmedTables(), check, kernels)
            self.head = None
            if head:
                self.head = TorchHead(head, cache_tokens, self._parts, self._status.context)
                # The head goes first, so that the target shares any table that it has loaded.
                self.head.warm_up()
            self._warm_up()

    @property
    def fault(self) -> str | None:
        return self._status.fault

    def run(self, batch: Batch, tokens: Tensor | None = None) -> TorchLogits:
        """`tokens` is on the device, with one for each row. They take the place of the batch's."""
        self._status.check_running()
        for segment in batch:
            check_segment(segment, self)
        num_logits = sum(segment.num_logits for segment in batch)
        with self._status.context():
            encoded = self.layout.encode(batch, pads=self._pads)
            logits = self.launcher.launch(partial(self.forward, batch=batch), encoded, tokens)
            if not num_logits:
                # The planner times each pass. Nothing will be sampled from this one, so without a
                # wait here its time would be charged to the next pass.
                Download([logits[0, :1].float()]).wait()
            return TorchLogits(logits[:num_logits], self._status.context, self._sampler)

    def forward(self, encoded: DeviceBatch, batch: Batch) -> Tensor:
        taps = self.head.config.taps if self.head else Taps()
        logits, tapped = forward_with_taps(ops_for(self._parts, encoded, batch), self._config, taps)
        if self.head:
            self.head.write_features(tapped, encoded, batch)
        return logits

    def move(
        self,
        pages: Sequence[int],
        moves: Sequence[tuple[int, int]],
        window_pages: Sequence[int] = (),
    ) -> None:
        check_move(pages, moves, window_pages, self)
        with self._status.context():
            self._kv_cache.move(pages, moves, window_pages)
            if self.head:
                self.head.move_features(pages, moves)

    def swap_tokens(self, places: Sequence[int], tokens: Sequence[int]) -> None:
        with self._status.context():
            self._parts.trimmed.swap(places, tokens)

    def halt(self) -> None:
        self._status.is_halted = True

    def _warm_up(self) -> None:
        """Loads the weights and does other one-time work that would skew the planner's timings."""
        batches = [self.layout.encode(WARM_UP_BATCH, pads=False)]
        if self._pads:
            max_tokens = min(self.max_context, self.page_count * self.page_size)
            batches = self.layout.usual_buckets(max_tokens)
        for encoded in batches:
            self.launcher.warm_up(partial(self.forward, batch=WARM_UP_BATCH), encoded)


def _gains_from_padding(placement: Placement) -> bool:
    """CUDA graphs need shapes that recur, and so does MPS. On a CPU padding only adds work."""
    return not placement.is_cpu


class TorchBackend:
    """Implements Backend, on one device. It also loads each rank's shard."""

    def __init__(self, placement: Placement, threads: int) -> None:
        self._placement = placement
        self._threads = threads

    def footprints(self, checkpoint: Checkpoint) -> list[Footprint]:
        shard = Shard(checkpoint.config)
        is_shared = is_loaded(checkpoint, shard, self._placement)
        return [footprint(checkpoint, shard, self._placement, is_shared=is_shared)]

    def load(
        self, checkpoint: Checkpoint, cache_tokens: int, head: HeadSpec | None = None
    ) -> TorchModel:
        log_conversions(checkpoint, self._placement)
        head_weights = None
        if head:  # It exchanges activations with the target, so it computes in the same type.
            placement = replace(head.placement, dtype=compute_dtype(checkpoint, self._placement))
            head_weights = TorchWeights(head.checkpoint, Shard(head.config), placement)
        return self.load_shard(checkpoint, Shard(checkpoint.config), cache_tokens, head_weights)

    def load_shard(
        self,
        checkpoint: Checkpoint,
        shard: Shard,
        cache_tokens: int,
        head: TorchWeights | None = None,
    ) -> TorchModel:
        if self._placement.is_cpu:
            torch.set_num_threads(self._threads)
        return TorchModel(shared_weights(checkpoint, shard, self._placement), cache_tokens, head)
