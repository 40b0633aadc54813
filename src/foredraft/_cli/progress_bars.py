"""Draws progress on a terminal's standard error. A bar leaves no trace when it ends."""

from collections.abc import Iterator
from contextlib import contextmanager

from foredraft._system.progress import Update


@contextmanager
def bar(description: str, *, counts: bool = False) -> Iterator[Update]:
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False, table_column=Column(ratio=1)),
        progress.BarColumn(30),
        progress.MofNCompleteColumn() if counts else progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
        console=Console(stderr=True, soft_wrap=True),
        refresh_per_second=4,
        redirect_stdout=False,
        transient=True,
    ) as display:
        display.console.show_cursor()  # A command that is killed could not show it again.
        task = display.add_task(description, total=None, note="")
        yield lambda done, total, note: display.update(task, completed=done, total=total, note=note)
