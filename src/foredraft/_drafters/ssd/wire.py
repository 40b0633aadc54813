"""The messages between an engine and a worker: a version, then MessagePack.

Decoding checks types, ranges and sizes, so that either side can trust the shape of what it gets.
A message's class name is its tag, so those names and all the fields are part of the format.

Version 2 adds two messages for the worker, and changes none. Each message carries the version that
introduced it. An engine always begins with version 1, and uses version 2 only with a worker that
has offered it. Version 1 allows no new fields, so the offer is a suffix on the text of a Welcome
or a Refusal, which an older engine only prints.
"""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from foredraft._core.records import MAX_BATCH, ROOT, Draft, Proposal, Sampling
from foredraft._text.tokenizer_description import TokenizerDescription
from foredraft._types.options import (
    MAX_DRAFT_TOKENS,
    MAX_OUTCOMES,
    Acceptance,
    Count,
    DraftShape,
    DraftTokens,
    FanOut,
    Fraction,
    Outcomes,
)

VERSION = 2
MAX_MESSAGE_BYTES = 16 << 20
MAX_PREDICTION_TOKENS = 1 << 15
_OFFER = " (protocol 2)"
_LONGEST_LABEL = 500

Number = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]
Price = Annotated[float, Meta(ge=-1, le=1)]
Label = Annotated[str, Meta(max_length=_LONGEST_LABEL)]
# The tokens that a round added to the text: those accepted, and the bonus.
Outcome = Annotated[tuple[Count, ...], Meta(min_length=1, max_length=MAX_DRAFT_TOKENS + 1)]

_DRAFT_SIZED = Meta(max_length=MAX_DRAFT_TOKENS)


class WireError(Exception):
    """The other side sent a message that breaks the protocol."""


