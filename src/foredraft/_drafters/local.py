"""Drafts in the engine's own process, between the target's passes."""

from collections.abc import Iterable, Sequence

from foredraft._core.interfaces import Drafter, Logits
from foredraft._core.records import Draft, DraftRequest, Prices, Verification
from foredraft._drafters.builder import FrontierNode, TreeBuilder, grow
from foredraft._drafters.rollout_plan import RolloutPlanner
from foredraft._drafters.sit_out import SitOutRule
from foredraft._drafters.sources.base import ModelState, RankedPath, SequenceInfo, finish
from foredraft._drafters.sources.model import RolloutSource
from foredraft._drafters.state import DraftCursor, DraftState, SourceSet, TreeConfig


class LocalDrafter(Drafter):
    def __init__(self, sources: SourceSet, config: TreeConfig) -> None:
        self.sources = sources
        self._config = config
        model = sources.model
        self._sit_out = SitOutRule(model, sources.agreement, config.rule) if model else None
        self._states: dict[int, DraftState] = {}

    def propose(self, requests: Sequence[DraftRequest], prices: Prices) -> list[Draft]:
        states = [self._update(request) for request in requests]
        budgets = [request.budget for request in requests]
        builders = self._builders(states, budgets, prices)
        if self._sit_out:
            self._run_model(
                self._sit_out, list(zip(states, requests, strict=True)), builders, prices
            )
        return [draft for builder in builders for draft in builder.drafts]

    def observe(self, verifications: Sequence[Verification], logits: Logits) -> None:
        observed = [(self._states[each.sequence_id], each) for each in verifications]
        self.sources.observe(observed, logits)

    def release(self, sequence_id: int) -> None:
        if state := self._states.get(sequence_id):
            state.free()
            del self._states[sequence_id]

    def close(self) -> None:
        self._states.clear()

    def _update(self, request: DraftRequest) -> DraftState:
        if state := self._states.get(request.sequence_id):
            new_tokens = request.tokens[state.length :]
            if self._sit_out and request.budget:
                self._sit_out.count_tokens(len(new_tokens))
            state.commit(new_tokens, self._config)
        else:
            # A prediction may be an earlier answer with the same seed. The ratio rule would then
            # test the draft with the very random numbers that produced it, which is not exact.
            prediction = () if self._config.rule == "ratio" else request.prediction
            info = SequenceInfo(request.sampling, request.mask_after, prediction, request.cache)
            state = DraftState(self.sources, request.tokens, info)
            self._states[request.sequence_id] = state
        return state

    def _run_model(
        self,
        sit_out: SitOutRule,
        batch: list[tuple[DraftState, DraftRequest]],
        builders: list[TreeBuilder],
        prices: Prices,
    ) -> None:
        model = sit_out.model
        prefilling = (state for state, request in batch if not request.budget)
        in_prompt = (each for each in prefilling if each.length <= each.sampling.prompt_length)
        reading = sit_out.prompts_to_read(_live_models(in_prompt), prices)
        budgets = {state.model: each.budget for state, each in batch if state.model and each.budget}
        left = {state.model: request.tokens_left for state, request in batch if state.model}
        stepwise = set(budgets)  # These wait for each pass before they choose the next one's nodes.

        def choose(frontier: list[FrontierNode]) -> list[FrontierNode]:
            return sit_out.choose(
                prices, left, [each for each in frontier if each.state in stepwise]
            )

        if isinstance(model, RolloutSource) and model.waits_once:
            first = choose([node for builder in builders for node in builder.frontier()])
            ranked = {state: budgets[state] for state in budgets if model.drafts_by_rank(state)}
            stepwise -= ranked.keys()
            planner = RolloutPlanner(self.sources.rates_by_rank, prices, self._config, model.cost)
            plan = planner.plan(first, ranked, model.model.logit_rows - 1)
            model.roll_out({state: [RankedPath(())] for state in reading} | plan)
            for builder in builders if plan else ():
                builder.select()
        elif reading:
            finish(model.run({state: [()] for state in reading}))
        if stepwise:
            finish(grow(model, builders, choose))
        if budgets:
            sit_out.probe(_live_models(state for state, _ in batch), prices)

    def _builders(
        self, states: list[DraftState], budgets: list[int], prices: Prices
    ) -> list[TreeBuilder]:
        roots = [DraftCursor(state) for state in states]
        if self._config.rule != "ratio":
            return [TreeBuilder(roots, budgets, prices.rows, self._config)]
        # Rejection sampling is exact only if a token's inclusion does not depend on which token
        # was drawn. So under this rule sequences may not compete for rows.
        return [
            TreeBuilder([root], [budget], prices.share, self._config)
            for root, budget in zip(roots, budgets, strict=True)
        ]


def _live_models(states: Iterable[DraftState]) -> list[ModelState]:
    return [state.model for state in states if state.model and state.model.is_live]
