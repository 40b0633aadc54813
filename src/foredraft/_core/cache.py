"""A sequence's share of a model's cache, across all the groups that the model has.

The cache holds `length` committed entries, and then the nodes of a draft tree. A round goes:

    reserve -> segment -> Model.run -> end_pass -> keep

Until `end_pass`, nothing that a later pass reads has changed, so a failed pass can be retried.
"""

from collections.abc import Sequence

from foredraft._core.interfaces import Network
from foredraft._core.limits import CPU_LIMITS, Limits
from foredraft._core.pages import PagePool, PageTable
from foredraft._core.records import Segment, StatePlan
from foredraft._core.state_table import StatePools, StateTable
from foredraft._core.window_table import WindowTable

# A chat's next prompt repeats this one, except for the last few tokens if they opened a thought.
_PROMPT_TAIL = 8


class CachePools:
    """The allocators of one model's cache.

    They do not refer to the model, so a sequence that outlives its engine keeps no weights alive.
    """

    def __init__(
        self, model: Network, prefix_cache_tokens: int = 0, limits: Limits = CPU_LIMITS
    ) -> None:
        """`limits` must be fitted to the model, or a long prompt may never find room."""
        groups, size = model.cache_groups, model.page_size
        self.window = groups.window
        self.prefill_rows = limits.prefill_rows
        self.pages = PagePool(model.page_count, size, prefix_cache_tokens)
        self.window_pages = PagePool(groups.window_pages, size, prefix_cache_tokens)
        self.states = StatePools(groups, prefix_cache_tokens) if groups.state_slots else None

    def limit_nodes(self, count: int) -> int:
        """As many of `count` new nodes as the free log rows allow."""
        return min(count, self.states.log_rows.free_pages) if self.states else count


class SequenceCache:
    def __init__(self, pools: CachePools, prompt_length: int) -> None:
        self.length = 0
        self._page_size = size = pools.pages.page_size
        self._table = PageTable(pools.pages)
        self._windows = (
            WindowTable(pools.window_pages, pools.window, pools.prefill_rows)
            if pools.window
            else None
        )
        self._states = StateTable(pools.states, size) if pools.states else None
        self._groups = [group for group in (self._windows, self._states) if group]
        # Windows and states can resume a text only at a few points, given here as counts of pages.
        # Besides the text's end, they are where this sequence resumed, where it parted from a text
        # that it could not resume, and the end of its prompt.
        self._resumed_at = self._parted_at = 0
        self._prompt_end = (prompt_length - _PROMPT_TAIL) // size

    @property
    def pages(self) -> Sequence[int]:
        return self._table.pages

    @property
    def window_pages(self) -> Sequence[int]:
        return self._windows.pages if self._windows else ()

    def room(self, known: int) -> int:
        """How many entries could follow `known` committed ones, or below 0 if those do not fit."""
        room = self._table.capacity - known
        if self._windows:
            room = min(room, self._windows.capacity - self._windows.needed(known))
        if self._states and not self._states.can_reach(known):
            return -1
        return room

    def node_room(self, known: int) -> int:
        """Like `room`, but each node also needs a log row in a recurrent model."""
        room = self.room(known)
        return min(room, self._states.node_capacity) if self._states else room

    def reserve(self, known: int, nodes: int = 0) -> None:
        """Holds just the memory for `known` committed entries and `nodes`, which must have room.

        Windows are reserved only up to one prefill chunk ahead.
        """
        self._table.resize(known + nodes)
        if self._windows:
            self._windows.resize(self._windows.needed(known) + nodes)
        if self._states:
            self._states.resize(known, nodes)

    def clear(self) -> None:
        self.length = 0
        self._table.resize(0)
        for group in self._groups:
            group.clear()

    def segment(
        self, start: int, tokens: Sequence[int], parents: Sequence[int], num_logits: int
    ) -> Segment:
        state = StatePlan()
        if self._states:
            known = start + len(tokens) - len(parents)
            state = self._states.plan(known, len(parents), self._resume_points)
        return Segment(self.pages, start, tokens, parents, num_logits, self.window_pages, state)

    def end_pass(self, length: int, text: Sequence[int] | None) -> None:
        """Says that the last segment has run, and that `length` committed entries are now cached.

        They join the prefix cache as the start of `text`, unless that is None.
        """
        self.length = length
        self.publish(text)
        if self._states:
            self._states.end_pass(length, self._table.digests, self._resume_points)

    def publish(self, text: Sequence[int] | None) -> None:
        if text is not None:
            self._table.publish(text, self.length)
        if self._windows:
            self._windows.advance(self.length, self._table.digests, self._resume_points)

    def keep(self, model: Network, nodes: Sequence[int], accepted: int) -> None:
        """Keeps only these nodes of the tree, in rising order, and commits the first `accepted`."""
        start = self.length
        if moves := [(start + node, start + at) for at, node in enumerate(nodes) if node != at]:
            model.move(self.pages, moves, self.window_pages)
        if self._states:
            self._states.keep(nodes, accepted)
        self.length += accepted
        self.reserve(self.length, len(nodes) - accepted)

    def reuse(self, text: Sequence[int], end: int) -> None:
        """Skips as much of `text[:end]` as the prefix cache has in every group."""
        size = self._page_size
        if self._groups:
            digests = self._table.match(text, end)
            counts = range(len(digests), self.length // size, -1)
            if not counts:
                return
            resumable = (n for n in counts if all(g.can_resume(digests, n) for g in self._groups))
            self._parted_at = len(digests)
            if not (count := next(resumable, 0)):
                return
            for group in self._groups:
                group.resume(digests, count)
            self._resumed_at, end = count, count * size
        self.length = max(self.length, self._table.reuse(text, end))

    @property
    def _resume_points(self) -> tuple[int, int, int]:
        return self._resumed_at, self._parted_at, self._prompt_end
