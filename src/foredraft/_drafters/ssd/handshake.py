"""Decides how a worker drafts for the tokenizer that an engine's Hello names."""

from collections.abc import Callable, Iterable

from foredraft._drafters.sources.cross_tokenizer import TokenizerPair
from foredraft._drafters.ssd import wire
from foredraft._text.tokenizer_description import TokenizerDescription

MAX_FOREIGN_TOKENIZERS = 2  # Each takes tens of megabytes, however many engines share it.


class TargetTokenizers:
    """The targets' tokenizers that differ from the draft model's."""

    def __init__(
        self,
        name: str,
        fingerprint: str,
        pair_with: Callable[[TokenizerDescription], TokenizerPair],
    ) -> None:
        self.fingerprint = fingerprint
        self._name = name
        self._pair_with = pair_with
        self._pairs: dict[TokenizerDescription, TokenizerPair] = {}

    def pair_for(
        self, hello: wire.Hello, in_use: Iterable[TokenizerPair | None]
    ) -> TokenizerPair | None:
        """None if the two models have the same tokenizer."""
        if hello.tokenizer == self.fingerprint:
            return None
        if not isinstance(hello, wire.DescribedHello):
            raise wire.WireError(wire.offer(f"{self._name} has another tokenizer than the target"))
        if hello.description not in self._pairs:
            used = set(map(id, in_use))
            self._pairs = {key: pair for key, pair in self._pairs.items() if id(pair) in used}
            if len(self._pairs) >= MAX_FOREIGN_TOKENIZERS:
                raise wire.WireError(
                    f"it drafts for {MAX_FOREIGN_TOKENIZERS} other tokenizers already; "
                    "start a worker for this target"
                )
            self._pairs[hello.description] = self._pair_with(hello.description)
        return self._pairs[hello.description]
