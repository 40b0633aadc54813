"""Who holds which page of a cache. The pages' contents belong to the model.

A full page of committed tokens is published under a digest of the whole text up to its end, and is
never written again. Any sequence that begins with that text may share it, during its first holder's
life or after.
"""

import heapq
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from hashlib import sha256


class PagePool:
    def __init__(self, page_count: int, page_size: int, kept_tokens: int = 0) -> None:
        """Up to `kept_tokens` outlive their holders. With none, nothing is shared at all."""
        self.page_count = page_count
        self.page_size = page_size
        self._most_idle = -(-kept_tokens // page_size)
        # Lowest first, so that the memory ever touched is no more than the most in use at once.
        self._blank = list(range(page_count))
        self._idle: OrderedDict[int, None] = (
            OrderedDict()
        )  # Published, and unheld the longest first.
        self._holders: dict[int, int] = {}
        self._published: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free_pages(self) -> int:
        """Those that no one holds, idle ones included."""
        return len(self._blank) + len(self._idle)

    @property
    def idle_pages(self) -> int:
        return len(self._idle)

    def take(self) -> int:
        if not self._blank:
            self._erase_oldest()
        page = heapq.heappop(self._blank)
        self._holders[page] = 1
        return page

    def share(self, digest: bytes) -> int | None:
        if (page := self._published.get(digest)) is not None:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
        return page

    def publish(self, page: int, digest: bytes) -> None:
        if self._most_idle and digest not in self._published:
            self._published[digest], self._digests[page] = page, digest

    def give_back(self, page: int) -> None:
        if others := self._holders.pop(page) - 1:
            self._holders[page] = others
        elif page not in self._digests:
            heapq.heappush(self._blank, page)
        else:
            self._idle[page] = None
            if len(self._idle) > self._most_idle:
                self._erase_oldest()

    def _erase_oldest(self) -> None:
        page, _ = self._idle.popitem(last=False)
        del self._published[self._digests.pop(page)]
        heapq.heappush(self._blank, page)


class PageTable:
    """One sequence's pages. Entries are addressed by index, so rolling back costs nothing."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self.pages: list[int] = []
        self._sealed: list[bytes] = []  # The digests of the first pages, which are read-only.

    @property
    def reach(self) -> int:
        """The most entries that this table could hold now."""
        return (len(self.pages) + self._pool.free_pages) * self._pool.page_size

    def resize(self, entries: int) -> None:
        """Holds just the pages for `entries`, which must be within reach."""
        needed = -(-entries // self._pool.page_size)
        while len(self.pages) < needed:
            self.pages.append(self._pool.take())
        while len(self.pages) > needed:  # Last first, so that a text's start is the last erased.
            self._pool.give_back(self.pages.pop())
        del self._sealed[needed:]

    def reuse(self, tokens: Sequence[int], end: int) -> int:
        """Takes published pages for `tokens[:end]`, and returns how many entries are now sealed."""
        for index, digest in self._unsealed(tokens, end):
            if (page := self._pool.share(digest)) is None:
                break
            if index < len(self.pages):
                self._pool.give_back(self.pages[index])
            self.pages[index : index + 1] = [page]
            self._sealed.append(digest)
        return len(self._sealed) * self._pool.page_size

    def publish(self, tokens: Sequence[int], end: int) -> None:
        """Offers the pages that `tokens[:end]` fill. Their entries must be final."""
        for index, digest in self._unsealed(tokens, end):
            self._pool.publish(self.pages[index], digest)
            self._sealed.append(digest)

    def _unsealed(self, tokens: Sequence[int], end: int) -> Iterator[tuple[int, bytes]]:
        size = self._pool.page_size
        digest = self._sealed[-1] if self._sealed else b""
        for index in range(len(self._sealed), end // size):
            content = array("i", tokens[index * size : (index + 1) * size])
            digest = sha256(digest + content.tobytes()).digest()
            yield index, digest
