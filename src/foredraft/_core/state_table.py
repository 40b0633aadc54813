"""One sequence's slots and log rows in the recurrent layers. StatePlan describes both."""

from collections.abc import Collection, Sequence

from foredraft._core.cache_groups import SLOTS_PER_SEQUENCE, TOKENS_PER_STATE, CacheGroups
from foredraft._core.pages import PagePool
from foredraft._core.records import NO_PAGE, StatePlan

_FEWEST_IDLE_SLOTS = 4  # One sequence leaves up to this many snapshots.


class StatePools:
    """The allocators of one model's state slots and log rows."""

    def __init__(self, groups: CacheGroups, prefix_cache_tokens: int) -> None:
        idle = _FEWEST_IDLE_SLOTS + prefix_cache_tokens // TOKENS_PER_STATE
        self.slots = PagePool(groups.state_slots, 1, idle if prefix_cache_tokens else 0)
        self.log_rows = PagePool(groups.log_rows, 1)
        self.holders: set[StateTable] = set()  # These sequences hold at least one slot.

    def admits(self, table: "StateTable") -> bool:
        """Whether `table` may hold slots. With too many holders, all would wait for a free slot."""
        most = self.slots.page_count // SLOTS_PER_SEQUENCE
        return table in self.holders or len(self.holders) < most


class StateTable:
    """The sequence's entries are, in order: those in its state, accepted nodes, and tree nodes.

    The next pass steps the state over the accepted nodes, which frees their log rows.

    A state cannot be taken back to an earlier token. So the prefix cache keeps whole states, called
    snapshots, under the digests of the pages at whose ends they were saved. A slot is never changed
    once written, so a snapshot is shared without a copy.
    """

    def __init__(self, pools: StatePools, page_size: int) -> None:
        self._pools = pools
        self._slots, self._log_rows = pools.slots, pools.log_rows
        self._page_size = page_size
        self._source, self._length = NO_PAGE, 0
        self._accepted: list[int] = []
        self._nodes: list[int] = []
        self._resumed_from = NO_PAGE  # This snapshot stays held, so that it cannot be evicted.
        self._target = NO_PAGE  # The slot for the state that the next pass ends with.
        self._snapshots: dict[int, int] = {}  # The other slots that it writes, by length.
        self._latest: bytes | None = None  # The snapshot that the next one replaces.

    @property
    def node_capacity(self) -> int:
        return len(self._nodes) + self._log_rows.free_pages

    def can_reach(self, length: int) -> bool:
        has_slot = length <= self._length or self._target != NO_PAGE or self._slots.free_pages > 0
        return has_slot and self._pools.admits(self)

    def resize(self, length: int, nodes: int) -> None:
        grows = length > self._length + len(self._accepted) or nodes > len(self._nodes)
        if grows and length > self._length and self._target == NO_PAGE:
            self._pools.holders.add(self)
            self._target = self._slots.allocate()
        while len(self._nodes) < nodes:
            self._nodes.append(self._log_rows.allocate())
        while len(self._nodes) > nodes:
            self._log_rows.free(self._nodes.pop())

    def clear(self) -> None:
        self._free_snapshots()
        self._pools.holders.discard(self)
        for slot in (self._resumed_from, self._source, self._target):
            if slot != NO_PAGE:
                self._slots.free(slot)
        for row in self._accepted + self._nodes:
            self._log_rows.free(row)
        self._resumed_from = self._source = self._target = NO_PAGE
        self._length, self._latest = 0, None
        self._accepted, self._nodes = [], []

    def plan(self, length: int, nodes: int, keep: Collection[int]) -> StatePlan:
        """For a pass up to `length` committed entries, and then a tree of `nodes`.

        While there are free slots, it takes a snapshot at each page count in `keep`, and one at the
        end of the last full page.
        """
        self._free_snapshots()
        size = self._page_size
        for count in {*keep, length // size} if self._slots.keeps_prefixes else ():
            if self._length < count * size < length and self._slots.free_pages:
                self._snapshots[count * size] = self._slots.allocate()
        saves = sorted(self._snapshots.items())
        if length > self._length:
            saves.append((length, self._target))
        return StatePlan(self._source, self._length, self._accepted + self._nodes[:nodes], saves)

    def end_pass(self, length: int, digests: Sequence[bytes], keep: Collection[int]) -> None:
        """Says that the pass last planned has run."""
        if length <= self._length:
            return
        saves = [*sorted(self._snapshots.items()), (length, self._target)]
        if self._source != NO_PAGE:
            self._slots.free(self._source)
        for row in self._accepted:
            self._log_rows.free(row)
        self._source, self._length, self._target, self._accepted = self._target, length, NO_PAGE, []
        for end, slot in saves:
            count, rest = divmod(end, self._page_size)
            if not rest and count <= len(digests):
                self._publish(slot, digests[count - 1], is_kept=count in keep)
        self._free_snapshots()

    def keep(self, nodes: Sequence[int], accepted: int) -> None:
        """Keeps only these nodes, of which the first `accepted` become committed entries."""
        rows = [self._nodes[node] for node in nodes]
        for row in set(self._nodes).difference(rows):
            self._log_rows.free(row)
        self._accepted += rows[:accepted]
        self._nodes = rows[accepted:]

    def can_resume(self, digests: Sequence[bytes], count: int) -> bool:
        return self._slots.has(digests[count - 1]) and self._pools.admits(self)

    def resume(self, digests: Sequence[bytes], count: int) -> None:
        shared = self._slots.share(digests[count - 1])
        self.clear()
        self._pools.holders.add(self)
        self._source, self._length = shared, count * self._page_size
        self._resumed_from = self._slots.share(digests[count - 1])

    def _publish(self, slot: int, digest: bytes, *, is_kept: bool) -> None:
        is_new = not self._slots.has(digest)
        self._slots.publish(slot, digest)
        if is_new and not is_kept:
            if self._latest:
                self._slots.evict(self._latest)
            self._latest = digest

    def _free_snapshots(self) -> None:
        for _, slot in sorted(self._snapshots.items()):
            self._slots.free(slot)
        self._snapshots = {}
