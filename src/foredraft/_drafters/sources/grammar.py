"""Suggests the token that a grammar forces."""

from collections.abc import Sequence

from foredraft._drafters.sources.base import (
    DraftSource,
    SequenceInfo,
    SourceQuery,
    SourceState,
    Suggestion,
)


class GrammarSource(DraftSource):
    prior = (40.0,)  # These log-odds round to a chance of exactly 1.

    def start(self, tokens: Sequence[int], info: SequenceInfo) -> SourceState:
        return _ForcedTokens()


class _ForcedTokens(SourceState):
    def suggest(self, query: SourceQuery) -> list[Suggestion]:
        if query.allowed is None:
            return []
        bits = int.from_bytes(query.allowed.tobytes(), "little")
        return [Suggestion(bits.bit_length() - 1, (1,))] if bits.bit_count() == 1 else []

    def commit(self, tokens: Sequence[int]) -> None:
        """The masks come with each query, so there is nothing to keep."""
