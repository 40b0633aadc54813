"""A worker's drafting for one engine.

In each round the worker first drafts just in time for any sequence whose draft the engine asked
for. It then guesses how the round being verified will end, and drafts ahead for those outcomes.
The next round interrupts whatever is left. Nothing is lost by that: the model's state keeps every
node that was scored under the true outcome.

With the planner's prices, guessing and drafting share the same passes until the window ends, and
drafts are pushed as they grow. With `draft_tokens`, all outcomes are guessed first, and the drafts
are pushed once they are complete.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter

from foredraft._core.records import MAX_BATCH, Draft, Sampling
from foredraft._drafters.builder import FrontierNode, TreeBuilder, grow, worth_a_pass
from foredraft._drafters.draft_model import DraftModel
from foredraft._drafters.sources.base import AnyModelSource, ModelState, SequenceInfo, Work
from foredraft._drafters.sources.cross_tokenizer import CrossTokenizerSource, TokenizerPair
from foredraft._drafters.sources.model import DraftModelSource
from foredraft._drafters.ssd import outcomes, wire
from foredraft._drafters.ssd.ahead import WaitPrices, draft_ahead
from foredraft._drafters.ssd.cache import CacheEntry, SpeculationCache
from foredraft._drafters.ssd.widening import widened
from foredraft._drafters.ssd.window import DraftWindow
from foredraft._drafters.state import TREE_BRANCHES, DraftCursor, DraftState, SourceSet, TreeConfig
from foredraft._drafters.top_k import DEFAULT_TOP_K
from foredraft._text.grammar.matcher import GrammarMatcher, WaitBudget, wait_for_any
from foredraft._text.grammar.pool import GrammarPool

# A draft of a fixed size has no prices, but a node that gains less than this seldom changes it.
_choose_unpriced = partial(worth_a_pass, pass_price=0, row_price=0.1)

# Keeping a node in an entry's draft takes the worker's time too. So the node's chance, times the
# outcome's, must exceed this.
_LEAST_CHANCE = 0.002
_HIGHEST_FLOOR = 0.1  # But a node with this chance is kept after any outcome.
_USUAL_SPEED_UP = 2.5  # It gives the price of a second, if an engine does not send one.
_TOKENS_PER_DRAFT_TOKEN = 4  # The most that are assumed, where the two tokenizers differ.
_MASK_WAIT_SECONDS = 0.02  # For each step. Other sequences and engines wait for that long too.
_MASK_POLL_SECONDS = 0.001


@dataclass(eq=False)
class _WorkerSequence:
    id: int
    state: DraftState
    model: ModelState
    matcher: GrammarMatcher | None  # The engine's own matcher is in another process.
    rates: outcomes.OutcomeRates  # The primary or the backup rates, by who made `draft`.
    draft: Draft = field(default_factory=Draft)  # The one being verified.
    cache: SpeculationCache | None = None

    @property
    def is_prefilling(self) -> bool:
        return self.state.length < self.state.sampling.prompt_length


class Speculator:
    def __init__(
        self,
        model: DraftModel,
        grammars: GrammarPool,
        settings: wire.DraftSettings,
        send: Callable[[wire.ToEngine], None],
        pair: TokenizerPair | None = None,
    ) -> None:
        """`pair` is None if the model has the target's tokenizer."""
        self.pair = pair
        self.sequences: dict[int, _WorkerSequence] = {}
        self.is_awaited = False  # Whether the engine is waiting for this worker's drafts.
        self.primary_rates = outcomes.OutcomeRates()
        self.backup_rates = outcomes.OutcomeRates()
        self._longest_text = model.model.max_context * (_TOKENS_PER_DRAFT_TOKEN if pair else 1)
        self._pools = model.pools
        # All the guessed tokens may come from one node's top-k, which also holds a drafted one.
        top_k = max(DEFAULT_TOP_K, (settings.outcomes or 0) + 1)
        self._model: AnyModelSource = DraftModelSource(model, settings.acceptance, top_k)
        if pair:
            self._model = CrossTokenizerSource(model, pair, top_k, rule=settings.acceptance)
        self._source_sets: dict[bool, SourceSet] = {}  # By whether they follow a prediction alone.
        self._grammars = grammars
        self._window = DraftWindow(self._model)
        self._wait_budget = WaitBudget()
        self._settings = settings
        self._send = send
        self._sizer = outcomes.CacheSizer()
        self._work: Work | None = None
        self._round = self._priced(wire.Round(0, [], 0, []))
        self._received_at = 0.0

    @property
    def is_busy(self) -> bool:
        return self._work is not None

    def step(self) -> None:
        """Works for about one pass of the draft model."""
        self._wait_budget.renew(_MASK_WAIT_SECONDS)
        if self._work and next(self._work, False) is False:
            self._work = None

    def begin(self, round_: wire.Round) -> None:
        """Stops the work for the previous round, and starts on this one."""
        if round_.number <= self._round.number:
            raise wire.WireError("rounds are out of order")
        if len({update.sequence for update in round_.updates}) < len(round_.updates):
            raise wire.WireError("a round names a sequence twice")
        self._stop_work()
        self._round, self._received_at = self._priced(round_), perf_counter()
        sequences = [self._apply(update) for update in round_.updates]
        budgets = {
            sequence: update.budget
            for sequence, update in zip(sequences, round_.updates, strict=True)
            if update.draft is None
        }
        self.is_awaited = bool(budgets)
        self._work = self._serve(sequences, budgets)

    def release(self, sequence_id: int) -> None:
        if sequence := self.sequences.pop(sequence_id, None):
            sequence.state.free()
            if sequence.matcher:
                sequence.matcher.close()

    def close(self) -> None:
        self._stop_work()
        for sequence_id in list(self.sequences):
            self.release(sequence_id)

    def _stop_work(self) -> None:
        if self._work:
            self._work.close()
        self._work = None

    def _priced(self, round_: wire.Round) -> wire.PricedRound:
        """Fills in what an engine of version 1 does not send."""
        if isinstance(round_, wire.PricedRound):
            return round_
        number, updates, window = round_.number, round_.updates, round_.window
        second = _USUAL_SPEED_UP * len(updates) / max(window, 1e-6) if window else 0.0
        longest = self._settings.draft_tokens
        return wire.PricedRound(number, updates, window, round_.row_prices, second, 0, longest)

    @property
    def _is_planned(self) -> bool:
        """Rows have negative prices only where the engine has fixed the drafts' size."""
        return min(self._round.row_prices, default=-1) >= 0

    def _apply(self, update: wire.Update) -> _WorkerSequence:
        sequence, settings = self.sequences.get(update.sequence), self._settings
        sampling = sequence.state.sampling if sequence else update.sampling
        if sampling is None or (sequence and update.sampling):
            raise wire.WireError("a sequence's settings must come with its first update alone")
        wire.check_tokens(update.tokens, sampling.vocabulary)
        received = update.draft or wire.WireDraft()
        longest = self._round.longest_draft
        draft = received.checked(sampling.vocabulary, longest, settings.acceptance)
        # One token past the model's context is enough to mark a sequence as too long.
        length = sequence.state.length if sequence else 0
        tokens = update.tokens[: self._longest_text + 1 - length]
        if sequence:
            was_guessed = self._learn(sequence, tuple(update.tokens))
            is_primary = was_guessed and received.is_from_worker is not False
            sequence.rates = self.primary_rates if is_primary else self.backup_rates
            sequence.state.commit(tokens, self._plain_config)
        else:
            sequence = self._add_sequence(update.sequence, tokens, sampling)
        if sequence.matcher:
            sequence.matcher.commit(tokens[max(sampling.prompt_length - length, 0) :])
            sequence.matcher.poll()
        sequence.draft, sequence.cache = draft, None
        return sequence

    def _add_sequence(self, id_: int, tokens: list[int], sampling: Sampling) -> _WorkerSequence:
        if len(self.sequences) >= MAX_BATCH:
            raise wire.WireError(f"an engine may have {MAX_BATCH} sequences at once")
        prediction = self._round.predictions.get(id_, [])
        wire.check_tokens(prediction, sampling.vocabulary)
        matcher = None
        if sampling.grammar and not self.pair:  # The worker's masks are by its own tokenizer.
            # The grammar may be slow, or name a token that the draft model's tokenizer lacks. Its
            # masks are then empty, and so are this one sequence's drafts.
            matcher = GrammarMatcher(self._grammars, sampling.grammar)
            matcher.wait_budget = self._wait_budget
        info = SequenceInfo(sampling, matcher.allowed if matcher else None, prediction)
        state = DraftState(self._sources(has_prediction=bool(prediction)), tokens, info)
        assert state.model
        self.sequences[id_] = _WorkerSequence(id_, state, state.model, matcher, self.backup_rates)
        return self.sequences[id_]

    def _sources(self, *, has_prediction: bool) -> SourceSet:
        """A request that brings a prediction wants it used, even if lookup is not."""
        settings = self._settings
        predicts = has_prediction and not settings.lookup and settings.acceptance != "ratio"
        if predicts not in self._source_sets:
            remembers = self._round.remembers and self._pools.pages.keeps_prefixes
            self._source_sets[predicts] = SourceSet(
                self._model, model_free=settings.lookup, remembers=remembers, predicts=predicts
            )
        return self._source_sets[predicts]

    def _learn(self, sequence: _WorkerSequence, outcome: wire.Outcome) -> bool:
        """Updates the rates, and returns whether the outcome was among the guesses."""
        if not sequence.cache:
            return False
        for end in sequence.cache.ends:
            if end.path == outcome[:-1] and end.bonuses:
                sequence.rates.observe(end, outcome[-1])
        return outcome in sequence.cache.entries

    def _serve(self, sequences: list[_WorkerSequence], budgets: dict[_WorkerSequence, int]) -> Work:
        size = self._cache_size(sequences)
        if budgets:
            with self._span("draft just in time", len(budgets)):
                yield from self._draft_just_in_time(budgets, size)
        # A pass with prefill in it takes longer than the window says.
        has_prefill = not all(update.budget for update in self._round.updates)
        self._window.open(0 if has_prefill else self._round.window, self._round.second_price)
        yield from self._await_any_mask(sequences)
        if self._is_planned:
            yield from self._fill_planned(sequences, size)
        else:
            yield from self._fill_fixed(sequences, size)

    def _cache_size(self, sequences: list[_WorkerSequence]) -> int:
        """The outcomes for each sequence, where they are all guessed before any is drafted for."""
        count = max(1, len(sequences))
        if self._settings.outcomes or not self._is_planned:
            return self._settings.outcomes or self._sizer.size(count)
        rows = self._window.cheap_rows([sequence.model for sequence in sequences])
        return min(max(rows // count, self._sizer.FEWEST), self._sizer.MOST)

    def _fill_fixed(self, sequences: list[_WorkerSequence], size: int) -> Work:
        began, finished = perf_counter(), False
        caches = self._new_caches(sequences, size)
        yield from self._guess_outcomes(sequences, size)
        self._send_caches(sequences, lambda entry: False)
        if not (builders := [entry.builder for each in caches for entry in each.entries.values()]):
            return
        try:
            with self._span("draft ahead", len(builders)):
                yield
                yield from grow(self._model, builders, _choose_unpriced)
            finished = True
            for entry in (entry for each in caches for entry in each.entries.values()):
                entry.is_sent = False
            self._send_caches(sequences, lambda entry: True)
        finally:
            self._sizer.observe(perf_counter() - began, self._round.window, finished=finished)

    def _fill_planned(self, sequences: list[_WorkerSequence], size: int) -> Work:
        prices, settings = self._wait_prices(sequences), self._settings
        caches = self._new_caches(sequences, size)
        if settings.outcomes or settings.fan_out != "adaptive":
            yield from self._guess_outcomes(sequences, size)
            yield
        else:
            yield from self._score([each for each in sequences if each.is_prefilling])
            for cache in caches:
                cache.guess()
                cache.open_likeliest(self._sizer.FEWEST)

        def is_ready(entry: CacheEntry) -> bool:
            return not prices.choose(entry.frontier, self._round.round_trip)

        def push() -> None:
            self._send_caches([each for each in sequences if each.cache in unsent], is_ready)
            unsent.clear()

        def on_change(changed: Iterable[SpeculationCache]) -> None:
            unsent.update(changed)
            # Under the ratio rule a drawn token must be sent whatever is drawn after it.
            if not self._window.is_early or settings.acceptance == "ratio":
                push()

        unsent: set[SpeculationCache] = set()
        self._send_caches(sequences, is_ready)  # It also shows that the worker has caught up.
        with self._span("draft ahead", len(caches)):
            yield from draft_ahead(self._model, self._pools, self._window, caches, on_change)
        push()

    def _await_any_mask(self, sequences: list[_WorkerSequence]) -> Work:
        """If every sequence lacks its next mask, there is nothing to guess from until one comes."""
        while live := [each.matcher for each in sequences if each.id in self.sequences]:
            if any(not matcher or matcher.poll() for matcher in live):
                return
            wait_for_any(filter(None, live), _MASK_POLL_SECONDS)
            yield

    def _draft_just_in_time(self, budgets: dict[_WorkerSequence, int], size: int) -> Work:
        builders = [
            self._builder(sequence, budget, self._config(size, sequence.rates), ())
            for sequence, budget in budgets.items()
        ]
        prices = self._wait_prices(list(budgets))

        def choose(frontier: list[FrontierNode]) -> list[FrontierNode]:
            if not self._is_planned:
                return _choose_unpriced(frontier)
            # The engine has decided that a draft is worth a wait, so a root is run in any case.
            return [node for node in frontier if not node.path] or prices.choose(frontier)

        yield from grow(self._model, builders, choose)
        for sequence, builder in zip(budgets, builders, strict=True):
            sequence.draft = self._draft_of(builder, sequence, (), budgets[sequence])
        drafts = [wire.WireDraft.of(sequence.draft) for sequence in budgets]
        self._send(wire.Drafts(self._round.number, drafts, perf_counter() - self._received_at))
        self.is_awaited = False

    def _wait_prices(self, sequences: list[_WorkerSequence]) -> WaitPrices:
        states = [sequence.model for sequence in sequences]
        return WaitPrices(self._window, self._pools, states, self._round.second_price)

    def _new_caches(self, sequences: list[_WorkerSequence], size: int) -> list[SpeculationCache]:
        price = self._wait_prices(sequences).one_pass
        config = self._config(size, self.primary_rates)
        for each in sequences:
            if not each.is_prefilling and each.id in self.sequences:
                new_builder = partial(self._builder, each, self._round.longest_draft, config)
                each.cache = SpeculationCache(each.state, each.draft, config, new_builder, price)
        return [each.cache for each in sequences if each.cache]

    def _score(self, sequences: list[_WorkerSequence]) -> Work:
        """Runs each draft's root and nodes. With another tokenizer that can take several runs."""
        paths = {each.model: each.cache.paths if each.cache else [()] for each in sequences}
        while paths := {
            state: left
            for state, some in paths.items()
            if (left := list(filter(state.needs_pass, some)))
        }:
            before = {state: state.num_entries for state in paths}
            yield from self._model.run(paths)
            paths = {state: paths[state] for state in paths if state.num_entries != before[state]}

    def _guess_outcomes(self, sequences: list[_WorkerSequence], size: int) -> Work:
        """Opens `size` entries in each cache, as the fan-out shares them between the nodes."""
        with self._span("guess outcomes", len(sequences)):
            yield from self._score(sequences)
            for sequence in sequences:
                if not (cache := sequence.cache) or not sequence.model.is_live:
                    continue
                cache.find_ends()
                counts = outcomes.fan_outs(self._settings.fan_out, size, cache.ends, sequence.rates)
                for end, count in zip(cache.ends, counts, strict=True):
                    for bonus, share in list(end.bonuses.items())[:count]:
                        cache.open((*end.path, bonus), end.chance * share)

    def _builder(
        self,
        sequence: _WorkerSequence,
        budget: int,
        config: TreeConfig,
        outcome: wire.Outcome,
        chance: float = 1.0,
    ) -> TreeBuilder:
        """The draft follows `outcome`, which has this chance, or else the committed tokens."""
        if sequence.state.length > self._longest_text or not sequence.model.is_live:
            budget = 0
        root, prices = DraftCursor(sequence.state, outcome), self._round.row_prices
        if outcome and self._is_planned:
            least = _LEAST_CHANCE / max(chance, _LEAST_CHANCE / _HIGHEST_FLOOR)
            prices = [max(price, least) for price in prices]
        return TreeBuilder([root], [budget], prices, config)

    def _draft_of(
        self, builder: TreeBuilder, sequence: _WorkerSequence, outcome: wire.Outcome, budget: int
    ) -> Draft:
        [draft] = builder.drafts
        if self._is_planned and self._settings.shape != "chain":
            return widened(draft, sequence.state, outcome, self._round.row_prices[:budget])
        return draft

    @property
    def _plain_config(self) -> TreeConfig:
        """With prices, a second choice gets a row only where it pays, so `auto` allows trees."""
        settings, longest = self._settings, self._round.longest_draft
        is_tree = settings.shape == "tree" or (settings.shape == "auto" and self._is_planned)
        depth = longest if longest > settings.draft_tokens else settings.depth
        return TreeConfig(settings.acceptance, TREE_BRANCHES if is_tree else 1, depth)

    def _config(self, size: int, rates: outcomes.OutcomeRates) -> TreeConfig:
        """Adds Saguaro sampling, if the engine asked for it."""
        settings = self._settings
        if settings.downweight == 1:
            return self._plain_config
        fan_outs = outcomes.planned_fan_outs(settings.fan_out, size, settings.depth, rates)
        return replace(self._plain_config, downweight=settings.downweight, fan_outs=fan_outs)

    def _send_caches(
        self, sequences: Sequence[_WorkerSequence], is_ready: Callable[[CacheEntry], bool]
    ) -> None:
        longest = self._round.longest_draft
        for sequence in sequences:
            entries = sequence.cache.entries if sequence.cache else {}
            for outcome, entry in entries.items():
                if not entry.is_sent:
                    entry.is_sent, entry.sent = True, None
                    if is_ready(entry):
                        draft = self._draft_of(entry.builder, sequence, outcome, longest)
                        entry.sent = wire.WireDraft.of(draft)
            drafts = [(outcome, entry.sent) for outcome, entry in entries.items()]
            self._send(wire.Speculations(self._round.number, sequence.id, drafts))

    @contextmanager
    def _span(self, name: str, rows: int) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        except GeneratorExit:
            name += " (interrupted)"
            raise
        finally:
            if self._settings.trace:
                number, end = self._round.number, perf_counter()
                self._send(wire.Span(number, self._received_at, name, start, end, rows))
