"""Simulated timings for the shipped planner.

A tiny model's pass is all overhead, so by the real clock drafting with one never pays, and what
little is drafted differs from run to run. Here the planner is told that it has a machine with cheap
rows and a cheap draft model. All its decisions are still its own. Nor does a grammar's mask ever
come too late for a draft.
"""

from contextlib import contextmanager
from unittest import mock

from foredraft._core.costs import CostEstimator
from foredraft._drafters import draft_model
from foredraft._drafters.ssd import speculator
from foredraft._drafters.ssd.client import SsdDrafter
from foredraft._drafters.ssd.link import ProcessLink, SocketLink
from foredraft._drafters.ssd.window import DraftWindow
from foredraft._engine import loop
from foredraft._engine.planner import AdaptivePlanner
from foredraft._runtime import build, ssd
from foredraft._text.grammar.matcher import WaitBudget

_REAL_SECONDS = 0.03  # What a simulated second stands for.
_WINDOW_PASSES, _PASS_ROWS = 4, 24  # More would only make tests slower.


def _target_seconds(shape):
    return 1 + 0.001 * shape.rows


class _Planner(AdaptivePlanner):
    def observe_pass(self, shape, seconds):
        self._last_seconds = _target_seconds(shape)
        super().observe_pass(shape, self._last_seconds)

    def observe_round(self, lengths, tokens, seconds):
        super().observe_round(lengths, tokens, self._last_seconds)


class _CountedWindow(DraftWindow):
    """A worker's clock moves only by the cost of its passes, and a window holds a few of them."""

    _now = 0.0

    def now(self):
        return self._now

    def open(self, seconds, second):
        self._passes_left = _WINDOW_PASSES
        super().open(_WINDOW_PASSES * self.pass_seconds([], 1)[0], second)

    def rows_to_run(self, gains, states):
        if rows := super().rows_to_run(gains[:_PASS_ROWS] if self._passes_left else [], states):
            self._now += self.pass_seconds(states, rows)[-1]
            self._passes_left -= 1
        return rows

    def observe_overhead(self, seconds, rows):
        pass


class _RealSecondsDrafter(SsdDrafter):
    """A worker behind a socket keeps real time, so it gets the price of a real second."""

    def _send_round(self, batch, prices):
        if isinstance(self.connection.link, SocketLink | ProcessLink):
            prices = prices._replace(second=prices.second / _REAL_SECONDS)
        super()._send_round(batch, prices)


class _AmpleWait(WaitBudget):
    def renew(self, seconds):
        super().renew(600)


@contextmanager
def simulated_timings(draft_cost=0.005):
    """An LLM that is opened within this keeps the simulated timings for good."""

    class DraftCosts(CostEstimator):
        def observe(self, shape, seconds):
            super().observe(shape, draft_cost * _target_seconds(shape))

    with (
        mock.patch.object(build, "AdaptivePlanner", _Planner),
        mock.patch.object(draft_model, "CostEstimator", DraftCosts),
        mock.patch.object(loop, "WaitBudget", _AmpleWait),
        mock.patch.object(speculator, "WaitBudget", _AmpleWait),
        mock.patch.object(speculator, "DraftWindow", _CountedWindow),
        mock.patch.object(ssd, "SsdDrafter", _RealSecondsDrafter),
    ):
        yield
