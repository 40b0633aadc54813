"""The sizes of a model's cache, beyond the pages of its full-attention layers."""

from typing import NamedTuple

from foredraft._core.records import MAX_BATCH, PREFILL_ROWS
from foredraft._types.options import MAX_DRAFT_TOKENS

PAGE_SIZE = 32  # Tokens in a page, on every back end.

TOKENS_PER_STATE = 2048  # The cache has one more state slot for each this many of its tokens.
# A pass reads a sequence's state from one slot and writes it to another. The third keeps the
# snapshot that the sequence resumed from, which other requests may be waiting to share.
SLOTS_PER_SEQUENCE = 3
_FEWEST_STATE_SLOTS, _MOST_STATE_SLOTS = 4 * SLOTS_PER_SEQUENCE, 4 * MAX_BATCH
# Drafts shrink to fit the free log rows.
_FEWEST_LOG_ROWS, _MOST_LOG_ROWS = MAX_DRAFT_TOKENS, 1024
_TOKENS_PER_LOG_ROW = 256
_LONG_CHUNK_SHARE = 1 / 4  # Of the window pages that one sequence leaves for the others.


class CacheGroups(NamedTuple):
    """Each group is a pool of its own. One that the model does not need is empty."""

    window: int | None = None  # The longest sliding window.
    window_pages: int = 0
    state_slots: int = 0
    log_rows: int = 0

    @classmethod
    def sized(cls, tokens: int, window: int | None, *, is_recurrent: bool) -> "CacheGroups":
        """For a cache of `tokens`. One sequence of that length fits, and the rest is for more."""
        window_pages = state_slots = log_rows = 0
        if window:
            one_sequence = _one_sequence(window)
            wanted = min(tokens, one_sequence + tokens // 4, 2 * MAX_BATCH * one_sequence)
            window_pages = -(-wanted // PAGE_SIZE)
        if is_recurrent:
            state_slots = min(_FEWEST_STATE_SLOTS + tokens // TOKENS_PER_STATE, _MOST_STATE_SLOTS)
            log_rows = min(_FEWEST_LOG_ROWS + tokens // _TOKENS_PER_LOG_ROW, _MOST_LOG_ROWS)
        return cls(window, window_pages, state_slots, log_rows)

    def longest_chunk(self, tokens: int) -> int:
        """The longest prefill chunk for a cache of `tokens`. It is at least PREFILL_ROWS.

        A prompt holds window pages for one chunk ahead. If a longer chunk took all the pages, the
        prompt could never run beside another sequence.
        """
        window_tokens = self.window_pages * PAGE_SIZE
        if not self.window or window_tokens >= tokens:
            return max(PREFILL_ROWS, tokens)
        spare = max(window_tokens - _one_sequence(self.window), 0)
        return PREFILL_ROWS + int(_LONG_CHUNK_SHARE * spare) // PAGE_SIZE * PAGE_SIZE


def _one_sequence(window: int) -> int:
    """The tokens of window pages that are enough for any one sequence."""
    return window + PREFILL_ROWS + MAX_DRAFT_TOKENS + 3 * PAGE_SIZE
