"""Lets slow work say how far it is. Nothing is shown unless a command has set a display."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TypeVar

_Item = TypeVar("_Item")

# The arguments are the amount done, the total if it is known, and a note to show beside them.
Update = Callable[[float, float | None, str], None]

display: Callable[[str], AbstractContextManager[Update]] | None = None
_update: ContextVar[Update | None] = ContextVar("progress", default=None)


@contextmanager
def task(description: str) -> Iterator[None]:
    if display is None:
        yield
        return
    with display(description) as update:
        token = _update.set(update)
        try:
            yield
        finally:
            _update.reset(token)


def track(items: Iterable[_Item], sizes: Collection[int], note: str) -> Iterator[_Item]:
    """Passes the items on, and advances this thread's task by the size of each."""
    update, done, total = _update.get(), 0, sum(sizes)
    for item, size in zip(items, sizes, strict=True):
        done += size
        if update:
            update(done, total, note)
        yield item
