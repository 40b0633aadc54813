"""Describes an unexpected exception without quoting anyone's prompt."""

import traceback
from pathlib import Path

from foredraft._types.errors import ForedraftError


def describe(error: BaseException) -> str:
    """Its type, and where it was raised. Only foredraft's own messages are safe to add."""
    text = type(error).__name__
    if frames := traceback.extract_tb(error.__traceback__):
        text += f" in {frames[-1].name} ({Path(frames[-1].filename).name}:{frames[-1].lineno})"
    return f"{text}: {error}" if isinstance(error, ForedraftError) else text
