"""One sequence's slots and log rows in the recurrent layers. StatePlan describes both."""

from collections.abc import Collection, Sequence

from foredraft._core.pages import PagePool
from foredraft._core.records import NO_PAGE, StatePlan


class StateTable:
    """The sequence's entries are, in order: those in its state, accepted nodes, and tree nodes.

    The next pass steps the state over the accepted nodes, which frees their log rows.

    A state cannot be taken back to an earlier token. So the prefix cache keeps whole states, called
    snapshots, under the digests of the pages at whose ends they were saved. A slot is never changed
    once written, so a snapshot is shared without a copy.
    """

    def __init__(self, slots: PagePool, log_rows: PagePool, page_size: int) -> None:
        self._slots = slots
        self._log_rows = log_rows
        self._page_size = page_size
        self._source, self._length = NO_PAGE, 0
        self._accepted: list[int] = []
        self._nodes: list[int] = []
        self._target: int | None = None  # The slot for the state that the next pass ends with.
        self._snapshots: dict[int, int] = {}  # The other slots that it writes, by length.
        self._latest: bytes | None = None  # The snapshot that the next one replaces.

    @property
    def node_capacity(self) -> int:
        return len(self._nodes) + self._log_rows.free_pages

    def can_reach(self, length: int) -> bool:
        return length <= self._length or self._target is not None or self._slots.free_pages > 0

    def resize(self, length: int, nodes: int) -> None:
        grows = length > self._length + len(self._accepted) or nodes > len(self._nodes)
        if grows and length > self._length and self._target is None:
            self._target = self._slots.allocate()
        while len(self._nodes) < nodes:
            self._nodes.append(self._log_rows.allocate())
        while len(self._nodes) > nodes:
            self._log_rows.free(self._nodes.pop())

    def clear(self) -> None:
        self._free_snapshots()
        for slot in (self._source, self._target):
            if slot is not None and slot != NO_PAGE:
                self._slots.free(slot)
        for row in self._accepted + self._nodes:
            self._log_rows.free(row)
        self._source, self._length, self._target, self._latest = NO_PAGE, 0, None, None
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
        if self._target is not None and length > self._length:
            saves.append((length, self._target))
        return StatePlan(self._source, self._length, self._accepted + self._nodes[:nodes], saves)

    def end_pass(self, length: int, digests: Sequence[bytes], keep: Collection[int]) -> None:
        """Says that the pass last planned has run."""
        if self._target is None or length <= self._length:
            return
        saves = [*sorted(self._snapshots.items()), (length, self._target)]
        if self._source != NO_PAGE:
            self._slots.free(self._source)
        for row in self._accepted:
            self._log_rows.free(row)
        self._source, self._length, self._target, self._accepted = self._target, length, None, []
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
        return self._slots.has(digests[count - 1])

    def resume(self, digests: Sequence[bytes], count: int) -> None:
        shared = self._slots.share(digests[count - 1])
        self.clear()
        self._source, self._length = shared, count * self._page_size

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
