"""The verifier's side of SSD: a Drafter that takes its drafts from the speculation cache.

Each call of `propose` is one round. A sequence's outcome is the tokens that its last round added.
Looking that up in the cache, which the worker has pushed in the meantime, gives one of three cases:

    hit              The cache has the draft. It is used at once, with no round trip.
    unfinished hit   The worker had guessed the outcome, but more of its draft is worth waiting for.
                     It is asked to go on, and the batch waits.
    miss             The BackupChooser decides between asking the worker for a draft just in time,
                     and the instant backup, which is lookup in this process.

The client then sends the round's outcomes and drafts, so that the worker can speculate on the next.

Whether the worker may be asked depends on which of three states the client is in:

    disconnected   No handshake is complete. Nothing is sent, and every draft is the instant backup.
                   The Connection reconnects by itself, and its welcome leads to `ready`. The new
                   worker knows no sequence, so each one's next update has all its tokens.
    ready          The worker may be asked. A reply that misses its deadline leads to `lagging`.
    lagging        Rounds are still sent and hits still used, but nothing is asked for. The client
                   is `ready` again once the worker has answered the latest round and a backoff has
                   passed. The backoff doubles with each missed deadline in a row.

A lost link or an invalid message leads from any state to `disconnected`. Under the shared-noise
rule no state can change the text, since the target verifies every draft.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter

from foredraft._core.ema import Ema
from foredraft._core.interfaces import Drafter, Logits
from foredraft._core.records import Draft, DrafterStatus, DraftRequest, Prices, Verification
from foredraft._drafters.ssd import wire
from foredraft._drafters.ssd.backup import BackupChooser
from foredraft._drafters.ssd.connection import Connection
from foredraft._drafters.ssd.timeline import SsdTimeline
from foredraft._types.options import MAX_DRAFT_TOKENS

_DEADLINE_VERIFICATIONS = 4  # A draft that takes longer than this many is not worth the wait.


@dataclass
class _ClientSequence:
    length: int = 0  # The number of its tokens in its last round.
    round: int = 0  # That round's number, or 0 if the worker was not told of it.
    handshake: int = 0  # The number of the connection on which the worker learnt of it.
    # The speculation cache. A draft of None is one that the worker has not finished.
    cache: dict[wire.Outcome, wire.WireDraft | None] = field(default_factory=dict)
    tokens_per_round: Ema | None = None  # The average to which that round's outcome will count.


@dataclass
class _PendingDraft:
    """One request, during a call of `propose`."""

    request: DraftRequest
    sequence: _ClientSequence
    outcome: wire.Outcome
    instant: Draft  # The instant backup.
    draft: Draft | None = None  # None while the worker must be asked.

    @property
    def is_hit(self) -> bool:
        return self.outcome in self.sequence.cache


class SsdDrafter(Drafter):
    def __init__(
        self,
        connection: Connection,
        settings: wire.DraftSettings,
        longest_draft: int,
        instant: Drafter,
        backup: BackupChooser,
        timeline: SsdTimeline,
        *,
        remembers: bool = False,
    ) -> None:
        """`longest_draft` may exceed the settings' limit, for a worker that speaks version 2."""
        self.connection = connection
        self._longest_draft = longest_draft
        self._remembers = remembers
        self._settings = settings
        self._instant = instant
        self._backup = backup
        self._timeline = timeline
        self._sequences: dict[int, _ClientSequence] = {}
        self._round = 0
        self._sent_at = 0.0
        self._answered_round = 0  # The latest round for which the worker has sent a cache.
        self._has_heard = False  # Whether a cache or a draft has come in this call of `propose`.
        self._is_lagging = False
        self._backoff_seconds = 0.0
        self._backoff_ends_at = 0.0
        self._verifying_since: float | None = None
        self._verify_seconds = Ema(0.0, weight=0, memory=4)
        self._round_trip = math.inf

    def propose(self, requests: Sequence[DraftRequest], prices: Prices) -> list[Draft]:
        if self._verifying_since:
            self._verify_seconds.add(perf_counter() - self._verifying_since)
        self._has_heard = False
        self._receive()
        if self.connection.version < 2:
            most = self._settings.draft_tokens
            requests = [each._replace(budget=min(each.budget, most)) for each in requests]
        # The instant backup must read every sequence's tokens, but need not draft for a hit.
        unmet = [each._replace(budget=0) if self._has_draft(each) else each for each in requests]
        batch = list(map(self._begin, requests, self._instant.propose(unmet, prices)))
        self._choose_drafts(batch)
        self._send_round(batch, prices)
        if asked := [pending for pending in batch if pending.draft is None]:
            self._await_drafts(asked)
        if self._has_heard and self.connection.is_open and not self._is_lagging:
            self.connection.outages.count_good_round()
        self._timeline.hits = []
        drafts = [self._finish(pending) for pending in batch]
        # A pass with prefill in it says nothing about how long verification takes.
        is_decoding = all(request.budget for request in requests)
        self._verifying_since = perf_counter() if is_decoding else None
        return drafts

    def observe(self, verifications: Sequence[Verification], logits: Logits) -> None:
        self._instant.observe(verifications, logits)

    def release(self, sequence_id: int) -> None:
        self._instant.release(sequence_id)
        if sequence_id in self._sequences:
            self.connection.send(wire.Release(sequence_id))
            del self._sequences[sequence_id]
        if not self._sequences:
            self._verifying_since = None

    def status(self) -> DrafterStatus:
        return self.connection.outages.status()

    def halt(self) -> None:
        self.connection.outages.halt()

    def close(self) -> None:
        self._receive()  # The worker's last spans may still be waiting.
        self.connection.close()
        self._instant.close()

    def _has_draft(self, request: DraftRequest) -> bool:
        if not (sequence := self._sequences.get(request.sequence_id)):
            return False
        cached = sequence.cache.get(tuple(request.tokens[sequence.length :]))
        return bool(cached and cached.tokens)

    def _begin(self, request: DraftRequest, instant: Draft) -> _PendingDraft:
        sequence = self._sequences.setdefault(request.sequence_id, _ClientSequence())
        outcome = tuple(request.tokens[sequence.length :])
        if sequence.tokens_per_round:
            sequence.tokens_per_round.add(len(outcome))
        return _PendingDraft(request, sequence, outcome, instant)

    def _choose_drafts(self, batch: list[_PendingDraft]) -> None:
        """Gives each request its cached or instant draft, unless the worker is to be asked."""
        for pending in batch:
            cached = pending.sequence.cache.get(pending.outcome)
            pending.draft = self._checked(cached, pending) if pending.request.budget else Draft()
        if self._answered_round == self._round and perf_counter() > self._backoff_ends_at:
            self._is_lagging = False
        is_ready = self.connection.is_open and not self._is_lagging
        if not is_ready and self._settings.acceptance == "ratio":
            # Which drafts are unfinished depends on the tokens drawn, so using the others would
            # make a token's inclusion depend on its value.
            for pending in batch:
                pending.draft = pending.instant
        lacking = [pending for pending in batch if pending.draft is None]
        if not lacking:
            return
        just_in_time = self._backup.drafts_just_in_time(
            sum(pending.request.budget > 0 for pending in batch),
            self._verify_seconds.value,
            waiting=any(pending.is_hit for pending in lacking),
        )
        for pending in lacking:
            if not (is_ready and (pending.is_hit or just_in_time)):
                pending.draft = pending.instant

    def _send_round(self, batch: list[_PendingDraft], prices: Prices) -> None:
        if not self.connection.is_open:
            return
        self._round += 1
        updates = [self._update(pending) for pending in batch]
        verify_seconds = self._verify_seconds.value
        window = verify_seconds - min(self._round_trip, verify_seconds / 2)
        row_prices = wire.capped_prices(prices.share)
        if self.connection.version < 2:
            round_ = wire.Round(self._round, updates, window, row_prices)
        else:
            predictions = {
                update.sequence: list(pending.request.prediction[: wire.MAX_PREDICTION_TOKENS])
                for pending, update in zip(batch, updates, strict=True)
                if update.sampling and pending.request.prediction
            }
            round_ = wire.PricedRound(
                self._round,
                updates,
                window,
                row_prices,
                prices.second,
                self._round_trip if self._round_trip < math.inf else 0.0,
                self._longest_draft,
                predictions,
                self._remembers,
            )
        self._sent_at = perf_counter()
        self.connection.send(round_)

    def _update(self, pending: _PendingDraft) -> wire.Update:
        request, sequence = pending.request, pending.sequence
        is_known = sequence.handshake == self.connection.handshakes
        sequence.handshake = self.connection.handshakes
        draft = None
        if pending.draft is not None:
            draft = wire.WireDraft.of(
                pending.draft, is_from_worker=pending.draft is not pending.instant
            )
        return wire.Update(
            request.sequence_id,
            list(pending.outcome if is_known else request.tokens),
            None if is_known else request.sampling,
            request.budget,
            draft,
        )

    def _await_drafts(self, asked: list[_PendingDraft]) -> None:
        limit = _DEADLINE_VERIFICATIONS * self._verify_seconds.value
        timeouts = self.connection.timeouts
        deadline = perf_counter() + max(timeouts.reply, limit)
        reply = None
        while not reply and self.connection.is_open and (left := deadline - perf_counter()) > 0:
            reply = self._receive(left, until_reply=True)
        waited = perf_counter() - self._sent_at
        if not all(pending.is_hit for pending in asked):
            self._backup.draft_seconds.add(waited)
        if reply and len(reply.drafts) == len(asked):
            self._backoff_seconds = 0.0
            self._round_trip = min(self._round_trip, max(0, waited - reply.seconds))
            for pending, draft in zip(asked, reply.drafts, strict=True):
                pending.draft = self._checked(draft, pending)
        elif reply:
            self.connection.drop(wire.WireError("a reply has the wrong number of drafts"))
        elif self.connection.is_open:
            self._is_lagging = True
            self._backoff_seconds = min(2 * self._backoff_seconds + waited, timeouts.last_retry)
            self._backoff_ends_at = perf_counter() + self._backoff_seconds
            self.connection.report("is late")

    def _finish(self, pending: _PendingDraft) -> Draft:
        """Counts the hit or miss, and empties the sequence's cache for the round to come."""
        request, sequence = pending.request, pending.sequence
        draft = pending.instant if pending.draft is None else pending.draft
        is_instant = draft is pending.instant
        is_hit = pending.is_hit and not is_instant
        # A sequence that starts afresh has no outcome to look up. That is so when its round is
        # retried, and the first try has counted already.
        has_outcome = sequence.length > 0
        sequence.length, sequence.cache = len(request.tokens), {}
        sequence.round = self._round if self.connection.is_open else 0
        sequence.tokens_per_round = None
        if request.budget:
            backup = self._backup
            sequence.tokens_per_round = backup.lookup_tokens if is_instant else backup.model_tokens
            self._timeline.hits.append(is_hit)
        if request.budget and has_outcome:
            self._backup.hit_rate.add(is_hit)
            if request.stats:
                request.stats.outcome_hits += is_hit
                request.stats.outcome_misses += not is_hit
        return draft

    def _checked(self, received: wire.WireDraft | None, pending: _PendingDraft) -> Draft | None:
        if received is None:
            return None
        try:
            vocabulary, rule = pending.request.sampling.vocabulary, self._settings.acceptance
            draft = received.checked(vocabulary, MAX_DRAFT_TOKENS, rule)
        except wire.WireError as error:
            self.connection.drop(error)
            return None
        # The worker's draft is empty if no token was worth a row, or if it ran out of pages.
        return draft.first(pending.request.budget) if draft.tokens else pending.instant

    def _receive(self, timeout: float = 0.0, *, until_reply: bool = False) -> wire.Drafts | None:
        """Stores the caches that the worker has sent. Those for earlier rounds are dropped."""
        for message in self.connection.messages(timeout):
            if isinstance(message, wire.Speculations):
                self._answered_round, self._has_heard = message.round, True
                sequence = self._sequences.get(message.sequence)
                if sequence and sequence.round == message.round:
                    sequence.cache = dict(message.entries)
            elif isinstance(message, wire.Span):
                sent_at = self._sent_at if message.round == self._round else None
                self._timeline.add_worker_span(message, sent_at)
            elif until_reply and isinstance(message, wire.Drafts) and message.round == self._round:
                self._has_heard = True
                return message
        return None
