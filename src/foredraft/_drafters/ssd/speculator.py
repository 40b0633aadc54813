"""A worker's drafting for one engine.

Each round has three phases. The worker first drafts just in time for any sequence whose draft the
engine asked for. It then guesses how the round being verified will end, and finally drafts ahead
for each guessed outcome. The next round interrupts whatever is left. Nothing is lost by that: the
sequence's DraftTree keeps every node that was scored under the true outcome.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from time import perf_counter

from foredraft._core.records import MAX_BATCH, ROOT, Draft, Sampling
from foredraft._drafters.builder import TreeBuilder, grow, worth_a_pass
from foredraft._drafters.draft_model import DEFAULT_TOP_K, DraftModel
from foredraft._drafters.sources.base import SequenceInfo, Work
from foredraft._drafters.sources.model import DraftModelSource, DraftModelState
from foredraft._drafters.ssd import outcomes, wire
from foredraft._drafters.state import TREE_BRANCHES, DraftCursor, DraftState, SourceSet, TreeConfig
from foredraft._text.grammar.matcher import GrammarMatcher, WaitBudget, wait_for_any
from foredraft._text.grammar.pool import GrammarPool
from foredraft._types.options import DraftShape

# The worker's time is free during a verification, but an unlikely node takes a row that another
# outcome could have used.
_choose_nodes = partial(worth_a_pass, pass_price=0, row_price=0.1)

_SPARE_ROW_PRICE = 0.15  # A second choice seldom has a higher chance, so it needs a cheaper row.
_SMALLEST_TREE = 7  # With fewer rows than this, a chain uses them all.
_MASK_WAIT_SECONDS = 0.02  # For each step. Other sequences and engines wait for that long too.
_MASK_POLL_SECONDS = 0.001


def _branches(shape: DraftShape, row_prices: Sequence[float]) -> int:
    """Trees cost the worker more rows, which pays only if the verifier has some to spare."""
    spare = takewhile(lambda price: 0 <= price < _SPARE_ROW_PRICE, row_prices)
    has_spare_rows = len(list(spare)) >= _SMALLEST_TREE
    return TREE_BRANCHES if shape == "tree" or (shape == "auto" and has_spare_rows) else 1


@dataclass(eq=False)
class _WorkerSequence:
    id: int
    state: DraftState
    model: DraftModelState
    matcher: GrammarMatcher | None  # The engine's own matcher is in another process.
    rates: outcomes.OutcomeRates  # The primary or the backup rates, by who made `draft`.
    draft: Draft = field(default_factory=Draft)  # The one being verified.
    ends: list[outcomes.RoundEnd] = field(default_factory=list)
    builders: dict[wire.Outcome, TreeBuilder] = field(default_factory=dict)


class Speculator:
    def __init__(
        self,
        model: DraftModel,
        grammars: GrammarPool,
        settings: wire.DraftSettings,
        send: Callable[[wire.ToEngine], None],
    ) -> None:
        self.sequences: dict[int, _WorkerSequence] = {}
        self.is_awaited = False  # Whether the engine is waiting for this worker's drafts.
        self.primary_rates = outcomes.OutcomeRates()
        self.backup_rates = outcomes.OutcomeRates()
        self._max_context = model.model.max_context
        # All the guessed tokens may come from one node's top-k, which also holds a drafted one.
        top_k = max(DEFAULT_TOP_K, (settings.outcomes or 0) + 1)
        self._model = DraftModelSource(model, settings.acceptance, top_k)
        self._sources = SourceSet(self._model, model_free=settings.lookup)
        self._grammars = grammars
        self._wait_budget = WaitBudget()
        self._settings = settings
        self._send = send
        self._sizer = outcomes.CacheSizer()
        self._work: Work | None = None
        self._round = wire.Round(0, [], 0, [])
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
        self._round, self._received_at = round_, perf_counter()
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

    def _apply(self, update: wire.Update) -> _WorkerSequence:
        sequence, settings = self.sequences.get(update.sequence), self._settings
        sampling = sequence.state.sampling if sequence else update.sampling
        if sampling is None or (sequence and update.sampling):
            raise wire.WireError("a sequence's settings must come with its first update alone")
        wire.check_tokens(update.tokens, sampling.vocabulary)
        received = update.draft or wire.WireDraft()
        draft = received.checked(sampling.vocabulary, settings.draft_tokens, settings.acceptance)
        # One token past the model's context is enough to mark a sequence as too long.
        length = sequence.state.length if sequence else 0
        tokens = update.tokens[: self._max_context + 1 - length]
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
        sequence.draft, sequence.ends, sequence.builders = draft, [], {}
        return sequence

    def _add_sequence(self, id_: int, tokens: list[int], sampling: Sampling) -> _WorkerSequence:
        if len(self.sequences) >= MAX_BATCH:
            raise wire.WireError(f"an engine may have {MAX_BATCH} sequences at once")
        matcher = None
        if sampling.grammar:
            # The grammar may be slow, or name a token that the draft model's tokenizer lacks. Its
            # masks are then empty, and so are this one sequence's drafts.
            matcher = GrammarMatcher(self._grammars, sampling.grammar)
            matcher.wait_budget = self._wait_budget
        info = SequenceInfo(sampling, matcher.allowed if matcher else None)
        state = DraftState(self._sources, tokens, info)
        assert isinstance(state.model, DraftModelState)
        self.sequences[id_] = _WorkerSequence(id_, state, state.model, matcher, self.backup_rates)
        return self.sequences[id_]

    def _learn(self, sequence: _WorkerSequence, outcome: wire.Outcome) -> bool:
        """Updates the rates, and returns whether the outcome was among the guesses."""
        for end in sequence.ends:
            if end.path == outcome[:-1]:
                sequence.rates.observe(end, outcome[-1])
        return outcome in sequence.builders

    def _serve(self, sequences: list[_WorkerSequence], budgets: dict[_WorkerSequence, int]) -> Work:
        size = self._settings.outcomes or self._sizer.size(max(1, len(sequences)))
        if budgets:
            with self._span("draft just in time", len(budgets)):
                yield from self._draft_just_in_time(budgets, size)
        yield from self._await_any_mask(sequences)
        began, finished = perf_counter(), False
        with self._span("guess outcomes", len(sequences)):
            yield from self._guess_outcomes(sequences, size)
        builders = [builder for sequence in sequences for builder in sequence.builders.values()]
        self._send_caches(sequences, finished)
        if not builders:
            return
        try:
            with self._span("draft ahead", len(builders)):
                yield
                yield from grow(self._model, builders, _choose_nodes)
            finished = True
            self._send_caches(sequences, finished)
        finally:
            self._sizer.observe(perf_counter() - began, self._round.window, finished=finished)

    def _await_any_mask(self, sequences: list[_WorkerSequence]) -> Work:
        """If every sequence lacks its next mask, there is nothing to guess from until one comes."""
        while live := [each.matcher for each in sequences if each.id in self.sequences]:
            if any(not matcher or matcher.poll() for matcher in live):
                return
            wait_for_any(filter(None, live), _MASK_POLL_SECONDS)
            yield

    def _draft_just_in_time(self, budgets: dict[_WorkerSequence, int], size: int) -> Work:
        builders = [
            self._builder(sequence, (), budget, self._config(size, sequence.rates))
            for sequence, budget in budgets.items()
        ]
        yield from grow(self._model, builders, _choose_nodes)
        for sequence, builder in zip(budgets, builders, strict=True):
            [sequence.draft] = builder.drafts
        drafts = [wire.WireDraft.of(sequence.draft) for sequence in budgets]
        self._send(wire.Drafts(self._round.number, drafts, perf_counter() - self._received_at))
        self.is_awaited = False

    def _guess_outcomes(self, sequences: list[_WorkerSequence], size: int) -> Work:
        """Scores every node of each draft. After a hit, only the leaves are still unscored."""
        paths = {sequence.model: _paths(sequence.draft) for sequence in sequences}
        yield from self._model.run(paths)
        config, budget = self._config(size, self.primary_rates), self._settings.draft_tokens
        for sequence in sequences:
            nodes = [sequence.model.node(path) for path in paths[sequence.model]]
            is_prefilling = sequence.state.length < sequence.state.sampling.prompt_length
            if is_prefilling or not all(node.is_scored for node in nodes):
                continue
            sequence.ends = outcomes.round_ends(sequence.draft, [n.confidences for n in nodes])
            counts = outcomes.fan_outs(self._settings.fan_out, size, sequence.ends, sequence.rates)
            for end, count in zip(sequence.ends, counts, strict=True):
                for bonus in list(end.bonuses)[:count]:
                    outcome = (*end.path, bonus)
                    sequence.builders[outcome] = self._builder(sequence, outcome, budget, config)

    def _builder(
        self, sequence: _WorkerSequence, outcome: wire.Outcome, budget: int, config: TreeConfig
    ) -> TreeBuilder:
        if sequence.state.length > self._max_context:
            budget = 0
        root = DraftCursor(sequence.state, outcome)
        return TreeBuilder([root], [budget], self._round.row_prices, config)

    @property
    def _plain_config(self) -> TreeConfig:
        settings = self._settings
        branches = _branches(settings.shape, self._round.row_prices)
        return TreeConfig(settings.acceptance, branches, settings.depth)

    def _config(self, size: int, rates: outcomes.OutcomeRates) -> TreeConfig:
        """Adds Saguaro sampling, if the engine asked for it."""
        settings = self._settings
        if settings.downweight == 1:
            return self._plain_config
        fan_outs = outcomes.planned_fan_outs(settings.fan_out, size, settings.depth, rates)
        return replace(self._plain_config, downweight=settings.downweight, fan_outs=fan_outs)

    def _send_caches(self, sequences: list[_WorkerSequence], finished: bool) -> None:
        for sequence in sequences:
            entries = [
                (outcome, wire.WireDraft.of(builder.drafts[0]) if finished else None)
                for outcome, builder in sequence.builders.items()
            ]
            self._send(wire.Speculations(self._round.number, sequence.id, entries))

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


def _paths(draft: Draft) -> list[tuple[int, ...]]:
    """The paths to a draft's root, and then to each of its nodes."""
    return [tuple(draft.path_to(node)) for node in range(ROOT, len(draft.tokens))]
