"""Decides when a model that drafts between the target's passes is worth running.

A pass of the model runs only if the tokens that it should gain exceed the price of its time. A
model that has been wrong too often therefore sits out, and skips prefill too. It could then never
show that it has become right, so a small share of the time is saved up for probing it.
"""

from collections.abc import Mapping, Sequence
from weakref import WeakSet

from foredraft._core.costs import PassShape
from foredraft._core.ema import Ema
from foredraft._core.records import PREFILL_ROWS, Prices
from foredraft._drafters.builder import FrontierNode, pass_gain, worth_a_pass
from foredraft._drafters.row_prices import RowPrices
from foredraft._drafters.sources.base import AnyModelSource, ModelState, finish
from foredraft._types.options import Acceptance

_PROBE_SHARE = 0.015  # The share of the time that goes to probing a model that sits out.
_PROBE_ROUNDS = 6
# Reading a backlog benefits later rounds too, so its cost is spread over this many of them, or over
# those that the answer has left at two tokens a round.
_PAYBACK_ROUNDS = 32
_IDLE_DISCOUNT = 0.97  # In each idle round, the model's past failures count for this much less.


class SitOutRule:
    def __init__(self, model: AnyModelSource, agreement: Ema, rule: Acceptance) -> None:
        self.model = model
        self._agreement = agreement
        self._rule = rule
        self._savings = 0.0  # In tokens, toward the next probe.
        self._probe_rounds_left = 0
        self._reading: WeakSet[ModelState] = WeakSet()
        self._has_run = False

    def prompts_to_read(self, states: Sequence[ModelState], prices: Prices) -> list[ModelState]:
        """Whose prompts to read in step with the target: all, unless drafting should not pay.

        A prompt that the model has begun is read to its end. The estimates of cost can change
        between chunks, and the model would otherwise draft from the prompt's last tokens alone.
        """
        if not (states := [state for state in states if state.backlog]):
            return []
        prices = prices.after_prefill or prices
        count = prices.sequences
        seconds = self.model.cost.seconds(PassShape(count, 0, 0, count))
        gain = self._first_pass_gain(self._agreement.value, prices)
        pays = gain * count > self._second(prices) * seconds
        if chosen := [state for state in states if pays or state in self._reading]:
            self._reading.update(chosen)
            self._has_run = True
        return chosen

    def choose(
        self, prices: Prices, tokens_left: Mapping[ModelState, float], frontier: list[FrontierNode]
    ) -> list[FrontierNode]:
        """The nodes for the model's next pass, with the backlogs of their sequences trimmed."""
        if not frontier:
            return []
        by_state: dict[ModelState, list[FrontierNode]] = {}
        for node in frontier:
            by_state.setdefault(node.state, []).append(node)
        keys = sum(state.num_entries + state.backlog for state in by_state)
        rows, seconds = len(frontier), self.model.cost.seconds
        fixed = seconds(PassShape(0, keys, 0))
        shape = PassShape(rows, keys, rows * keys / len(by_state), len(by_state))
        per_row = (seconds(shape) - fixed) / rows
        second = self._second(prices)
        # A backlog is read in large passes, where no row is hidden by the wait for memory.
        per_token = second * seconds(PassShape(PREFILL_ROWS, 0, 0)) / PREFILL_ROWS
        pass_price, row_price, nodes = second * fixed, second * per_row, []
        for state, own in by_state.items():
            reading = per_token * state.backlog / min(_PAYBACK_ROUNDS, tokens_left[state] / 2)
            if paying := worth_a_pass(own, reading, row_price):
                nodes += paying
                pass_price += reading
        chosen = worth_a_pass(nodes, pass_price, row_price)
        if chosen and not (self._has_run or self.model.waits_once):
            # Until its first pass the model looks free, so it would read every sequence's backlog.
            # A GPU reads those quickly, and a pass for one sequence alone would cost it a wait.
            chosen, self._has_run = chosen[:1], True
        for node in chosen:
            node.state.trim_backlog()
        return chosen

    def _first_pass_gain(self, agreement: float, prices: Prices) -> float:
        rows = RowPrices(prices.rows, self._rule)
        return pass_gain(agreement, rows.break_even(0, agreement, prices.sequences), rows)

    def _second(self, prices: Prices) -> float:
        """The price of a second, shared between the levels that one pass is expected to add."""
        levels = range(self.model.levels_per_pass)
        return prices.second / sum(self._agreement.value**level for level in levels)

    def count_tokens(self, tokens: int) -> None:
        """Counts newly generated tokens toward the next probe."""
        self._savings += _PROBE_SHARE * tokens

    def probe(self, states: Sequence[ModelState], prices: Prices) -> None:
        """If the model sat this round out and enough is saved, runs it for one sequence."""
        sat_out = states and all(state.needs_pass(()) for state in states)
        # A probe is useless while rows cost so much that even a good model would sit out.
        if not sat_out or self._first_pass_gain(self.model.prior_agreement, prices) <= 0:
            self._savings = 0
            return
        self._agreement.discount(_IDLE_DISCOUNT)
        state, seconds = min(states, key=lambda each: each.backlog), self.model.cost.seconds
        keys = state.num_entries + state.backlog
        catching_up = seconds(PassShape(state.backlog, keys, state.backlog * keys))
        probing = _PROBE_ROUNDS * seconds(PassShape(1, keys, keys))
        if self._savings >= prices.second * (catching_up + probing):
            self._savings, self._probe_rounds_left = 0, _PROBE_ROUNDS
        if self._probe_rounds_left:
            self._probe_rounds_left -= 1
            state.trim_backlog()
            finish(self.model.run({state: [()]}))
