"""Language model inference that drafts ahead. The names here are the whole public interface."""

from foredraft._api import LLM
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
