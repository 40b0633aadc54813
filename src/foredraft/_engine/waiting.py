"""The sequences that wait for a place in the batch."""

from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Iterator
from itertools import chain

from foredraft._engine.sequence import SequenceState

_FRONT_PER_GROUP = 4


class WaitingQueue:
    """Only the first few of each group are at the front, where the scheduler looks.

    So a call with thousands of sequences hides no other call, and does not slow each step down or
    queue for thousands of grammar processes.
    """

    def __init__(self) -> None:
        self.front: deque[SequenceState] = deque()
        self._sizes = Counter[object]()  # Of each group's part of the front.
        self._backlogs: dict[object, OrderedDict[SequenceState, None]] = {}

    def __len__(self) -> int:
        # Other threads ask for the length, and the list is a copy that cannot change under them.
        return len(self.front) + sum(map(len, list(self._backlogs.values())))

    def __iter__(self) -> Iterator[SequenceState]:
        return chain(self.front, *self._backlogs.values())

    def extend(self, sequences: Iterable[SequenceState]) -> None:
        for sequence in sequences:
            self._backlogs.setdefault(sequence.group, OrderedDict())[sequence] = None
            self._refill(sequence.group)

    def put_first(self, sequence: SequenceState) -> None:
        if sequence in self.front:
            self.front.remove(sequence)
        else:
            self._sizes[sequence.group] += 1
        self.front.appendleft(sequence)

    def discard(self, sequence: SequenceState) -> None:
        group = sequence.group
        if sequence in self._backlogs.get(group, ()):
            del self._backlogs[group][sequence]
        elif sequence in self.front:
            self.front.remove(sequence)
            self._sizes[group] -= 1
        self._refill(group)

    def _refill(self, group: object) -> None:
        backlog = self._backlogs.get(group)
        while backlog and self._sizes[group] < _FRONT_PER_GROUP:
            self.front.append(backlog.popitem(last=False)[0])
            self._sizes[group] += 1
        if not backlog:
            self._backlogs.pop(group, None)
        if not self._sizes[group]:
            del self._sizes[group]
