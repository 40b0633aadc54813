"""Grows a worker's drafts under the planner's prices: ahead of an outcome, and just in time."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

from foredraft._core.cache import CachePools
from foredraft._drafters.builder import FrontierNode
from foredraft._drafters.sources.base import AnyModelSource, ModelState, Work
from foredraft._drafters.ssd.cache import LEAST_GAIN, CacheRow, SpeculationCache
from foredraft._drafters.ssd.window import MOST_ROWS, DraftWindow

MOST_NODES = 1024  # The rows that one round may run ahead, for all its sequences together.
_LEAST_AWAITED_GAIN = 0.02  # No row that gains fewer tokens is waited for, however cheap it is.
# The tree builder's gains are for a model that runs only between verifications. Here the next
# window makes up for much of what a shallow draft leaves undone, so a wait must gain more.
_WAIT_FACTOR = 2.0


class WaitPrices:
    """What the draft model's passes cost in tokens, if the engine waits for them."""

    def __init__(
        self, window: DraftWindow, pools: CachePools, states: Sequence[ModelState], second: float
    ) -> None:
        self._pools = pools
        self._second = _WAIT_FACTOR * second
        self._prices: list[float] = (self._second * window.pass_seconds(states, MOST_ROWS)).tolist()

    @property
    def one_pass(self) -> float:
        return self._prices[0]

    def choose(self, frontier: Sequence[FrontierNode], delay: float = 0.0) -> list[FrontierNode]:
        """The nodes whose pass gains most beyond its price and that of `delay` seconds, if any."""
        useful = (node for node in frontier if node.gain > _LEAST_AWAITED_GAIN)
        nodes = sorted(useful, key=attrgetter("gain"), reverse=True)[: most_rows(self._pools)]
        tokens, best, rows = 0.0, self._second * delay, 0
        for count, (node, price) in enumerate(zip(nodes, self._prices, strict=False), 1):
            tokens += node.gain
            if tokens - price > best:
                best, rows = tokens - price, count
        return nodes[:rows]


def most_rows(pools: CachePools) -> int:
    """A recurrent model's pass fails whole if it lacks a log row. A root needs none."""
    return max(pools.limit_nodes(MOST_ROWS), 1)


def draft_ahead(
    model: AnyModelSource,
    pools: CachePools,
    window: DraftWindow,
    caches: Sequence[SpeculationCache],
    on_change: Callable[[Iterable[SpeculationCache]], None],
) -> Work:
    """Runs the best rows of all the caches, pass by pass, for as long as the window allows."""
    live, nodes_left = list(caches), MOST_NODES
    rows = _next_rows(window, live, min(most_rows(pools), nodes_left))
    while rows:
        ran: defaultdict[SpeculationCache, list[CacheRow]] = defaultdict(list)
        for row in rows:
            ran[row.cache].append(row)
        before = {cache: _progress(cache) for cache in ran}
        yield from model.run({each.model: [row.path for row in ran[each]] for each in ran})
        began = window.now()
        for cache, some in ran.items():
            if cache.model.is_live:
                cache.update(some)
            if _progress(cache) == before[cache]:  # It is out of pages, log rows or context.
                live.remove(cache)
        on_change(ran)
        count, nodes_left = len(rows), nodes_left - len(rows)
        rows = _next_rows(window, live, min(most_rows(pools), nodes_left))
        window.observe_overhead(window.now() - began, count)
        if rows:
            yield


def _next_rows(window: DraftWindow, caches: list[SpeculationCache], most: int) -> list[CacheRow]:
    live = [cache for cache in caches if cache.model.is_live]
    useful = [row for cache in live for row in cache.rows() if row.gain > LEAST_GAIN]
    rows = sorted(useful, key=attrgetter("gain"), reverse=True)[:most]
    gains = [row.gain for row in rows]
    return rows[: window.rows_to_run(gains, [cache.model for cache in live])]


def _progress(cache: SpeculationCache) -> tuple[int, int]:
    return cache.model.num_entries, len(cache.entries)
