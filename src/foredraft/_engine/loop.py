"""One step of the engine. Prefill, plain decoding and speculation all take this path."""

from itertools import accumulate
from time import perf_counter

from foredraft._core.costs import Load
from foredraft._core.interfaces import Drafter, Logits, Model
from foredraft._core.pages import PagePool
from foredraft._core.records import ROOT, Draft
from foredraft._core.timeline import Timeline
from foredraft._engine.acceptance import Rule, Trial, Verdict
from foredraft._engine.job import Job, Turn
from foredraft._engine.planner import Planner
from foredraft._engine.scheduler import Scheduler
from foredraft._errors import ForedraftError


class Engine:
    def __init__(
        self,
        model: Model,
        drafter: Drafter,
        rule: Rule,
        planner: Planner,
        timeline: Timeline,
        kept_tokens: int,
    ) -> None:
        self.model = model
        self.drafter = drafter
        self.pool = PagePool(model.page_count, model.page_size, kept_tokens)
        self.scheduler = Scheduler(self.pool, planner.longest_draft, on_evict=drafter.release)
        self._rule = rule
        self._planner = planner
        self._timeline = timeline

    def step(self) -> None:
        began = perf_counter()
        turns = self.scheduler.schedule()
        lengths = [len(job.tokens) for job in self.scheduler.running]
        prefill = [turn.end - turn.job.cached for turn in turns if not turn.job.is_decoding]
        # With nothing to draft yet, the prices tell the drafter what decoding will be like.
        prices = self._planner.prices(lengths, sum(prefill) if len(prefill) < len(turns) else 0)
        drafts = self.drafter.propose([turn.context() for turn in turns], prices)
        drafted = perf_counter()

        segments = [turn.segment(draft) for turn, draft in zip(turns, drafts, strict=True)]
        logits = self.model.run(segments)

        trials: dict[Turn, Trial] = {}
        row_ends = accumulate(segment.wanted for segment in segments)
        for turn, draft, row_end in zip(turns, drafts, row_ends, strict=True):
            root_row = row_end - len(draft.tokens) - 1
            self._score_prompt(turn, logits, root_row)
            turn.job.cached = turn.end
            turn.job.table.publish(turn.job.tokens, turn.end)
            if turn.settles:
                nodes = range(ROOT, len(draft.tokens))
                queries = [turn.query(draft, node, root_row) for node in nodes]
                trials[turn] = Trial(draft, queries, turn.job.random)

        verdicts = self._rule(logits, list(trials.values()))
        for (turn, trial), verdict in zip(trials.items(), verdicts, strict=True):
            if verdict:
                self._commit(turn.job, trial, verdict, logits)
            else:
                self.fail(turn.job, ForedraftError(_NOT_FINITE))

        ended = perf_counter()
        self._planner.observe_pass(Load.of(segments), ended - drafted)
        if not prefill:
            tokens = sum(len(verdict.path) + 1 for verdict in verdicts if verdict)
            self._planner.observe_round(lengths, tokens, ended - began)
        self._record(began, drafted, turns, drafts, verdicts)

    def fail(self, job: Job, error: Exception) -> None:
        self.scheduler.remove(job)
        job.emit(error)

    def _score_prompt(self, turn: Turn, logits: Logits, root_row: int) -> None:
        if positions := turn.unscored_prompt():
            job = turn.job
            picks = [(root_row + at - turn.end, job.tokens[at]) for at in positions]
            job.output.prompt_logprobs += logits.logprobs(picks, job.request.prompt_logprobs or 0)

    def _commit(self, job: Job, trial: Trial, verdict: Verdict, logits: Logits) -> None:
        nodes = [ROOT, *verdict.path]
        run = [*(trial.draft.tokens[node] for node in verdict.path), verdict.bonus]
        logprobs = []
        if job.request.logprobs is not None:
            rows = [trial.queries[node + 1].row for node in nodes]
            logprobs = logits.logprobs(list(zip(rows, run, strict=True)), job.request.logprobs)
        piece = job.output.extend(run, logprobs, trial.draft, nodes[-1] in trial.draft.parents)
        if piece.completion:
            self.scheduler.remove(job)
        else:
            self._keep_branch(job, verdict.path)
            job.tokens += run
        job.emit(piece)

    def _keep_branch(self, job: Job, path: list[int]) -> None:
        """Moves the accepted nodes to their positions. The others are simply written over."""
        start = job.cached
        if moves := [(start + node, start + at) for at, node in enumerate(path) if node != at]:
            self.model.move(job.table.pages, moves)
        job.cached += len(path)
        job.table.resize(job.cached)

    def _record(
        self,
        began: float,
        drafted: float,
        turns: list[Turn],
        drafts: list[Draft],
        verdicts: list[Verdict | None],
    ) -> None:
        hits = [draft.outcome_hit for draft in drafts if draft.outcome_hit is not None]
        name = "verify" if any(turn.budget for turn in turns) else "pass"
        if hits:
            name += " (hit)" if all(hits) else " (miss)"
        self._timeline.add("verifier", "get drafts", began, drafted)
        self._timeline.add(
            "verifier",
            name,
            drafted,
            perf_counter(),
            drafted=[len(draft.tokens) for draft in drafts],
            accepted=[len(verdict.path) for verdict in verdicts if verdict],
            hits=hits,
        )


_NOT_FINITE = "the model's logits are not finite; its weights are damaged or too large in value"
