"""Counts a job's answers, and tells the user how far it is."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import monotonic, sleep

from foredraft._cli import display, progress_bars
from foredraft._types.errors import ForedraftError
from foredraft._types.results import Completion

_LOG_SECONDS = 60  # Where there is no terminal for a bar, a line is written this often.
_RECORDS_PER_GIL_RELEASE = 8


class Tally:
    def __init__(self, earlier: int) -> None:
        self.answered = self.failed = 0
        self.total: int | None = None  # It is unknown for a pipe, and until a file is counted.
        self._earlier = earlier
        self._tokens = self._cut_off = 0
        self._began = self._logged = monotonic()
        self._show: Callable[[], None] = lambda: None

    def count_in_background(self, entries: Iterator[object]) -> None:
        """The first answer does not wait for the rest of the file to be read."""

        def count() -> None:
            with suppress(ForedraftError):  # The job reports it when it gets that far.
                total = 0
                for total, _ in enumerate(entries, 1):
                    if total % _RECORDS_PER_GIL_RELEASE == 0:
                        sleep(0)  # The engine would otherwise wait milliseconds for the GIL.
                self.total = total
                self._show()

        threading.Thread(target=count, name="foredraft-counting", daemon=True).start()

    @contextmanager
    def shown(self, *, has_bar: bool) -> Iterator[None]:
        self._began = self._logged = monotonic()
        if not has_bar:
            self._show = self._log_now_and_then
            yield
            return
        with progress_bars.bar("Answering", counts=True) as update:
            self._show = lambda: update(self._done, self.total, self._time_left())
            self._show()
            yield

    def add_answer(self, completions: Sequence[Completion]) -> None:
        self.answered += 1
        self._tokens += sum(len(each.token_ids) for each in completions)
        self._cut_off += any(each.finish_reason == "length" for each in completions)
        self._show()

    def add_failure(self) -> None:
        self.failed += 1
        self._show()

    def closing_count(self) -> str:
        parts = [f"Answered {self._earlier + self.answered}{self._of_total}"]
        if self._earlier:
            parts[0] += f" ({self._earlier} earlier, {self.answered} now)"
        if self.failed:
            parts.append(f"{self.failed} failed")
        if self._cut_off:
            parts.append(f"{self._cut_off} cut off at the length limit")
        if self.answered:
            seconds = monotonic() - self._began
            speed = self._tokens / seconds
            tokens = f"{self._tokens} token{'s' * (self._tokens != 1)}"
            parts.append(f"{tokens} in {_duration(seconds)}, {speed:.1f} tokens/s")
        return "; ".join(parts)

    @property
    def _done(self) -> int:
        return self._earlier + self.answered + self.failed

    @property
    def _of_total(self) -> str:
        return "" if self.total is None else f" of {self.total}"

    def _time_left(self) -> str:
        """Answers end in bursts, so the estimate goes by the whole run and not its last seconds."""
        if self.total is None or not self.answered:
            return ""
        seconds_each = (monotonic() - self._began) / self.answered
        return f"about {_duration(max(self.total - self._done, 0) * seconds_each)} left"

    def _log_now_and_then(self) -> None:
        if monotonic() - self._logged >= _LOG_SECONDS:
            self._logged = monotonic()
            parts = [f"{self._done}{self._of_total} done", self._time_left()]
            display.notify(", ".join(filter(None, parts)))


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
