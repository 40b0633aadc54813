"""Decides which sequences share the next pass, and gives them their pages."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from time import monotonic

from foredraft._core.cache import CachePools
from foredraft._core.limits import CPU_LIMITS, Limits
from foredraft._engine.sequence import ScheduledSequence, SequenceState
from foredraft._engine.waiting import WaitingQueue

_STALL_SECONDS = 0.25  # A sequence that has waited this long for a mask gives up its place.


class Scheduler:
    """First come, first served. When pages run out, the newest sequence is preempted.

    There are two exceptions. A sequence whose grammar has not yet given its next mask is passed
    over. And groups of sequences share a full batch equally, so that one request with many choices
    cannot keep all the others waiting.
    """

    def __init__(
        self,
        pools: CachePools,
        draft_tokens: int,
        logit_rows: int,
        on_evict: Callable[[int], None],
        limits: Limits = CPU_LIMITS,
    ) -> None:
        self.running: list[SequenceState] = []
        self.waiting = WaitingQueue()
        self.preemptions = 0
        self._pools = pools
        self._draft_tokens = draft_tokens
        self._logit_rows = logit_rows
        self._on_evict = on_evict
        self._limits = limits
        self._most_running = min(limits.sequences, logit_rows)  # Each needs a row of logits.
        self._stalled_since: dict[SequenceState, float] = {}

    def candidates(self) -> Iterator[SequenceState]:
        """The sequences that might be in the next pass."""
        return chain(self.running, self.waiting.front)

    def remove(self, sequence: SequenceState) -> None:
        if sequence.matcher:
            sequence.matcher.close()
        if sequence in self.running:
            self._evict(sequence)
        else:
            self.waiting.discard(sequence)

    def schedule(self) -> list[ScheduledSequence]:
        now = monotonic()
        self._stalled_since = {
            each: self._stalled_since.get(each, now) for each in self.running if not _is_ready(each)
        }
        for sequence in self.running:
            # Another sequence may have published more of this prompt since the last pass.
            if not sequence.is_decoding:
                sequence.reuse_prefix()
        self._make_room()
        self._admit()
        ready = list(filter(_is_ready, self.running))
        decoding = sum(sequence.is_decoding for sequence in ready)
        chunks = self._prefill_chunks(ready, decoding)
        prefill_logits = sum(chunk.num_known_logits for chunk in chunks.values())
        prefill_rows = sum(chunk.num_known_rows for chunk in chunks.values())
        left = min(self._logit_rows - prefill_logits, self._limits.decode_rows - prefill_rows)
        spare_rows = self._pools.limit_nodes(max(left - decoding, 0))
        scheduled = []
        for sequence in ready:
            if sequence.is_decoding:
                budget = self._reserve_draft(sequence, spare_rows // decoding)
                scheduled.append(ScheduledSequence(sequence, len(sequence.tokens), budget))
            elif sequence in chunks:
                scheduled.append(chunks[sequence])
        return scheduled

    def _prefill_chunks(
        self, sequences: list[SequenceState], decoding: int
    ) -> dict[SequenceState, ScheduledSequence]:
        chunks = {}
        rows = self._limits.prefill_rows
        if decoding:
            rows = min(rows, self._limits.prefill_rows_while_decoding + decoding)
        logit_rows = self._logit_rows - decoding
        for sequence in sequences:
            if sequence.is_decoding or not (rows and logit_rows):
                continue
            start = sequence.num_cached_tokens
            chunk = ScheduledSequence(sequence, min(start + rows, len(sequence.tokens)), 0)
            if chunk.num_known_logits > logit_rows:
                chunk = ScheduledSequence(sequence, start + logit_rows, 0)
            chunks[sequence] = chunk
            rows -= chunk.num_known_rows
            logit_rows -= chunk.num_known_logits
        return chunks

    def _make_room(self) -> None:
        for sequence in list(self.running):
            while sequence in self.running and sequence.cache.room(len(sequence.tokens)) < 0:
                self._preempt(self._newest_of_largest_group())
            if sequence in self.running:
                sequence.cache.reserve(len(sequence.tokens))

    def _admit(self) -> None:
        while ready := list(filter(_is_ready, self.waiting.front)):
            sizes = Counter(each.group for each in self.running)
            peers = [sizes[each.group] for each in ready]  # How many of its group are running.
            sequence = ready[peers.index(min(peers))]
            if len(self.running) < self._most_running and self._take_pages(sequence):
                self.waiting.discard(sequence)
                self.running.append(sequence)
            elif stalled := self._long_stalled():
                self._preempt(stalled)
            elif max(sizes.values(), default=0) > min(peers) + 1:
                self._preempt(self._newest_of_largest_group())
            else:
                # In first place it wins any tie, so a large group cannot keep taking its turn.
                self.waiting.put_first(sequence)
                return

    def _newest_of_largest_group(self) -> SequenceState:
        sizes = Counter(each.group for each in self.running)
        return max(reversed(self.running), key=lambda each: sizes[each.group])

    def _take_pages(self, sequence: SequenceState) -> bool:
        sequence.reuse_prefix()
        # Without a spare page for each running sequence, this one would soon be preempted.
        spare = len(self.running) * self._pools.pages.page_size
        if sequence.cache.room(len(sequence.tokens)) < spare:
            sequence.drop_cache()
            return False
        sequence.cache.reserve(len(sequence.tokens))
        return True

    def _long_stalled(self) -> SequenceState | None:
        before = monotonic() - _STALL_SECONDS
        stalled = [each for each in self.running if self._stalled_since.get(each, before) < before]
        return stalled[-1] if stalled else None

    def _reserve_draft(self, sequence: SequenceState, rows: int) -> int:
        """Returns the draft's budget. It uses free pages only, and leaves room for the bonus."""
        if sequence.matcher and not sequence.matcher.takes_drafts:
            return 0
        room = sequence.cache.node_room(len(sequence.tokens))
        budget = min(self._draft_tokens, rows, sequence.tokens_left - 1, room)
        sequence.cache.reserve(len(sequence.tokens), budget)
        return budget

    def _preempt(self, sequence: SequenceState) -> None:
        self.waiting.put_first(sequence)
        self._evict(sequence)
        self.preemptions += 1

    def _evict(self, sequence: SequenceState) -> None:
        self.running.remove(sequence)
        sequence.drop_cache()
        self._on_evict(sequence.id)


def _is_ready(sequence: SequenceState) -> bool:
    return not sequence.matcher or sequence.matcher.is_ready