class _Message(Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    pass


class DraftSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How an engine wants its drafts."""

    draft_tokens: DraftTokens
    depth: DraftTokens
    shape: DraftShape
    lookup: bool
    acceptance: Acceptance
    outcomes: Outcomes | None
    fan_out: FanOut
    downweight: Fraction
    trace: bool

    def __post_init__(self) -> None:
        if self.acceptance == "ratio" and (self.shape != "chain" or self.lookup):
            raise ValueError("the ratio rule takes the draft model's chains only")


class Hello(_Message, frozen=True):
    tokenizer: Label
    settings: DraftSettings


class DescribedHello(Hello, frozen=True):
    """Version 2. It answers the Refusal of a worker whose model has another tokenizer."""

    description: TokenizerDescription


class WireDraft(Struct, frozen=True, array_like=True):
    """A Draft as it is sent. The order of the fields is part of the format."""

    tokens: Annotated[tuple[Count, ...], _DRAFT_SIZED] = ()
    parents: Annotated[tuple[int, ...], _DRAFT_SIZED] = ()
    proposals: Annotated[tuple[Proposal, ...], _DRAFT_SIZED] = ()
    is_from_worker: bool | None = None  # In an Update, False if the draft is the instant backup.
    looked_up: Annotated[tuple[Count, ...], _DRAFT_SIZED] = ()

    @classmethod
    def of(cls, draft: Draft, *, is_from_worker: bool | None = None) -> "WireDraft":
        return cls(draft.tokens, draft.parents, draft.proposals, is_from_worker, draft.looked_up)

    def checked(self, vocabulary: int, longest: int, rule: Acceptance) -> Draft:
        """Returns the Draft, after checking what the types cannot express."""
        if len(self.tokens) > longest:
            raise WireError("a draft is too long")
        if len(self.parents) != len(self.tokens) or not all(
            ROOT <= parent < node for node, parent in enumerate(self.parents)
        ):
            raise WireError("a draft is not a tree")
        if rule == "ratio" and self.parents != Draft.chain(self.tokens).parents:
            raise WireError("a draft for the ratio rule is not a chain")
        if len(self.proposals) not in (0, len(self.tokens)):
            raise WireError("a draft has the wrong number of distributions")
        check_tokens(self.tokens, vocabulary)
        for token, q in zip(self.tokens, self.proposals, strict=False):
            check_tokens(q.tokens, vocabulary)
            chances = dict(zip(q.tokens, q.probabilities, strict=False))
            is_whole = len(chances) == len(q.tokens) == len(q.probabilities)
            if not (is_whole and chances.get(token) and math.isclose(sum(q.probabilities), 1)):
                raise WireError("a drafted token does not fit its distribution")
        return Draft(self.tokens, self.parents, self.proposals, self.looked_up)


class Update(Struct, frozen=True, array_like=True):
    sequence: Number
    tokens: Annotated[list[Count], Meta(min_length=1)]  # The tokens that are new to the worker.
    sampling: Sampling | None  # Sent with a sequence's first update only.
    budget: Annotated[int, Meta(ge=0, le=MAX_DRAFT_TOKENS)]
    draft: WireDraft | None  # The draft being verified. None asks the worker for one.


class Round(_Message, frozen=True):
    number: Number
    updates: Annotated[list[Update], Meta(max_length=MAX_BATCH)]
    window: Seconds  # How long there is for drafting ahead; 0 if not yet known.
    # What verifying each token of a draft, in turn, costs in tokens. See `capped_prices`.
    row_prices: Annotated[list[Price], Meta(max_length=MAX_DRAFT_TOKENS)]


class PricedRound(Round, frozen=True):
    """Version 2. With these prices the worker chooses each draft's depth itself."""

    second_price: Annotated[float, Meta(ge=0, le=1e12)]  # What a second's wait costs in tokens.
    round_trip: Seconds
    longest_draft: DraftTokens  # It replaces the settings' `draft_tokens` and `depth`.
    # By sequence, for those that have their first update here.
    predictions: Annotated[
        dict[Number, Annotated[list[Count], Meta(max_length=MAX_PREDICTION_TOKENS)]],
        Meta(max_length=MAX_BATCH),
    ] = {}
    remembers: bool = False  # Whether one request's answer may be drafted for another.


class Release(_Message, frozen=True):
    sequence: Number


class Welcome(_Message, frozen=True):
    model: Label


class Refusal(_Message, frozen=True):
    reason: Label


class Drafts(_Message, frozen=True):
    """The drafts that a round asked for, in order."""

    round: Number
    drafts: Annotated[list[WireDraft], Meta(max_length=MAX_BATCH)]
    seconds: Seconds  # From reading the round to sending this.


class Speculations(_Message, frozen=True):
    """A sequence's speculation cache. It replaces any earlier one for the same round.

    An entry has no draft if the engine should ask for it and wait.
    """

    round: Number
    sequence: Number
    entries: Annotated[list[tuple[Outcome, WireDraft | None]], Meta(max_length=MAX_OUTCOMES)]


class Span(_Message, frozen=True):
    """A span for the timeline, on the worker's clock. `received` is when its round arrived."""

    round: Number
    received: Seconds
    name: Label
    start: Seconds
    end: Seconds
    rows: Number


class Alive(_Message, frozen=True):
    pass


ToWorker = Hello | DescribedHello | Round | PricedRound | Release
ToEngine = Welcome | Refusal | Drafts | Speculations | Span | Alive

_Side = TypeVar("_Side")
TO_WORKER: msgspec.msgpack.Decoder[ToWorker] = msgspec.msgpack.Decoder(ToWorker)
TO_ENGINE: msgspec.msgpack.Decoder[ToEngine] = msgspec.msgpack.Decoder(ToEngine)


def encode(message: ToWorker | ToEngine) -> bytes:
    version = 2 if isinstance(message, DescribedHello | PricedRound) else 1
    return b"foredraft/%d " % version + msgspec.msgpack.encode(message)


def decode(frames: list[bytes], decoder: "msgspec.msgpack.Decoder[_Side]") -> _Side:
    if len(frames) != 1 or not (version := re.match(rb"foredraft/(\d{1,9}) ", frames[0])):
        raise WireError("a message is not in foredraft's protocol")
    if not 1 <= int(version[1]) <= VERSION:
        raise WireError(
            f"protocol version {int(version[1])} met version {VERSION}; "
            "install the same foredraft on both hosts"
        )
    try:
        return decoder.decode(frames[0][version.end() :])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise WireError(f"a message is malformed: {error}") from None


def check_tokens(tokens: Sequence[int], vocabulary: int) -> None:
    if max(tokens, default=0) >= vocabulary:
        raise WireError(f"the token id {max(tokens)} is out of range")


def printable(text: str) -> str:
    """Text from another host, made safe for a terminal and short enough for a Label."""
    return "".join(char if char.isprintable() else "?" for char in text[:_LONGEST_LABEL])


def offer(text: str) -> str:
    """A Label that also says that this worker speaks version 2."""
    return printable(text)[: _LONGEST_LABEL - len(_OFFER)] + _OFFER


def is_offer(label: str) -> bool:
    return label.endswith(_OFFER)


def capped_prices(prices: Iterable[float]) -> list[float]:
    """The format allows no price above 1, so any excess is added to the rows that follow.

    No token gains at a price of 1, so the best draft never ends in such a row. Every draft that
    ends in another row keeps its total price. A worker therefore chooses as if there were no cap.
    """
    capped, excess = [], 0.0
    for price in prices:
        capped.append(min(price + excess, 1.0))
        excess = max(price + excess - 1, 0.0)
    return capped
