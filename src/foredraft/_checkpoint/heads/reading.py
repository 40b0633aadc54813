"""Picks the reader for a head's kind and format."""

from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._checkpoint.gguf_file import GgufFile
from foredraft._checkpoint.head_kinds import head_kind
from foredraft._checkpoint.heads import assistant, dflash, eagle, gguf_heads, medusa, mtp
from foredraft._checkpoint.source import CheckpointSource
from foredraft._types.errors import ForedraftError

_READERS = {
    "mtp": mtp.read,
    "assistant": assistant.read,
    "eagle3": eagle.read,
    "dflash": dflash.read,
    "medusa": medusa.read,
}
_GGUF_READERS = {
    "mtp": gguf_heads.read_mtp,
    "assistant": gguf_heads.read_assistant,
    "eagle3": gguf_heads.read_eagle,
    "dflash": gguf_heads.read_dflash,
}


def is_head(source: CheckpointSource) -> bool:
    return head_kind(source) is not None


def read_head(source: CheckpointSource, target: Checkpoint) -> Checkpoint | None:
    """Returns None if the source is a model. It downloads no weights."""
    if (kind := head_kind(source)) is None:
        return None
    if kind not in _READERS:
        raise ForedraftError(
            f"{source.name} is a draft head of the kind {kind!r:.60}; the supported ones are MTP, "
            "Gemma 4's assistant, EAGLE-3, DFlash, DSpark, DFlash2 and Medusa"
        )
    if isinstance(source, GgufFile):
        return _GGUF_READERS[kind](source, target)
    return _READERS[kind](source, target)


def built_in_head(source: CheckpointSource, target: Checkpoint) -> Checkpoint | None:
    """Returns the head among the target's own tensors, if any. `source` is the target's."""
    if isinstance(source, GgufFile):
        return gguf_heads.read_built_in_mtp(source, target)
    if head_kind(source) == "medusa":
        return medusa.read_built_in(source, target)
    return mtp.read_built_in(source, target)
