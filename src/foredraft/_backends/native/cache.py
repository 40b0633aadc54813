"""The memory of a native model's cache: two groups of KV pages, and the recurrent states."""

from collections.abc import Sequence
from itertools import accumulate

from foredraft import _native
from foredraft._backends.footprint import GroupBytes
from foredraft._core.cache_groups import CacheGroups
from foredraft._models.cache_shapes import DeltaShape, RecurrentShape
from foredraft._models.config import ModelConfig
from foredraft._types.options import KvQuantization


class NativeCache:
    def __init__(
        self,
        config: ModelConfig,
        page_count: int,
        groups: CacheGroups,
        quantize: KvQuantization | None,
    ) -> None:
        # For each layer of the model, its group's pages and its index within them.
        self.kv_layers: dict[int, tuple[_native.KvCache, int]] = {}
        self._full = self._add_pages(_kv_shapes(config, quantize, has_window=False), page_count)
        self._windowed = self._add_pages(
            _kv_shapes(config, quantize, has_window=True), groups.window_pages
        )
        *offsets, size = _state_offsets(config)
        self.state_offsets = dict(zip(config.recurrences, offsets, strict=True))
        self.states = (
            _native.StateCache(size, groups.state_slots, groups.log_rows) if offsets else None
        )

    def move(
        self,
        device: _native.Device,
        pages: Sequence[int],
        moves: Sequence[tuple[int, int]],
        window_pages: Sequence[int],
    ) -> None:
        for cache, table in ((self._full, pages), (self._windowed, window_pages)):
            if cache:
                cache.move(device, table, moves)

    def _add_pages(self, shapes: dict[int, _native.KvShape], count: int) -> _native.KvCache | None:
        if not shapes:
            return None
        cache = _native.KvCache(list(shapes.values()), count)
        self.kv_layers |= {layer: (cache, index) for index, layer in enumerate(shapes)}
        return cache


def kv_bytes_per_token(
    config: ModelConfig, quantize: KvQuantization | None, *, has_window: bool
) -> int:
    shapes = list(_kv_shapes(config, quantize, has_window=has_window).values())
    return _native.KvCache.page_bytes(shapes) // _native.PAGE_SIZE


def group_bytes(config: ModelConfig, quantize: KvQuantization | None) -> GroupBytes:
    floats = _state_offsets(config)[-1]
    window_token = kv_bytes_per_token(config, quantize, has_window=True)
    return GroupBytes(config.window, window_token, 4 * floats.slot, 4 * floats.log_row)


def _kv_shapes(
    config: ModelConfig, quantize: KvQuantization | None, *, has_window: bool
) -> dict[int, _native.KvShape]:
    return {
        layer: _native.KvShape(*shape, is_int8=quantize == "int8")
        for layer, shape in config.kv_shapes.items()
        if bool(shape.window) == has_window
    }


def _state_offsets(config: ModelConfig) -> list[_native.StateFloats]:
    """Where each recurrence starts in a slot and in a log row, and then the sizes of those."""
    return list(accumulate(config.recurrences.values(), _after, initial=_native.StateFloats(0, 0)))


def _after(start: _native.StateFloats, shape: RecurrentShape) -> _native.StateFloats:
    if isinstance(shape, DeltaShape):
        size = _native.DeltaShape(*shape).size
    else:
        size = _native.ConvolutionShape(*shape).size
    return _native.StateFloats(start.slot + size.slot, start.log_row + size.log_row)
