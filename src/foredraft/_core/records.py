"""The values that pass between the engine, the drafters and the models."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple, Protocol

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from foredraft._core.history import History
from foredraft._types.options import (
    MAX_DRAFT_TOKENS,
    Bias,
    Count,
    Fraction,
    Penalty,
    RepetitionPenalty,
    Size,
    Temperature,
    TopP,
)
from foredraft._types.results import Stats

ROOT = -1  # The parent of a drafted token that follows the committed text.
PREFILL_ROWS = 256  # A CPU's prefill chunk. `Limits` gives a GPU a longer one.
MAX_BATCH = 64  # The most sequences that run at once on a CPU, or under SSD on any device.

_SHORT = Meta(max_length=MAX_DRAFT_TOKENS)

# A bit for each token id, lowest first, set if the token is allowed. Ids past its end are not.
Mask = NDArray[np.uint8]
# Gives a grammar's mask after a path of drafted tokens that follows the sequence's known tokens.
MaskAfter = Callable[[Sequence[int]], Mask | None]  # None allows every token.


def allows(mask: Mask, token: int) -> bool:
    return token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1)


class Grammar(Struct, frozen=True):
    lark: str  # The rules, in llguidance's dialect of Lark.
    end_tokens: tuple[Count, ...]  # They are allowed wherever the text so far is complete.


class Sampling(Struct, frozen=True, kw_only=True):
    """Everything apart from the logits and the earlier tokens that decides the next token.

    This, Grammar and Proposal are sent to workers, so their fields are part of the wire format.
    """

    vocabulary: Size  # The target's size. A draft model with more ids must not propose those.
    prompt_length: Size
    seed: Annotated[int, Meta(ge=0)] = 0
    temperature: Temperature = 0.0
    top_k: Count = 0
    top_p: TopP = 1.0
    min_p: Fraction = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    bias: tuple[tuple[Count, Bias], ...] = ()
    withheld: tuple[Count, ...] = ()  # The stop tokens that min_tokens masks.
    withheld_until: Count = 0  # The first position at which they are allowed again.
    grammar: Grammar | None = None

    @property
    def penalises(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


class Proposal(Struct, frozen=True, array_like=True):
    """The sparse distribution q from which a token was drawn, for the ratio rule."""

    tokens: Annotated[tuple[Count, ...], _SHORT]
    probabilities: Annotated[tuple[Fraction, ...], _SHORT]


class Draft(NamedTuple):
    """A tree of drafted tokens. Plain decoding is the empty tree.

    Node i holds tokens[i]. Its parent is ROOT or an earlier node, so any prefix is a tree too.
    """

    tokens: tuple[int, ...] = ()
    parents: tuple[int, ...] = ()
    proposals: tuple[Proposal, ...] = ()  # One for each node, if the tokens were sampled.
    looked_up: tuple[int, ...] = ()  # The nodes that no model proposed.

    @classmethod
    def chain(cls, tokens: Sequence[int], proposals: Sequence[Proposal] = ()) -> "Draft":
        return cls(tuple(tokens), tuple(range(ROOT, len(tokens) - 1)), tuple(proposals))

    def first(self, count: int) -> "Draft":
        return Draft(
            self.tokens[:count],
            self.parents[:count],
            self.proposals[:count],
            tuple(node for node in self.looked_up if node < count),
        )

    def path_to(self, node: int) -> list[int]:
        """The tokens from the root's child down to `node`."""
        path = []
        while node != ROOT:
            path.append(self.tokens[node])
            node = self.parents[node]
        return path[::-1]


class CacheView(Protocol):
    """A sequence's part of the target's cache, as it is at each moment. A head reads from it."""

    @property
    def length(self) -> int:
        """The committed tokens that the target has run."""

    @property
    def pages(self) -> Sequence[int]: ...

    @property
    def window_pages(self) -> Sequence[int]: ...


