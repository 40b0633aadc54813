"""Makes a drafter's failure cost speed and nothing else.

A call that raises may have left any of its sequences half updated. So each is released, and then
drafted for alone. Those that fail again get no more drafts. If none does, the batch may have been
too large, and its newest sequence gets no more. Every failure thus takes at least one sequence from
the drafter, so the others are not rebuilt in every round.

BaseException is caught because a Rust panic is one. Ctrl-C never reaches the engine's thread.
"""

from collections.abc import Sequence

from foredraft._core.interfaces import Drafter, Logits
from foredraft._core.records import Draft, DrafterStatus, DraftRequest, Prices, Verification
from foredraft._core.tracebacks import describe
from foredraft._drafters.outages import OutageTracker


class GuardedDrafter(Drafter):
    def __init__(self, inner: Drafter) -> None:
        self.inner = inner
        self._dropped: set[int] = set()  # The sequences that get no drafts until their release.
        self._outages = OutageTracker()

    def propose(self, requests: Sequence[DraftRequest], prices: Prices) -> list[Draft]:
        served = [request for request in requests if request.sequence_id not in self._dropped]
        drafts = self._try_propose(served, prices) if served else {}
        if drafts is None:
            drafts = self._retry_individually(served, prices)
        elif not self._dropped and any(request.budget for request in served):
            self._outages.count_good_round()
        return [drafts.get(request.sequence_id, Draft()) for request in requests]

    def observe(self, verifications: Sequence[Verification], logits: Logits) -> None:
        if served := [each for each in verifications if each.sequence_id not in self._dropped]:
            try:
                self.inner.observe(served, logits)
            except BaseException as error:
                self._report(error)
                self._drop(max(each.sequence_id for each in served))

    def release(self, sequence_id: int) -> None:
        self._dropped.discard(sequence_id)
        # A release that was cut short may still hold pages, and a second one does no harm.
        if not self._try_release(sequence_id):
            self._try_release(sequence_id)

    def status(self) -> DrafterStatus:
        own, inner = self._outages.status(), self.inner.status()
        return DrafterStatus(own.is_up and inner.is_up, own.outages + inner.outages)

    def halt(self) -> None:
        self._outages.halt()
        self.inner.halt()

    def close(self) -> None:
        self.inner.close()

    def _retry_individually(self, failed: list[DraftRequest], prices: Prices) -> dict[int, Draft]:
        drafts: dict[int, Draft] = {}
        if len(failed) > 1:
            alone = Prices(prices.second, prices.share, sequences=1)
            for request in failed:
                drafts |= self._try_propose([request], alone) or {}
        ids = {request.sequence_id for request in failed}
        for sequence_id in ids - drafts.keys() or [max(ids)]:
            self._drop(sequence_id)
        return drafts

    def _drop(self, sequence_id: int) -> None:
        self.release(sequence_id)
        self._dropped.add(sequence_id)

    def _try_propose(self, requests: list[DraftRequest], prices: Prices) -> dict[int, Draft] | None:
        """Returns the drafts by sequence. After a failure it releases them all and returns None."""
        ids = [request.sequence_id for request in requests]
        try:
            return dict(zip(ids, self.inner.propose(requests, prices), strict=True))
        except BaseException as error:
            self._report(error)
        for sequence_id in ids:
            self.release(sequence_id)
        return None

    def _try_release(self, sequence_id: int) -> bool:
        try:
            self.inner.release(sequence_id)
        except BaseException as error:
            self._report(error)
            return False
        return True

    def _report(self, error: BaseException) -> None:
        self._outages.count_failure(
            f"Answers go on, some without drafts: the drafter failed with {describe(error)}"
        )
