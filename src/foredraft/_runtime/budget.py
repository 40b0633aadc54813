"""Divides the memory that an engine may use."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MemoryBudget:
    logit_rows: int = 512  # The most rows of logits in one pass of the target.
    grammar_bytes: int = 1536 << 20  # For all the processes that compute grammars' masks.
    request_bytes: int = 256 << 20  # For a server's request bodies and unsent responses.
