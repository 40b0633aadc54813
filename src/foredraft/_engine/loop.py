"""One step of the engine. Prefill, plain decoding and speculation all take this path."""

from time import perf_counter

from foredraft._core.cache import CachePools
from foredraft._core.costs import PassShape
from foredraft._core.interfaces import Drafter, Logits, Model
from foredraft._core.limits import CPU_LIMITS, Limits
from foredraft._core.records import ROOT, Draft, Prices, Segment, Verification
from foredraft._core.timeline import Timeline
from foredraft._engine.acceptance import Accepted, Rule, VerifyInput
from foredraft._engine.planner import Planner
from foredraft._engine.scheduler import Scheduler
from foredraft._engine.sequence import ScheduledSequence, SequenceState
from foredraft._engine.step_result import StepLogprobs, StepResult, read_logprobs
from foredraft._text.grammar.matcher import WaitBudget, wait_for_any
from foredraft._types.errors import ClosedError, ForedraftError, OptionError
from foredraft._types.results import TokenLogprob

# A round waits for grammars' masks twice, before and after its pass. Each wait may take this share
# of the time of a pass. The share is small while a sequence without a grammar would wait too.
_WAIT_SHARE_ALONE, _WAIT_SHARE_MIXED = 2.0, 0.25
_SHORTEST_WAIT_SECONDS = 0.001
_STALLED_POLL_SECONDS = 0.002  # While no sequence can run, new requests are seen this often.


