"""Spends a worker's time: while the verifier runs, and while it waits.

The window is the time until the engine reads the next outcome. A pass of n rows takes T(n) seconds,
and its n best rows are expected to gain G(n) tokens. The worker runs the n that maximises

    G(n) - rate * T(n) - second * (the part of T(n) after the deadline)

`second` is the planner's price of the engine's time, since a pass that ends late delays the next
round's work. `rate` is the price of time within the window: the tokens a second that the work left
at the end of recent windows would have gained. A pass is never smaller than the one with the best
G(n) / T(n). So passes are wide where rows are cheap, and narrow, but more, where they are not.
"""

import math
from collections.abc import Sequence
from time import perf_counter

import numpy as np
from numpy.typing import NDArray

from foredraft._core.costs import PassShape
from foredraft._core.ema import Ema
from foredraft._drafters.sources.base import AnyModelSource, ModelState

MOST_ROWS = 128  # In one pass.
_AIM = 0.98  # The share of the window to fill. Verifications vary in length.
_QUIET_SHARE = 0.6  # The engine is not expected to read anything in this share of the window.


class DraftWindow:
    def __init__(self, model: AnyModelSource) -> None:
        self._model = model
        self._rate = Ema(0.0, weight=0, memory=8)
        # The time that choosing rows and rebuilding drafts add to a pass, for each of its rows.
        self._row_overhead = Ema(0.0, weight=0, memory=16)
        self._seconds = self._deadline = math.inf
        self._second = 0.0
        self._last_rate: float | None = None

    def now(self) -> float:
        return perf_counter()

    def open(self, seconds: float, second: float) -> None:
        """Starts a window. If its length is not known, `seconds` is 0 and it has no deadline."""
        if self._last_rate is not None and self._seconds < math.inf:
            self._rate.add(self._last_rate)
        self._seconds, self._second, self._last_rate = seconds or math.inf, second, None
        self._deadline = self.now() + _AIM * self._seconds

    @property
    def is_early(self) -> bool:
        """Whether drafts that are sent now would be replaced before the engine reads them."""
        return (1 - _QUIET_SHARE) * self._seconds < self._deadline - self.now() < math.inf

    def pass_seconds(self, states: Sequence[ModelState], rows: int) -> NDArray[np.float64]:
        """T(1) to T(rows), for a pass over these sequences."""
        cost, keys = self._model.cost, sum(state.num_entries for state in states)
        context = keys / max(len(states), 1)
        first = cost.seconds(PassShape(1, keys, context))
        further = cost.further_rows(1, rows - 1, context, max(len(states), 1))
        return np.cumsum(np.append(first, further) + self._row_overhead.value)

    def cheap_rows(self, states: Sequence[ModelState]) -> int:
        """The most rows that a pass can have in twice the time of one."""
        seconds = self.pass_seconds(states, MOST_ROWS)
        return int(np.searchsorted(seconds, 2 * seconds[0]))

    def rows_to_run(self, gains: Sequence[float], states: Sequence[ModelState]) -> int:
        """How many of the rows with these gains, best first, the next pass should have."""
        is_first, self._last_rate = self._last_rate is None, 0.0
        if not gains:
            return 0
        tokens, seconds = np.cumsum(gains), self.pass_seconds(states, len(gains))
        self._last_rate = float(np.max(tokens / seconds))
        rate = min(self._rate.value, self._last_rate)
        left = self._deadline - self.now()
        late = np.clip(seconds - left, 0, seconds)
        surplus = tokens - self._second * late
        surplus[surplus <= 0] = -math.inf
        best = int(np.argmax(surplus - rate * seconds))
        if left < seconds[best] + seconds[0]:  # No other pass could use the time that remains.
            best = max(best, int(np.searchsorted(seconds, left)) - 1)
        # Without a first pass, the model would not read the text, nor its cost be measured again.
        return best + 1 if surplus[best] > 0 or is_first else 0

    def observe_overhead(self, seconds: float, rows: int) -> None:
        self._row_overhead.add(seconds / rows)
