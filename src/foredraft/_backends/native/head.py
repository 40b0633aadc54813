"""A head that runs on the CPU, beside a native target."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from foredraft import _native
from foredraft._backends.native.cache import NativeCache
from foredraft._backends.native.features import NativeFeatureCache
from foredraft._backends.native.logits import NativeLogits
from foredraft._backends.native.recorder import Recorder, Value
from foredraft._backends.native.weights import NativeWeights
from foredraft._core.cache_groups import PAGE_SIZE, CacheGroups
from foredraft._core.interfaces import HeadResult
from foredraft._core.records import Batch
from foredraft._models.heads.base import HeadConfig

_Rows = NDArray[np.float32]


class NativeHead:
    """Implements Head."""

    page_size = PAGE_SIZE

    def __init__(
        self,
        device: _native.Device,
        config: HeadConfig,
        weights: NativeWeights,
        cache_tokens: int,
        record_target: Callable[[_native.Program], Recorder],
    ) -> None:
        """`record_target` gives a recorder that adds the target's operations to a program."""
        self.vocabulary = config.vocabulary
        self.max_context = config.max_context
        self.page_count = -(-cache_tokens // self.page_size)
        self.cache_groups = CacheGroups.sized(cache_tokens, config.window, is_recurrent=False)
        self.features = NativeFeatureCache(
            config.feature_size, self.page_count, every_row=config.taps.every_row
        )
        self.config = config
        self._device = device
        self._weights = weights
        self._cache = NativeCache(config, self.page_count, self.cache_groups, None)
        self._program, self._context_program = _native.Program(device), _native.Program(device)
        own, target = self._recorder(self._program), record_target(self._program)
        given = None if config.kind == "block" else own.given_rows(config.feature_size)
        self._output = config.forward(own, target, given)
        self._trimmed = own.trimmed + target.trimmed
        if config.kind == "block":
            context = self._recorder(self._context_program)
            config.write_context(context, context.given_rows(config.feature_size))

    def record_features(self, program: _native.Program, tapped: Sequence[Value]) -> Value:
        """Appends the head's part to the target's program."""
        return self.config.features(self._recorder(program), tapped)

    def read_features(self, pages: Sequence[int], entries: range) -> _Rows:
        return self.features.read(pages, entries)

    def run(self, batch: Batch, features: Sequence[_Rows]) -> HeadResult:
        program, output = self._program, self._output
        program.run(batch, np.concatenate(features) if features else None)
        logits = [NativeLogits(self._device, program.take(each.buffer)) for each in output.logits]
        return HeadResult(logits, program.take(output.states.buffer) if output.states else None)

    def write_context(self, batch: Batch, features: Sequence[_Rows]) -> None:
        self._context_program.run(batch, np.concatenate(features))

    def to_host(self, rows: _Rows) -> _Rows:
        return rows

    def move(
        self,
        pages: Sequence[int],
        moves: Sequence[tuple[int, int]],
        window_pages: Sequence[int] = (),
    ) -> None:
        self._cache.move(self._device, pages, moves, window_pages)

    def swap_tokens(self, places: Sequence[int], tokens: Sequence[int]) -> None:
        for table in self._trimmed:
            table.swap(self._device, places, tokens)

    def _recorder(self, program: _native.Program) -> Recorder:
        return Recorder(program, self._device, self.config, self._weights, self._cache)
