"""The features that a head reads, kept at the same pages and offsets as the target's KV cache."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from foredraft._core.cache_groups import PAGE_SIZE
from foredraft._core.records import Batch

BYTES_PER_NUMBER = 2
_LARGEST = np.finfo(np.float16).max


class NativeFeatureCache:
    def __init__(self, size: int, page_count: int, *, every_row: bool) -> None:
        """Without `every_row`, a pass gives features for its logit rows only."""
        # The system provides this memory only as it is written.
        self._rows = np.zeros((page_count * PAGE_SIZE, size), np.float16)
        self._every_row = every_row

    def write(self, batch: Batch, features: NDArray[np.float32]) -> None:
        slots = []
        for segment in batch:
            end = segment.start + len(segment.tokens)
            start = segment.start if self._every_row else end - segment.num_logits
            slots += _slots(segment.pages, range(start, end))
        self._rows[slots] = features.clip(-_LARGEST, _LARGEST)

    def read(self, pages: Sequence[int], entries: range) -> NDArray[np.float32]:
        return self._rows[_slots(pages, entries)].astype(np.float32)

    def move(self, pages: Sequence[int], moves: Sequence[tuple[int, int]]) -> None:
        for move in moves:
            source, target = _slots(pages, move)
            self._rows[target] = self._rows[source]


def _slots(pages: Sequence[int], entries: Iterable[int]) -> list[int]:
    return [pages[entry // PAGE_SIZE] * PAGE_SIZE + entry % PAGE_SIZE for entry in entries]
