"""Says how much of a long prompt a draft model reads.

At a long context, a draft pass spends most of its time on attention, and yet a small model guesses
nearly as well from the prompt's tail alone. Lookup still finds quotations from all of the prompt.
"""

from typing import NamedTuple, Self

# The tail's KV cache has this share of the bytes that a pass of the target reads.
_TARGET_SHARE = 0.02
_SHORTEST = 1536


class PromptTail(NamedTuple):
    """Of a long prompt, the model reads at least `tokens`, and fewer than twice as many."""

    tokens: int

    @classmethod
    def sized(cls, target_bytes: int, bytes_per_token: int, context: int | None) -> Self:
        """`context` is the draft model's, if the target's is longer. A third is left for output."""
        tokens = max(_SHORTEST, int(_TARGET_SHARE * target_bytes / max(bytes_per_token, 1)))
        return cls(min(tokens, max(context // 3, 1)) if context else tokens)

    def skipped(self, prompt_length: int) -> int:
        """This moves in large steps, so that a chat's next turn finds the same prefix cached."""
        return max(prompt_length // self.tokens - 1, 0) * self.tokens
