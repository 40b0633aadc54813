"""The messages to and from a grammar process. Each is a 4-byte length, and then MessagePack."""

import msgspec
from msgspec import Struct

HEADER_BYTES = 4


class _GrammarMessage(Struct, frozen=True, tag=True, array_like=True):
    pass


class Compile(_GrammarMessage, frozen=True):
    """The first message, which has no reply of its own."""

    lark: str
    cpu_seconds: float  # The limit for compiling, and again for each mask.
    memory_bytes: int


class MaskQuery(_GrammarMessage, frozen=True):
    """Asks for the mask after the first `keep` tokens of the previous query, and then `tokens`."""

    keep: int
    tokens: list[int]


class VocabularyQuery(_GrammarMessage, frozen=True):
    """Takes the place of Compile, in a process that has no other job."""


class MaskBits(_GrammarMessage, frozen=True):
    bits: bytes  # Empty if the tokens break the grammar.


class Vocabulary(_GrammarMessage, frozen=True):
    token_bytes: list[bytes]
    matched_by_id: frozenset[int]  # A grammar matches these tokens by id, and never by their text.


class GrammarRefusal(_GrammarMessage, frozen=True):
    message: str  # For the user.


class ProcessEnded(_GrammarMessage, frozen=True):
    """The fork server sends this in the name of a process that has ended."""

    signal: int = 0  # 0 if no signal is known to have ended it.


Query = Compile | MaskQuery | VocabularyQuery
Reply = MaskBits | Vocabulary | GrammarRefusal | ProcessEnded

QUERIES: msgspec.msgpack.Decoder[Query] = msgspec.msgpack.Decoder(Query)
REPLIES: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)


def framed(message: Query | Reply) -> bytes:
    data = msgspec.msgpack.encode(message)
    return len(data).to_bytes(HEADER_BYTES) + data
