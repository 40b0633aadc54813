"""Loads checkpoints into models that run on the CPU."""

import os
from collections.abc import Sequence

from foredraft import _native
from foredraft._backends.footprint import Footprint, activation_bytes
from foredraft._backends.native.cache import NativeCache, group_bytes, kv_bytes_per_token
from foredraft._backends.native.logits import NativeLogits
from foredraft._backends.native.recorder import Recorder
from foredraft._backends.native.weights import NativeWeights, WeightLoader, packed_sizes
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._core.cache_groups import CacheGroups
from foredraft._core.records import PREFILL_ROWS, Batch
from foredraft._models.config import ModelConfig
from foredraft._models.transformer import forward
from foredraft._types.errors import ForedraftError
from foredraft._types.options import Quantization

# Each thread has attention scores for 48 queries, and sorts a copy of the row that it samples.
_SCORE_BYTES_PER_KEY = 48 * 4
_SAMPLER_BYTES_PER_TOKEN = 48


class NativeModel:
    page_size = _native.PAGE_SIZE
    fault = None

    def __init__(
        self, device: _native.Device, config: ModelConfig, weights: NativeWeights, cache_tokens: int
    ) -> None:
        self.vocabulary = config.vocabulary
        self.max_context = config.max_context
        self.page_count = -(-cache_tokens // self.page_size)
        self.cache_groups = CacheGroups.sized(
            cache_tokens, config.window, is_recurrent=bool(config.recurrences)
        )
        self._device = device
        self._weights = weights  # Other engines can share them while a reference exists.
        self._cache = NativeCache(config, self.page_count, self.cache_groups)
        self._program = _native.Program(device)
        recorder = Recorder(self._program, config, weights, self._cache)
        self._logits = forward(recorder, config).buffer
        self._disk_table = recorder.disk_table

    def run(self, batch: Batch) -> NativeLogits:
        rows = None
        if self._disk_table:
            tokens = [token for segment in batch for token in segment.tokens]
            if not all(0 <= token < self.vocabulary for token in tokens):
                raise ValueError("token out of range")
            rows = self._disk_table.read(tokens)
        return NativeLogits(self._device, self._program.run(batch, self._logits, rows))

    def move(
        self,
        pages: Sequence[int],
        moves: Sequence[tuple[int, int]],
        window_pages: Sequence[int] = (),
    ) -> None:
        self._cache.move(self._device, pages, moves, window_pages)

    def halt(self) -> None:
        self._device.halt()


class NativeBackend:
    def __init__(self, threads: int, quantize: Quantization | None, device: _native.Device) -> None:
        self._threads = threads
        self._quantize = quantize
        self._device = device

    @classmethod
    def start(cls, threads: int, quantize: Quantization | None) -> "NativeBackend":
        try:
            return cls(threads, quantize, _native.Device(instruction_set(), threads))
        except RuntimeError as error:
            raise ForedraftError(f"cannot start {threads} threads: {error}") from None

    def beside(self, quantize: Quantization | None) -> "NativeBackend":
        """Returns a back end that shares this one's thread pool.

        Idle threads spin, so two pools would slow each other down.
        """
        return NativeBackend(self._threads, quantize, self._device)

    def footprints(self, checkpoint: Checkpoint) -> list[Footprint]:
        loader = WeightLoader(checkpoint, self._quantize, instruction_set())
        config = checkpoint.config
        sizes = packed_sizes(checkpoint, self._quantize)
        activations = activation_bytes(config)
        footprint = Footprint(
            checkpoint.name,
            0 if loader.is_loaded else sum(sizes.values()),
            kv_bytes_per_token(config, has_window=False),
            working_bytes=PREFILL_ROWS * activations,
            # Capping the logits makes a second copy of them.
            bytes_per_row=(8 if config.logit_cap else 4) * config.vocabulary + activations,
            bytes_per_key=self._threads * _SCORE_BYTES_PER_KEY,
            sampler_bytes=self._threads * _SAMPLER_BYTES_PER_TOKEN * config.vocabulary,
            group_bytes=group_bytes(config),
        )
        return [footprint]

    def load(self, checkpoint: Checkpoint, cache_tokens: int) -> NativeModel:
        loader = WeightLoader(checkpoint, self._quantize, instruction_set())
        try:
            weights = loader.load(self._device, self._threads)
            return NativeModel(self._device, checkpoint.config, weights, cache_tokens)
        except MemoryError:
            raise ForedraftError(
                f"the system refused the memory for {checkpoint.name} and its cache; "
                "quantize it, or lower kv_cache_tokens"
            ) from None


def instruction_set() -> str:
    available = _native.instruction_sets()
    chosen = os.environ.get("FOREDRAFT_ISA") or available[0]
    if chosen not in available:
        raise ForedraftError(
            f"FOREDRAFT_ISA is {chosen!r}, but this processor runs {', '.join(available)}"
        )
    return chosen
