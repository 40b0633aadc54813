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
from foredraft._engine import loop
from foredraft._engine.planner import AdaptivePlanner
from foredraft._runtime import build
from foredraft._text.grammar.matcher import WaitBudget


def _target_seconds(shape):
    return 1 + 0.001 * shape.rows


class _Planner(AdaptivePlanner):
    def observe_pass(self, shape, seconds):
        self._last_seconds = _target_seconds(shape)
        super().observe_pass(shape, self._last_seconds)

    def observe_round(self, lengths, tokens, seconds):
        super().observe_round(lengths, tokens, self._last_seconds)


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
    ):
        yield
