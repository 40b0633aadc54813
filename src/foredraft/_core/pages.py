"""Allocates the pages of a KV cache, and keeps the prefix cache. The model owns their contents.

A full page of committed tokens is published under a digest of the whole text up to its end, and is
never written again. Any sequence that begins with that text may share the page. A published page
that no sequence holds is idle: it can still be shared, until its memory is needed.
"""

import heapq
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from hashlib import sha256
from itertools import takewhile


class PagePool:
    def __init__(self, page_count: int, page_size: int, prefix_cache_tokens: int = 0) -> None:
        """Idle pages hold at most `prefix_cache_tokens`. With 0, the prefix cache is off."""
        self.page_count = page_count
        self.page_size = page_size
        self._max_idle = -(-prefix_cache_tokens // page_size)
        # A heap hands out the lowest page first, so the pages never needed are never touched.
        self._blank = list(range(page_count))
        self._idle: OrderedDict[int, None] = OrderedDict()  # The least recently used is first.
        self._ref_counts: dict[int, int] = {}
        self._published: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free_pages(self) -> int:
        """The pages that no sequence holds, including the idle ones."""
        return len(self._blank) + len(self._idle)

    @property
    def idle_pages(self) -> int:
        return len(self._idle)

    @property
    def keeps_prefixes(self) -> bool:
        return self._max_idle > 0

    def allocate(self) -> int:
        if not self._blank:
            self._evict_idle()
        page = heapq.heappop(self._blank)
        self._ref_counts[page] = 1
        return page

    def has(self, digest: bytes) -> bool:
        return digest in self._published

    def share(self, digest: bytes) -> int:
        page = self._published[digest]
        self._idle.pop(page, None)
        self._ref_counts[page] = self._ref_counts.get(page, 0) + 1
        return page

    def publish(self, page: int, digest: bytes) -> None:
        # An idle copy would be evicted before the pages that follow this one, and so hide them.
        self.evict(digest)
        if self._max_idle and digest not in self._published:
            self._published[digest], self._digests[page] = page, digest

    def evict(self, digest: bytes) -> None:
        """Removes a page from the prefix cache, unless a sequence holds it."""
        if (page := self._published.get(digest)) is not None and page in self._idle:
            del self._idle[page], self._published[digest], self._digests[page]
            heapq.heappush(self._blank, page)

    def free(self, page: int) -> None:
        if others := self._ref_counts.pop(page) - 1:
            self._ref_counts[page] = others
        elif page not in self._digests:
            heapq.heappush(self._blank, page)
        else:
            self._idle[page] = None
            if len(self._idle) > self._max_idle:
                self._evict_idle()

    def _evict_idle(self) -> None:
        self.evict(self._digests[next(iter(self._idle))])


class PageTable:
    """One sequence's pages. Entry i of its KV cache is in pages[i // page_size]."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self.pages: list[int] = []
        self.digests: list[bytes] = []  # The digests of the first pages, which are read-only.
        # Each page is hashed only once, which is safe because a table's text only ever grows.
        self._hashed: list[bytes] = []

    @property
    def capacity(self) -> int:
        """The most entries that this table could hold, if it took every free page."""
        return (len(self.pages) + self._pool.free_pages) * self._pool.page_size

    def resize(self, entries: int) -> None:
        """Allocates or frees pages to hold just `entries`, which must not exceed the capacity."""
        needed = -(-entries // self._pool.page_size)
        while len(self.pages) < needed:
            self.pages.append(self._pool.allocate())
        # The last page is freed first, so that a prefix is evicted after what follows it.
        while len(self.pages) > needed:
            self._pool.free(self.pages.pop())
        del self.digests[needed:]

    def match(self, tokens: Sequence[int], end: int) -> list[bytes]:
        """The digests that this table would have after `reuse`."""
        new = (digest for _, digest in self._new_digests(tokens, end))
        return [*self.digests, *takewhile(self._pool.has, new)]

    def reuse(self, tokens: Sequence[int], end: int) -> int:
        """Shares published pages for `tokens[:end]`. Returns the entries in read-only pages."""
        for index, digest in self._new_digests(tokens, end):
            if not self._pool.has(digest):
                break
            page = self._pool.share(digest)
            if index < len(self.pages):
                self._pool.free(self.pages[index])
            self.pages[index : index + 1] = [page]
            self.digests.append(digest)
        return len(self.digests) * self._pool.page_size

    def publish(self, tokens: Sequence[int], end: int) -> None:
        """Adds the pages that `tokens[:end]` fill to the prefix cache, and so makes them final."""
        for index, digest in self._new_digests(tokens, end):
            self._pool.publish(self.pages[index], digest)
            self.digests.append(digest)

    def _new_digests(self, tokens: Sequence[int], end: int) -> Iterator[tuple[int, bytes]]:
        size, hashed = self._pool.page_size, self._hashed
        for index in range(len(self.digests), end // size):
            if index == len(hashed):
                content = array("i", tokens[index * size : (index + 1) * size])
                hashed.append(sha256((hashed[-1] if hashed else b"") + content.tobytes()).digest())
            yield index, hashed[index]
