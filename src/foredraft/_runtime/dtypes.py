"""Chooses the type that a model computes in on the torch back end."""

import logging

from msgspec import structs

from foredraft._backends import backend as backends
from foredraft._backends.placement import ComputeDtype, Placement
from foredraft._backends.torch.shard import compute_dtype
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._types.options import DtypeName

_log = logging.getLogger("foredraft")

_DTYPES: dict[DtypeName, ComputeDtype] = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def with_dtype(checkpoint: Checkpoint, placement: Placement, asked: DtypeName) -> Placement:
    """Under "auto" it is the stored type, unless that is bfloat16 and float16 can do better."""
    if asked != "auto":
        return structs.replace(placement, dtype=_DTYPES[asked])
    if _is_slow(checkpoint, placement) and not checkpoint.config.overflows_float16:
        return structs.replace(placement, dtype="f16")
    return placement


def log_dtype(checkpoint: Checkpoint, placement: Placement, asked: DtypeName) -> None:
    """Says what is surprising about the type that `with_dtype` gave a placement."""
    name, device = checkpoint.name, placement.devices[0]
    overflows = checkpoint.config.overflows_float16
    if asked == "auto" and placement.dtype:
        _log.info("Running %s in float16, since bfloat16 is slow on %s", name, device)
    elif asked == "float16" and overflows:
        _log.warning("Models like %s can overflow in float16, and then give no answer", name)
    elif _is_slow(checkpoint, placement) and overflows:
        _log.warning(
            "bfloat16 is slow on %s, but %s could overflow in float16; float32 is faster, in twice "
            "the memory",
            device,
            name,
        )


def _is_slow(checkpoint: Checkpoint, placement: Placement) -> bool:
    is_old = any(map(backends.emulates_bfloat16, placement.devices))
    return is_old and compute_dtype(checkpoint, placement) == "bf16"