class Engine:
    def __init__(
        self,
        model: Model,
        drafter: Drafter,
        rule: Rule,
        planner: Planner,
        timeline: Timeline,
        prefix_cache_tokens: int,
        logit_rows: int,
        limits: Limits = CPU_LIMITS,
    ) -> None:
        self.model = model
        self.drafter = drafter
        self.planner = planner
        self.pools = CachePools(model, prefix_cache_tokens, limits)
        self.scheduler = Scheduler(
            self.pools, planner.longest_draft, logit_rows, on_evict=drafter.release, limits=limits
        )
        self._rule = rule
        self._timeline = timeline
        self._is_halted = False
        self._wait_budget = WaitBudget()
        self._pass_seconds = self._sampling_seconds = 0.0

    def step(self) -> None:
        self._collect_masks()
        if scheduled := self.scheduler.schedule():
            self._execute(scheduled)
        else:
            matchers = (each.matcher for each in self.scheduler.candidates() if each.matcher)
            wait_for_any(matchers, _STALLED_POLL_SECONDS)

    def halt(self) -> None:
        """Interrupts the current pass, and makes every later one fail. Any thread may call it."""
        self._is_halted = True
        self.drafter.halt()
        self.model.halt()

    def fail(self, sequence: SequenceState, error: Exception) -> None:
        self.scheduler.remove(sequence)
        sequence.emit(ClosedError() if self._is_halted else error)

    def _collect_masks(self) -> None:
        """Waits briefly for each grammar's next mask. A sequence without it misses this pass."""
        matchers = {each: each.matcher for each in self.scheduler.candidates() if each.matcher}
        if not matchers:
            return
        self._renew_wait_budget()
        pending = list(matchers.values())
        while pending := [matcher for matcher in pending if not matcher.poll()]:
            if not self._wait_budget.wait(pending):
                break
        for sequence, matcher in matchers.items():
            matcher.wait_budget = self._wait_budget
            if matcher.error:
                self.fail(sequence, matcher.error)

    def _renew_wait_budget(self) -> None:
        is_mixed = not all(sequence.matcher for sequence in self.scheduler.candidates())
        share = _WAIT_SHARE_MIXED if is_mixed else _WAIT_SHARE_ALONE
        self._wait_budget.renew(max(share * self._pass_seconds, _SHORTEST_WAIT_SECONDS))

    def _execute(self, scheduled: list[ScheduledSequence]) -> None:
        began = perf_counter()
        decoding = [each.end for each in scheduled if each.sequence.is_decoding]
        prices = self._prices(scheduled, decoding)
        try:
            drafts = self.drafter.propose([each.draft_request() for each in scheduled], prices)
            drafted = perf_counter()
            segments = [each.segment(draft) for each, draft in zip(scheduled, drafts, strict=True)]
            logits = self.model.run(segments)
            ran = perf_counter()
            # On a GPU, `run` only queues the pass, whose time shows when its tokens are awaited.
            self._pass_seconds = max(ran - drafted, self._sampling_seconds)
            self._renew_wait_budget()
            results, verifications = self._verify(scheduled, drafts, segments, logits)
            logprobs = read_logprobs(scheduled, results, logits)
            # This comes last, so that no wait in this round covers the work that it queues.
            self.drafter.observe(verifications, logits)
        except Exception as error:
            self._retry_individually(scheduled, error)
            return
        verified = perf_counter()
        for each, result, own_logprobs in zip(scheduled, results, logprobs, strict=True):
            try:
                self._commit(each, result, own_logprobs)
            except Exception as error:
                self.fail(each.sequence, error)
        ended = perf_counter()

        accepted = [len(result.accepted.path) for result in results if result.accepted]
        self.planner.observe_pass(PassShape.of(segments), ended - drafted)
        if len(decoding) == len(scheduled):
            self.planner.observe_round(decoding, sum(accepted) + len(accepted), ended - began)
        self._timeline.add("verifier", "get drafts", began, drafted)
        self._timeline.add(
            "verifier",
            "verify" if any(each.budget for each in scheduled) else "pass",
            drafted,
            ended,
            drafted=[len(draft.tokens) for draft in drafts],
            accepted=accepted,
            forward_seconds=ran - drafted,
            sampling_seconds=verified - ran,
        )

    def _prices(self, scheduled: list[ScheduledSequence], decoding: list[int]) -> Prices:
        """`decoding` holds the lengths of the sequences that decode in this pass."""
        if len(decoding) == len(scheduled):
            return self.planner.prices(decoding, 0)
        running = [len(each.tokens) for each in self.scheduler.running]
        # The prices of the decoding to come tell the drafter whether its model should read prompts.
        later = self.planner.prices(running, 0)
        if not decoding:
            return later
        rows = sum(each.num_known_rows for each in scheduled if not each.sequence.is_decoding)
        joining = len(running) - len(decoding)
        return self.planner.prices(decoding, rows, joining)._replace(after_prefill=later)

    def _retry_individually(self, scheduled: list[ScheduledSequence], error: Exception) -> None:
        """A failed pass has changed no sequence. Each is run alone, so only the cause fails."""
        if len(scheduled) == 1:
            self.fail(scheduled[0].sequence, error)
            return
        for each in scheduled:
            self.drafter.release(each.sequence.id)
            self._execute([each])

    def _verify(
        self,
        scheduled: list[ScheduledSequence],
        drafts: list[Draft],
        segments: list[Segment],
        logits: Logits,
    ) -> tuple[list[StepResult], list[Verification]]:
        root_rows, inputs, rows = [], [], 0
        for each, draft, segment in zip(scheduled, drafts, segments, strict=True):
            rows += segment.num_logits
            root_rows.append(root_row := rows - len(draft.tokens) - 1)
            if each.samples:
                nodes = range(ROOT, len(draft.tokens))
                samples = [each.sample_request(draft, node, root_row) for node in nodes]
                inputs.append(VerifyInput(draft, samples, each.sequence.random))
        began = perf_counter()
        outcomes = self._rule(logits, inputs)
        self._sampling_seconds = perf_counter() - began
        ids = [each.sequence.id for each in scheduled if each.samples]
        verifications = [
            Verification(sequence_id, each.draft, each.samples, outcome.path)
            for sequence_id, each, outcome in zip(ids, inputs, outcomes, strict=True)
        ]
        accepted = iter(outcomes)
        results = [
            StepResult(draft, root_row, next(accepted) if each.samples else None)
            for each, draft, root_row in zip(scheduled, drafts, root_rows, strict=True)
        ]
        return results, verifications

    def _commit(
        self, scheduled: ScheduledSequence, result: StepResult, logprobs: StepLogprobs
    ) -> None:
        sequence = scheduled.sequence
        sequence.output.prompt_logprobs += logprobs.prompt
        sequence.cache.end_pass(scheduled.end, sequence.tokens)
        if result.accepted:
            self._append_outcome(sequence, result, result.accepted, logprobs.outcome)

    def _append_outcome(
        self,
        sequence: SequenceState,
        result: StepResult,
        accepted: Accepted,
        logprobs: list[TokenLogprob],
    ) -> None:
        path, bonus = accepted
        if not (outcome := result.outcome):
            raise _no_token_error(sequence)
        piece = sequence.output.extend(result.draft, path, bonus, logprobs)
        if piece.completion:
            self.scheduler.remove(sequence)
        else:
            # Without a bonus, the last accepted token takes its place and is run again. If no
            # token can follow it, the next round finds that out just as plain decoding would.
            kept = path[: len(outcome) - 1]
            sequence.cache.keep(self.model, kept, len(kept))
            sequence.tokens += outcome
            if sequence.constraint:
                sequence.constraint.commit(outcome)
            if sequence.matcher:
                sequence.matcher.poll()
        sequence.emit(piece)


def _no_token_error(sequence: SequenceState) -> ForedraftError:
    if sequence.constraint and sequence.request.sampling.bias:
        return OptionError(
            "logit_bias bans every token that the schema, regex, tools or thought's limit allow"
        )
    return ForedraftError(
        "the model's logits are not finite; its weights are damaged or too large in value"
    )
