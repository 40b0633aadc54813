"""foredraft pull"""

from typing import Any

from foredraft._cli import display, flags
from foredraft._types.options import EngineOptions, Speculation


# Which draft fits in memory, and is small enough to help, depends on these.
@flags.with_flags(["draft", "quantize", "dtype", "device"])
def pull(model: flags.ModelArgument, **option_flags: Any) -> None:
    """Download a model and its draft, for use offline."""
    from foredraft._runtime.config import resolve_config

    config = resolve_config(model, Speculation(), EngineOptions(**flags.given(option_flags)))
    checkpoints = {"model": config.target}
    if draft := config.local_draft:
        checkpoints["draft"] = draft.checkpoint
    for role, checkpoint in checkpoints.items():
        display.write(f"The {role} {checkpoint.name} is in {checkpoint.location}\n")
