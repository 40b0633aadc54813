"""Language model inference that drafts ahead. With foredraft.ray, this is the public interface."""

import sys
from typing import TYPE_CHECKING

from foredraft._types.errors import ForedraftError
from foredraft._types.options import SamplingParams, Speculation
from foredraft._types.results import Completion, Piece, Stats, TokenLogprob, ToolCall

__all__ = [
    "LLM",
    "AsyncLLM",
    "Completion",
    "ForedraftError",
    "Piece",
    "SamplingParams",
    "Speculation",
    "Stats",
    "TokenLogprob",
    "ToolCall",
]

# Release 0.1.0 pickled its records and errors under these module names.
for _name in ("errors", "options", "results"):
    sys.modules[f"foredraft._{_name}"] = sys.modules[f"foredraft._types.{_name}"]

if TYPE_CHECKING:
    from foredraft._api.async_llm import AsyncLLM
    from foredraft._api.llm import LLM

    __version__: str
else:
    # The engine takes most of a second to import, which `foredraft --help` should not wait for.
    def __getattr__(name: str) -> object:
        if name == "LLM":
            from foredraft._api.llm import LLM

            return LLM
        if name == "AsyncLLM":
            from foredraft._api.async_llm import AsyncLLM

            return AsyncLLM
        if name == "__version__":
            from importlib.metadata import version

            return version("foredraft")
        raise AttributeError(f"module 'foredraft' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "__version__"})
