"""Who owns which page of a cache. The pages' contents belong to the model."""

import heapq


class PagePool:
    def __init__(self, page_count: int, page_size: int) -> None:
        self.page_count = page_count
        self.page_size = page_size
        # Lowest first, so that the memory ever touched is no more than the most in use at once.
        self._free = list(range(page_count))

    @property
    def free_pages(self) -> int:
        return len(self._free)

    def take(self) -> int:
        return heapq.heappop(self._free)

    def give_back(self, page: int) -> None:
        heapq.heappush(self._free, page)


class PageTable:
    """One sequence's pages. Entries are addressed by index, so rolling back costs nothing."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self.pages: list[int] = []

    @property
    def reach(self) -> int:
        """The most entries that this table could hold now."""
        return (len(self.pages) + self._pool.free_pages) * self._pool.page_size

    def resize(self, entries: int) -> None:
        """Holds just the pages for `entries`, which must be within reach."""
        needed = -(-entries // self._pool.page_size)
        while len(self.pages) < needed:
            self.pages.append(self._pool.take())
        while len(self.pages) > needed:
            self._pool.give_back(self.pages.pop())
