"""One sequence's pages in the layers with a sliding window."""

from collections.abc import Collection, Sequence

from foredraft._core.pages import PagePool
from foredraft._core.records import NO_PAGE


class WindowTable:
    """Entry i is in pages[i // page_size]. A page is freed once it has left the window.

    `digests` are those of the text's full pages, as in PageTable. A text can resume after n pages
    if the pages in the window of its next token are all published.
    """

    def __init__(self, pool: PagePool, window: int, prefill_rows: int) -> None:
        self._pool = pool
        self._window = window
        self._reach = window + prefill_rows
        self.pages: list[int] = []
        self._first = 0  # The pages before this one have been freed.
        self._published = 0  # The pages before this one are read-only.
        self._already_cached: set[int] = set()  # Another sequence published these indices first.

    @property
    def capacity(self) -> int:
        return (len(self.pages) + self._pool.free_pages) * self._pool.page_size

    def needed(self, entries: int) -> int:
        """How far a long prompt needs pages now: through one window and one prefill chunk."""
        return min(entries, (self._first + 2) * self._pool.page_size + self._reach)

    def resize(self, entries: int) -> None:
        count = -(-entries // self._pool.page_size)
        while len(self.pages) < count:
            self.pages.append(self._pool.allocate())
        while len(self.pages) > max(count, self._first):
            self._pool.free(self.pages.pop())

    def clear(self) -> None:
        self.resize(0)
        self.pages, self._first, self._published, self._already_cached = [], 0, 0, set()

    def advance(self, length: int, digests: Sequence[bytes], keep: Collection[int]) -> None:
        """Publishes the full pages, and frees those that no token after `length` can see.

        A freed page stays in the prefix cache only if it was there already, or if resuming at one
        of the page counts in `keep` needs it. Otherwise a long text would leave all its pages.
        """
        for index in range(self._published, len(digests)):
            if self._pool.has(digests[index]):
                self._already_cached.add(index)
            self._pool.publish(self.pages[index], digests[index])
        self._published = len(digests)
        first = self._visible(length // self._pool.page_size).start
        for index in range(self._first, first):
            self._pool.free(self.pages[index])
            self.pages[index] = NO_PAGE
            is_needed = any(index in self._visible(count) for count in keep)
            if index < len(digests) and not is_needed and index not in self._already_cached:
                self._pool.evict(digests[index])
        self._first = first

    def can_resume(self, digests: Sequence[bytes], count: int) -> bool:
        return all(self._pool.has(digests[index]) for index in self._visible(count))

    def resume(self, digests: Sequence[bytes], count: int) -> None:
        visible = self._visible(count)
        shared = [self._pool.share(digests[index]) for index in visible]
        self.clear()
        self.pages = [NO_PAGE] * visible.start + shared
        self._first, self._published = visible.start, count

    def _visible(self, count: int) -> range:
        """Which of the first `count` pages the next token can see, or a head in its place.

        A head that reads the target's KV cache sees what the last of their tokens saw.
        """
        size = self._pool.page_size
        return range(max(count * size - self._window, 0) // size, count)
