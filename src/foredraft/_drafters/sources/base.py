"""The interface of a source of draft tokens.

A source only says which tokens may come next, and what speaks for each. It does not turn that into
a probability, decide what is worth a row, or decide when its model should run. The calibration,
the tree builder and the sit-out rule do those things for every source alike.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from foredraft._core.costs import CostModel
from foredraft._core.interfaces import Logits
from foredraft._core.records import CacheView, Mask, MaskAfter, Proposal, Sampling, Verification

# Drafted tokens that follow a sequence's committed tokens. The empty path is the root.
TokenPath = tuple[int, ...]
# The inputs of a logistic regression. The first is the constant 1.
Features = tuple[float, ...]
# A generator that yields between passes of a model, so that its caller can interrupt it.
Work = Generator[None, None, None]


def finish(work: Work) -> None:
    for _ in work:
        pass


class RankedPath(NamedTuple):
    """A path of known tokens, and then the model's choices of these ranks, where 0 is its best."""

    tokens: TokenPath
    ranks: tuple[int, ...] = ()

    @property
    def parent(self) -> "RankedPath":
        return RankedPath(self.tokens, self.ranks[:-1])


class SequenceInfo(NamedTuple):
    """What a source knows of a sequence apart from its tokens. DraftRequest has the same fields."""

    sampling: Sampling
    mask_after: MaskAfter | None = None
    prediction: Sequence[int] = ()
    cache: CacheView | None = None  # None in an SSD worker.


class SourceQuery(NamedTuple):
    """Asks what may follow `path`."""

    path: TokenPath
    branches: int = 1  # The most suggestions wanted.
    # The grammar's mask. Suggestions outside it are dropped. Calibration asks without a mask, so a
    # source that needs one keeps its prior.
    allowed: Mask | None = None
    # Saguaro sampling multiplies the probabilities of the best `fan_out` tokens by `downweight`.
    downweight: float = 1.0
    fan_out: int = 0


class Suggestion(NamedTuple):
    token: int
    features: Features
    strength: float = 0.0  # One number for how sure the source is, which earlier sources weigh.
    proposal: Proposal | None = None  # The distribution of the token, if it was sampled.


class SourceState(ABC):
    """What a source keeps for one sequence."""

    @abstractmethod
    def suggest(self, query: SourceQuery) -> list[Suggestion]:
        """The tokens that may follow, best first. It must be quick: it never runs a model."""

    @abstractmethod
    def commit(self, tokens: Sequence[int]) -> None:
        """Appends tokens to the sequence: a chunk of the prompt, or a round's outcome."""

    def features_of(self, path: TokenPath, token: int) -> Features | None:
        """Rates a token that only a later source suggested, or returns None if it cannot."""
        return None

    def free(self) -> None:
        """Gives back whatever is shared with other sequences, such as pages."""
        return


class DraftSource(ABC):
    prior: Features  # The starting weight of each feature. Calibration goes on to correct them.
    second_opinion_prior: Features = (0.0, 0.3, -0.11)  # The same, for those that calibration adds.

    @abstractmethod
    def start(self, tokens: Sequence[int], info: SequenceInfo) -> SourceState:
        """The state for a new sequence, of which `tokens` are known so far."""

    def observe(self, observed: Sequence[tuple[Any, Verification]], logits: Logits) -> None:
        """Shows the target's latest logits, with this source's state for each sequence in them.

        An SSD worker never sees them.
        """
        return


class ModelState(SourceState):
    """The state of a source that must run a model before it has suggestions for a path."""

    @abstractmethod
    def needs_pass(self, path: TokenPath) -> bool:
        """Whether running the model would give suggestions after `path`."""

    @abstractmethod
    def next_tokens(self, path: TokenPath) -> Mapping[int, float] | None:
        """The likeliest tokens after `path` with their probabilities, best first, once known."""

    @abstractmethod
    def revision(self, path: TokenPath) -> int:
        """A number that changes whenever a pass may have changed the suggestions after `path`."""

    @property
    @abstractmethod
    def is_live(self) -> bool:
        """False once the model can draft no more for this sequence, as past its context."""

    @property
    @abstractmethod
    def num_entries(self) -> int:
        """The size of the model's KV cache for this sequence."""

    @property
    @abstractmethod
    def backlog(self) -> int:
        """The committed tokens that the next pass must read, after `trim_backlog`."""

    @abstractmethod
    def trim_backlog(self) -> None:
        """Skips the older tokens, if the model has fallen too far behind to read them all."""


StateT = TypeVar("StateT", bound=ModelState)


class ModelSource(DraftSource, Generic[StateT]):
    """A source whose suggestions cost time. A drafter has at most one."""

    prior_agreement: float  # How often its best suggestion is expected to be right.
    levels_per_pass = 1  # How many levels of a draft one pass gives suggestions for.
    waits_once = False  # Whether a round should wait for all of its passes together.

    @property
    @abstractmethod
    def cost(self) -> CostModel:
        """The time of one of its passes."""

    @abstractmethod
    def run(self, paths: Mapping[StateT, Sequence[TokenPath]]) -> Work:
        """Runs the model for all these paths together, as far as its memory and context allow."""


AnyModelSource = ModelSource[Any]
