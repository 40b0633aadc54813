"""The sources of draft tokens."""

from foredraft._drafters.sources.base import DraftSource
from foredraft._drafters.sources.copies import PredictionSource, PromptCopySource
from foredraft._drafters.sources.grammar import GrammarSource
from foredraft._drafters.sources.lookup import LookupSource

# The methods `lookup` and `auto` use all of these, in the engine and in an SSD worker. Where
# several suggest the same token, the first rates it. SourceSet adds those that keep anything from
# one request for the next.
MODEL_FREE_SOURCES: list[type[DraftSource]] = [
    GrammarSource,
    LookupSource,
    PredictionSource,
    PromptCopySource,
]
