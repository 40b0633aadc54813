"""The drafter for plain decoding, whose drafts are all empty."""

from collections.abc import Sequence

from foredraft._core.interfaces import Drafter
from foredraft._core.records import Draft, DraftRequest, Prices


class NoDrafter(Drafter):
    def propose(self, requests: Sequence[DraftRequest], prices: Prices) -> list[Draft]:
        return [Draft()] * len(requests)

    def release(self, sequence_id: int) -> None:
        pass

    def close(self) -> None:
        pass
