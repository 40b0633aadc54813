"""A head's own KV cache for one sequence."""

from collections.abc import Sequence

from foredraft._core.cache import CachePools, SequenceCache
from foredraft._core.records import CacheView, Segment
from foredraft._drafters.tree import trimmed_backlog


class HeadCache:
    """It has an entry for each of the target's features that the head has read, and then nodes.

    No node's entry is ever kept. An accepted token is read again, from the target's own feature.

    If `reads_next_token`, the entry for feature i also depends on token i + 1. The prefix cache
    then identifies each entry by that later token, so a page is shared only where it is the same.
    """

    def __init__(
        self,
        pools: CachePools,
        target: CacheView,
        prompt_length: int,
        longest_backlog: int,
        *,
        reads_next_token: bool,
    ) -> None:
        self._cache = SequenceCache(pools, prompt_length)
        self._target = target
        self._chunk = pools.prefill_rows
        self._longest_backlog = longest_backlog
        self._shift = int(reads_next_token)
        self._ids: list[int] = []  # What the prefix cache knows each feature's entry by.
        self._skipped = 0  # The features before this one have no entries.
        self._parents: list[int] = []  # Of the nodes.

    @property
    def num_entries(self) -> int:
        return self._cache.length + len(self._parents)

    @property
    def unread(self) -> range:
        """The features that the target has and the head has not read."""
        return range(self._skipped + self._cache.length, self._target.length)

    @property
    def backlog(self) -> int:
        """How many features the head has yet to read, after `trim_backlog`."""
        return trimmed_backlog(len(self.unread), self._longest_backlog)

    def commit(self, tokens: Sequence[int]) -> None:
        """`tokens` is the whole text so far. The nodes are dropped."""
        is_first = not self._ids
        self._ids += tokens[len(self._ids) + self._shift :]
        if is_first and self._ids and self._shift:  # The first token would otherwise not count.
            self._ids[0] = hash((tokens[0], tokens[1])) % 2**31
        self._parents = []
        self._cache.reserve(self._cache.length)
        self._reuse_prefix()

    def trim_backlog(self) -> None:
        unread = self.unread
        if (start := unread.stop - self.backlog) > unread.start:
            self._skipped = start
            self._cache.clear()  # The old pages may be shared, so they cannot be overwritten.

    def begin_reading(self, text: Sequence[int]) -> tuple[Segment, range] | None:
        """The rows for the next chunk of features, or None if there is none or no room for it.

        The segment has no logit rows. The caller must run it, and then call `end_pass`.
        """
        self._reuse_prefix()  # A sequence with the same prompt may have read it since the commit.
        features = self.unread[: self._chunk]
        known = self._cache.length + len(features)
        if not features or self._cache.room(known) < 0:
            return None
        self._cache.reserve(known)
        tokens = text[features.start + self._shift : features.stop + self._shift]
        return self._cache.segment(self._cache.length, tokens, (), 0), features

    def end_pass(self, features: range) -> None:
        length = self._cache.length + len(features)
        self._cache.end_pass(length, None if self._skipped else self._ids)

    def add_nodes(self, tokens: Sequence[int], parents: Sequence[int]) -> Segment | None:
        """The rows for more nodes, all with logits, or None if there is no room for them."""
        start, known = self.num_entries, self._cache.length
        if len(self._parents) + len(tokens) > self._cache.room(known):
            return None
        self._parents = [*self._parents, *parents]
        self._cache.reserve(known, len(self._parents))
        return self._cache.segment(start, tokens, self._parents, len(tokens))

    def clear(self) -> None:
        self._cache.clear()
        self._parents = []

    def _reuse_prefix(self) -> None:
        """The last feature's row must run, since it may be the one that gives the logits."""
        if self.unread and not self._skipped:
            self._cache.reuse(self._ids, self._target.length - 1)
