"""A head that runs on PyTorch, on its target's device. Its passes are eager and unpadded."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foredraft._backends.torch import padded_batch
from foredraft._backends.torch.attention import PagedKvCache
from foredraft._backends.torch.kernel_choice import working_kernels
from foredraft._backends.torch.launch import DeviceBatch, Launcher
from foredraft._backends.torch.logits import TorchLogits
from foredraft._backends.torch.ops import ModelParts, TorchOps
from foredraft._backends.torch.passes import WARM_UP_BATCH, layout_for, ops_for, sampler_for
from foredraft._backends.torch.states import StateCache
from foredraft._backends.torch.transfers import Download, upload
from foredraft._backends.torch.trimmed import TrimmedTables
from foredraft._backends.torch.weights import TorchWeights
from foredraft._core.cache_groups import PAGE_SIZE, CacheGroups
from foredraft._core.interfaces import HeadResult
from foredraft._core.records import Batch
from foredraft._models.heads.base import HeadConfig


class TorchHead:
    """Implements Head."""

    page_size = PAGE_SIZE

    def __init__(
        self,
        weights: TorchWeights,
        cache_tokens: int,
        target: ModelParts,
        device_context: Callable[[], AbstractContextManager[None]],
    ) -> None:
        config = weights.shard.model
        assert isinstance(config, HeadConfig)
        self.config = config
        self.vocabulary = config.vocabulary
        self.max_context = config.max_context
        self.page_count = -(-cache_tokens // self.page_size)
        self.cache_groups = groups = CacheGroups.sized(
            cache_tokens, config.window, is_recurrent=False
        )
        self._device, self._device_context = weights.device, device_context
        self._launcher = Launcher(weights.device)
        kv_cache = PagedKvCache(
            weights.shard.kv_shapes,
            self.page_count,
            groups.window_pages,
            weights.dtype,
            self._device,
        )
        states = StateCache(weights.shard, groups, self._device)
        self.kernels = kernels = working_kernels(weights)
        self._own = ModelParts(weights, kv_cache, states, TrimmedTables(), target.check, kernels)
        self._target = target._replace(trimmed=self._own.trimmed)
        # Only a head that reads the target's KV cache is given the target's window pages.
        window = target.weights.shard.model.window if config.kind == "shared" else groups.window
        self._layout = layout_for(config, kernels, window, is_causal=config.kind != "block")
        self._sampler = sampler_for(kernels)
        slots = padded_batch.FIRST_PAGE_SLOT + self.page_count * PAGE_SIZE
        self._features = torch.empty(
            slots, config.feature_size, dtype=weights.dtype, device=self._device
        )

    def write_features(self, tapped: Sequence[Tensor], encoded: DeviceBatch, batch: Batch) -> None:
        """Runs in the target's pass. Padded rows write to the scratch slot, or repeat row 0."""
        ops = ops_for(self._own, encoded, batch)
        slots = ops.slots(logit_rows_only=not self.config.taps.every_row)
        features = self.config.features(ops, tapped)
        self._features.index_copy_(0, slots, features.to(self._features.dtype))

    def move_features(self, pages: Sequence[int], moves: Sequence[tuple[int, int]]) -> None:
        sources, targets = upload(
            padded_batch.slots_of(pages, padded_batch.traced(moves)), self._device
        )
        self._features[targets] = self._features[sources]

    def warm_up(self) -> None:
        """Loads the weights, which would otherwise skew the first timings."""
        batch, zeros = WARM_UP_BATCH, torch.zeros_like(self._features[:1])
        self.run(batch, [] if self.config.kind == "block" else [zeros])
        if self.config.kind == "block":
            self.write_context(batch, [zeros])

    def read_features(self, pages: Sequence[int], entries: range) -> Tensor:
        slots = padded_batch.slots_of(pages, np.array(entries, np.int64))
        with self._device_context():
            return self._features[upload(slots, self._device)]

    def run(
        self, batch: Batch, features: Sequence[Tensor], tokens: Tensor | None = None
    ) -> HeadResult:
        num_logits = sum(segment.num_logits for segment in batch)
        with self._device_context():
            own, target = self._ops(batch, tokens)
            output = self.config.forward(
                own, target, torch.cat(list(features)) if features else None
            )
        logits = [
            TorchLogits(each[:num_logits], self._device_context, self._sampler)
            for each in output.logits
        ]
        return HeadResult(logits, output.states)

    def write_context(self, batch: Batch, features: Sequence[Tensor]) -> None:
        with self._device_context():
            own, _ = self._ops(batch)
            self.config.write_context(own, torch.cat(list(features)))

    def to_host(self, rows: Tensor) -> NDArray[np.float32]:
        with self._device_context():
            return Download([rows.float()]).wait()[0]

    def move(
        self,
        pages: Sequence[int],
        moves: Sequence[tuple[int, int]],
        window_pages: Sequence[int] = (),
    ) -> None:
        with self._device_context():
            self._own.kv_cache.move(pages, moves, window_pages)

    def swap_tokens(self, places: Sequence[int], tokens: Sequence[int]) -> None:
        with self._device_context():
            self._own.trimmed.swap(places, tokens)

    def _ops(self, batch: Batch, tokens: Tensor | None = None) -> tuple[TorchOps, TorchOps]:
        """The head's operations on this batch, and the target's."""
        encoded = self._launcher.upload_batch(self._layout.encode(batch, pads=False), tokens)
        return ops_for(self._own, encoded, batch), ops_for(self._target, encoded, batch)
