"""Loads checkpoints into models that run on the CPU."""

import os
from collections.abc import Sequence
from functools import partial

from foredraft import _native
from foredraft._backends.footprint import Footprint, activation_bytes, drafting_bytes, feature_size
from foredraft._backends.native.cache import NativeCache, group_bytes, kv_bytes_per_token
from foredraft._backends.native.features import BYTES_PER_NUMBER
from foredraft._backends.native.head import NativeHead
from foredraft._backends.native.logits import NativeLogits
from foredraft._backends.native.recorder import Recorder
from foredraft._backends.native.weights import NativeWeights, WeightLoader
from foredraft._backends.placement import HeadSpec, Placement
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._core.cache_groups import CacheGroups
from foredraft._core.records import PREFILL_ROWS, Batch
from foredraft._models.config import ModelConfig
from foredraft._models.draft_ops import forward_with_taps
from foredraft._models.heads.base import HeadConfig
from foredraft._models.transformer import Taps
from foredraft._types.errors import ForedraftError
from foredraft._types.options import KvQuantization

# Each thread has attention scores for 48 queries, and sorts a copy of the row that it samples.
_SCORE_BYTES_PER_KEY = 48 * 4
_SAMPLER_BYTES_PER_TOKEN = 48


class NativeModel:
    page_size = _native.PAGE_SIZE
    fault = None

    def __init__(
        self,
        device: _native.Device,
        config: ModelConfig,
        weights: NativeWeights,
        cache_tokens: int,
        kv_quantize: KvQuantization | None,
        head: tuple[HeadConfig, NativeWeights] | None = None,
    ) -> None:
        self.vocabulary = config.vocabulary
        self.max_context = config.max_context
        self.page_count = -(-cache_tokens // self.page_size)
        self.cache_groups = CacheGroups.sized(
            cache_tokens, config.window, is_recurrent=bool(config.recurrences)
        )
        self._device = device
        self._weights = weights  # Other engines can share them while a reference exists.
        self._cache = NativeCache(config, self.page_count, self.cache_groups, kv_quantize)
        record = partial(Recorder, device=device, config=config, weights=weights, cache=self._cache)
        self.head = NativeHead(device, *head, cache_tokens, record) if head else None
        self._program = _native.Program(device)
        if self._cache.states:
            self._program.use_states(self._cache.states)
        recorder, taps = record(self._program), self.head.config.taps if self.head else Taps()
        self._logits, tapped = forward_with_taps(recorder, config, taps)
        self._features = self.head.record_features(self._program, tapped) if self.head else None
        self._disk_table, self._trimmed = recorder.disk_table, recorder.trimmed

    def run(self, batch: Batch) -> NativeLogits:
        rows = None
        if self._disk_table:
            tokens = [token for segment in batch for token in segment.tokens]
            if not all(0 <= token < self.vocabulary for token in tokens):
                raise ValueError("token out of range")
            rows = self._disk_table.read(tokens)
        self._program.run(batch, rows)
        if self.head and self._features:
            self.head.features.write(batch, self._program.take(self._features.buffer))
        return NativeLogits(self._device, self._program.take(self._logits.buffer))

    def move(
        self,
        pages: Sequence[int],
        moves: Sequence[tuple[int, int]],
        window_pages: Sequence[int] = (),
    ) -> None:
        self._cache.move(self._device, pages, moves, window_pages)
        if self.head:
            self.head.features.move(pages, moves)

    def swap_tokens(self, places: Sequence[int], tokens: Sequence[int]) -> None:
        for table in self._trimmed:
            table.swap(self._device, places, tokens)

    def halt(self) -> None:
        self._device.halt()


class NativeBackend:
    def __init__(self, threads: int, placement: Placement, device: _native.Device) -> None:
        self._threads = threads
        self._placement = placement
        self._device = device

    @classmethod
    def start(cls, threads: int, placement: Placement) -> "NativeBackend":
        try:
            return cls(threads, placement, _native.Device(instruction_set(), threads))
        except RuntimeError as error:
            raise ForedraftError(f"cannot start {threads} threads: {error}") from None

    def beside(self, placement: Placement) -> "NativeBackend":
        """Returns a back end that shares this one's thread pool.

        Idle threads spin, so two pools would slow each other down.
        """
        return NativeBackend(self._threads, placement, self._device)

    def footprints(self, checkpoint: Checkpoint) -> list[Footprint]:
        loader = WeightLoader(checkpoint, self._placement, instruction_set())
        config = checkpoint.config
        # A head's few layers keep 16 bits.
        kv_quantize = None if isinstance(config, HeadConfig) else self._placement.kv_quantize
        activations = activation_bytes(config)
        footprint = Footprint(
            checkpoint.name,
            loader.needed_bytes + drafting_bytes(config, loader.sizes),
            kv_bytes_per_token(config, kv_quantize, has_window=False)
            + BYTES_PER_NUMBER * feature_size(config),
            working_bytes=PREFILL_ROWS * activations,
            # Capping the logits makes a second copy of them.
            bytes_per_row=(8 if config.logit_cap else 4) * config.vocabulary + activations,
            bytes_per_key=self._threads * _SCORE_BYTES_PER_KEY,
            sampler_bytes=self._threads * _SAMPLER_BYTES_PER_TOKEN * config.vocabulary,
            group_bytes=group_bytes(config, kv_quantize),
            pageable_bytes=loader.pageable_bytes,
        )
        return [footprint]

    def load(
        self, checkpoint: Checkpoint, cache_tokens: int, head: HeadSpec | None = None
    ) -> NativeModel:
        try:
            weights, loaded_head = self._weights(checkpoint, self._placement), None
            if head:
                loaded_head = head.config, self._weights(head.checkpoint, head.placement)
            return NativeModel(
                self._device,
                checkpoint.config,
                weights,
                cache_tokens,
                self._placement.kv_quantize,
                loaded_head,
            )
        except MemoryError:
            raise ForedraftError(
                f"the system refused the memory for {checkpoint.name} and its cache; "
                "quantize it, or lower kv_cache_tokens"
            ) from None

    def _weights(self, checkpoint: Checkpoint, placement: Placement) -> NativeWeights:
        loader = WeightLoader(checkpoint, placement, instruction_set())
        return loader.load(self._device, self._threads)


def instruction_set() -> str:
    available = _native.instruction_sets()
    chosen = os.environ.get("FOREDRAFT_ISA") or available[0]
    if chosen not in available:
        raise ForedraftError(
            f"FOREDRAFT_ISA is {chosen!r}, but this processor runs {', '.join(available)}"
        )
    return chosen