class DraftRequest(NamedTuple):
    """Asks a drafter for one sequence's draft. Until its release, `tokens` only grows."""

    sequence_id: int
    tokens: Sequence[int]
    sampling: Sampling
    budget: int  # The most tokens to draft. It is 0 during prefill, when the drafter only reads.
    mask_after: MaskAfter | None = None  # None without a grammar.
    stats: Stats | None = None  # A drafter may add to the counters that only it knows.
    prediction: Sequence[int] = ()  # Tokens that the answer will probably resemble.
    cache: CacheView | None = None
    tokens_left: float = math.inf  # Until the answer reaches `max_tokens`.


class DrafterStatus(NamedTuple):
    is_up: bool = True  # False during an outage.
    outages: int = 0


class Prices(NamedTuple):
    """What drafting costs in one round, measured in the tokens that the same time would yield."""

    second: float  # The price of one second.
    # The price of each further row of the target's pass. They can fall only if it has experts.
    rows: Sequence[float]
    sequences: int  # The number of sequences that compete for those rows.
    # If this pass both decodes and reads prompts, the prices once all of its sequences decode.
    after_prefill: "Prices | None" = None

    @classmethod
    def fixed(cls, draft_tokens: int, sequences: int = 1) -> "Prices":
        """Prices at which time is free and any token is worth a row, so every draft is full."""
        return cls(0.0, [-1.0] * (draft_tokens * sequences), sequences)

    @property
    def share(self) -> Sequence[float]:
        """The prices of one sequence's rows, if each of the others drafts as many."""
        return self.rows[self.sequences // 2 :: self.sequences]


NO_PAGE = -1  # Stands for a page that has left the sliding window, or a state that is all zeros.


class StatePlan(NamedTuple):
    """Where one segment's recurrent states are read and written.

    A slot holds every recurrent layer's state after some number of entries. A pass never changes
    the slot that it starts from, so it can be retried, and other sequences can share that slot.

    A tree's nodes get no slots. Each has a log row, with the little that is needed to step a state
    over it again. So rejecting a node costs nothing, and accepting one costs one step of the state.
    """

    source: int = NO_PAGE  # The slot with the state after the first `length` entries.
    length: int = 0
    # The log row of each entry from `length` on that is either before `Segment.start`, or a node
    # of the tree, in order. The pass reads those before `Segment.start`, and writes the others.
    log: Sequence[int] = ()
    # The pass writes the state after `length` entries to `slot`, for each (length, slot). The
    # lengths rise, exceed the source's, and do not reach into the tree.
    saves: Sequence[tuple[int, int]] = ()


class Segment(NamedTuple):
    """One sequence's rows in a batch.

    A sequence's KV cache is a list of entries, kept in `pages`. Row i writes entry `start + i`.
    An entry normally follows the one before it. When the list ends in a tree, `parents` gives the
    parent entry for each of the last len(parents) entries, some of which earlier passes may have
    written. A row attends to its ancestors only, and its position is one more than its parent's.
    """

    pages: Sequence[int]
    start: int
    tokens: Sequence[int]
    parents: Sequence[int] = ()
    num_logits: int = 1  # Logits are computed for this many of the last rows.
    # Layers with a sliding window keep their entries in these pages instead. The list is indexed
    # like `pages`, and may have NO_PAGE where no row of this segment can see.
    window_pages: Sequence[int] = ()
    state: StatePlan = StatePlan()


Batch = Sequence[Segment]


class SampleRequest(NamedTuple):
    """Asks for the token at `position`, given one row of logits."""

    row: int
    sampling: Sampling
    position: int
    history: History | None = None  # None without penalties.
    allowed: Mask | None = None  # None without a grammar.


class Verification(NamedTuple):
    """One sequence's part in a pass of the target that has just run."""

    sequence_id: int
    draft: Draft
    samples: Sequence[SampleRequest]  # For the draft's root, and then for each of its nodes.
    path: Sequence[int]  # The accepted nodes, from the root's child down.


class TopK(NamedTuple):
    """A SampleRequest's best tokens, best first. There are none if no logit was finite."""

    tokens: list[int]
    scores: list[float]  # Logit plus temperature times noise, up to a constant.
    eligible: int  # Only this many of the tokens survive top-k, top-p and min-p.
