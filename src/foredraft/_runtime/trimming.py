"""Decides whether a draft model or a head scores a trimmed vocabulary."""

from dataclasses import replace

from foredraft._backends.backend import Placement, active_sizes
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._models.heads.base import HeadConfig

TRIMMED_TOKENS = 24576
_LEAST_SAVING = 0.2  # Of a pass's bytes. A smaller saving would not pay for the tokens missed.


def trimmed(checkpoint: Checkpoint, place: Placement, target_table_bytes: int = 0) -> Checkpoint:
    """`target_table_bytes` is the size of the target's output table, for a head that uses it."""
    config, sizes = checkpoint.config, active_sizes(checkpoint, place)
    if isinstance(config, HeadConfig) and config.mapped_vocabulary:
        return checkpoint
    if not config.tied_output:
        sizes.pop("embedding", None)  # A token reads only its own row.
    tables = [
        size for name, size in sizes.items() if config.tensors[name].module == config.output_table
    ]
    output, total = sum(tables) + target_table_bytes, sum(sizes.values()) + target_table_bytes
    if output * (1 - TRIMMED_TOKENS / config.vocabulary) < _LEAST_SAVING * total:
        return checkpoint
    return replace(checkpoint, config=replace(config, trimmed_vocabulary=TRIMMED_TOKENS))
