"""An answer as a series of blocks: its thought, its prose, and then each call.

The Responses and Messages APIs both stream these, each block with a start, deltas and a stop.
"""

import base64
import binascii
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple

from foredraft._types.results import Completion, Piece

BlockKind = Literal["reasoning", "text", "call"]

_PACKED_THOUGHT = "foredraft1."  # The number is the format's version, since clients store these.


@dataclass
class OutputBlock:
    index: int
    kind: BlockKind
    name: str = ""  # For a call, the tool's name.
    call_index: int = 0
    parts: list[str] = field(default_factory=list)
    is_whole: bool = False  # It stays false if the answer is cut short inside this block.

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlockEvent(NamedTuple):
    step: Literal["start", "delta", "stop"]
    block: OutputBlock
    delta: str = ""


class BlockSplitter:
    def __init__(self) -> None:
        self.blocks: list[OutputBlock] = []

    def push(self, output: Piece | Completion) -> Iterator[BlockEvent]:
        """Takes each piece of a stream in turn, or else the whole completion."""
        if output.reasoning:
            yield from self._add("reasoning", output.reasoning)
        if output.content:
            yield from self._add("text", output.content)
        for (index, name), parts in groupby(output.tool_calls, lambda c: (c.index, c.name)):
            yield from self._add("call", "".join(part.arguments for part in parts), name, index)
        completion = output if isinstance(output, Completion) else output.completion
        if completion and self.blocks:
            last = self.blocks[-1]
            endings = ["tool_calls"] if last.kind == "call" else ["stop"]
            last.is_whole = completion.finish_reason in endings
            yield BlockEvent("stop", last)

    def _add(
        self, kind: BlockKind, delta: str, name: str = "", call_index: int = 0
    ) -> Iterator[BlockEvent]:
        block = self.blocks[-1] if self.blocks else None
        if not block or (block.kind, block.call_index) != (kind, call_index):
            if block:
                block.is_whole = True
                yield BlockEvent("stop", block)
            self.blocks.append(block := OutputBlock(len(self.blocks), kind, name, call_index))
            yield BlockEvent("start", block)
        if delta:
            block.parts.append(delta)
            yield BlockEvent("delta", block, delta)


def pack_thought(thought: str) -> str:
    """A thought in a field that a client sends back without reading it. It is not encrypted."""
    return _PACKED_THOUGHT + base64.b64encode(thought.encode()).decode()


def unpack_thought(packed: str | None) -> str:
    """An empty string if another server wrote the field, since only that one can read it."""
    if not (packed and packed.startswith(_PACKED_THOUGHT)):
        return ""
    try:
        return base64.b64decode(packed.removeprefix(_PACKED_THOUGHT).encode()).decode()
    except (binascii.Error, UnicodeError):
        return ""
