"""Language model inference that drafts ahead. With foredraft.ray, this is the public interface."""

from typing import TYPE_CHECKING

from foredraft._errors import ForedraftError
from foredraft._options import SamplingParams, Speculation
from foredraft._results import Completion, Piece, Stats, TokenLogprob, ToolCall

__all__ = [
    "LLM",
    "Completion",
    "ForedraftError",
    "Piece",
    "SamplingParams",
    "Speculation",
    "Stats",
    "TokenLogprob",
    "ToolCall",
]

if TYPE_CHECKING:
    from foredraft._api import LLM
else:
    # The engine takes most of a second to import, which `foredraft --help` should not wait for.
    def __getattr__(name: str) -> object:
        if name != "LLM":
            raise AttributeError(f"module 'foredraft' has no attribute {name!r}")
        from foredraft._api import LLM

        return LLM

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
