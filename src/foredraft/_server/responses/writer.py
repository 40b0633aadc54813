"""Writes a response's output items, whole or as the stream of their events."""

import json
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from foredraft._server.active_request import ActiveRequest
from foredraft._server.blocks import BlockEvent, BlockSplitter, OutputBlock, pack_thought
from foredraft._server.errors import ApiError, Json
from foredraft._server.protocol import new_id
from foredraft._server.responses.tools import CUSTOM_INPUT, OfferedTool
from foredraft._server.writer import event
from foredraft._types.results import Completion, Piece


class _ItemNames(NamedTuple):
    id_prefix: str
    text: str  # What events call the item's text.
    field: str  # The field that holds all of that text.


_ITEM_NAMES = {
    "reasoning": _ItemNames("rs_", "reasoning_text", "text"),
    "message": _ItemNames("msg_", "output_text", "text"),
    "function_call": _ItemNames("fc_", "function_call_arguments", "arguments"),
    "custom_tool_call": _ItemNames("ctc_", "custom_tool_call_input", "input"),
}
_INPUT_START = f'{{"{CUSTOM_INPUT}": "'
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u[dD][89abAB]\w\w\\u\w{4})*+'
)


class ItemsWriter:
    def __init__(
        self, settings: Json, tools: Mapping[str, OfferedTool], *, packs_thoughts: bool
    ) -> None:
        self._response: Json = settings | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        self._tools = tools
        self._packs_thoughts = packs_thoughts
        self._splitter = BlockSplitter()
        self._numbers = count()
        self._item: Json = {}  # The item that is being written, as it was when it began.
        self._texts: list[str] = []
        self._custom_input = _CustomInput()

    def whole(self, active: ActiveRequest, completions: Sequence[Completion]) -> Json:
        for step in self._splitter.push(completions[0]):
            list(self._events(step))
        return self._finish(active, completions[0])

    def begin(self, active: ActiveRequest) -> bytes:
        names = ("response.created", "response.in_progress")
        return b"".join(self._event({"type": name, "response": self._response}) for name in names)

    def write(self, active: ActiveRequest, index: int, piece: Piece) -> bytes:
        events = [each for step in self._splitter.push(piece) for each in self._events(step)]
        if piece.completion:
            response = self._finish(active, piece.completion)
            events.append({"type": f"response.{response['status']}", "response": response})
        return b"".join(map(self._event, events))

    def end(self, active: ActiveRequest) -> bytes:
        return b""

    def fail(self, error: ApiError) -> bytes:
        details = error.body["error"]
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failure = {"status": "failed", "error": {"code": code, "message": details["message"]}}
        # OpenAI's SDK raises an exception for an event only if it has the field "error".
        first = self._event(details | {"type": "error", "error": details})
        return first + self._event(
            {"type": "response.failed", "response": self._response | failure}
        )

    def _event(self, body: Json) -> bytes:
        return event(body | {"sequence_number": next(self._numbers)}, is_named=True)

    def _finish(self, active: ActiveRequest, completion: Completion) -> Json:
        counts = active.usage()
        usage = {
            "input_tokens": counts.prompt,
            "input_tokens_details": {"cached_tokens": counts.cached, "cache_write_tokens": 0},
            "output_tokens": counts.generated,
            "output_tokens_details": {"reasoning_tokens": counts.reasoning},
            "total_tokens": counts.prompt + counts.generated,
        }
        ending: Json = {"status": "completed", "completed_at": int(time.time())}
        if completion.finish_reason == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return self._response | ending | {"usage": usage}

    def _events(self, step: BlockEvent) -> Iterator[Json]:
        if step.step == "start":
            return self._start(step.block)
        return self._delta(step) if step.step == "delta" else self._stop(step.block)

    def _start(self, block: OutputBlock) -> Iterator[Json]:
        self._item, self._texts, self._custom_input = self._new_item(block), [], _CustomInput()
        yield {
            "type": "response.output_item.added",
            "output_index": block.index,
            "item": self._item,
        }
        if block.kind != "call":
            yield self._inside_item(block, "content_part.added") | {"part": self._part("")}

    def _delta(self, step: BlockEvent) -> Iterator[Json]:
        is_custom = self._item["type"] == "custom_tool_call"
        if delta := self._custom_input.push(step.delta) if is_custom else step.delta:
            self._texts.append(delta)
            yield self._inside_item(step.block, f"{self._names.text}.delta") | {"delta": delta}

    def _stop(self, block: OutputBlock) -> Iterator[Json]:
        text, names = "".join(self._texts), self._names
        item = self._item | {"status": "completed" if block.is_whole else "incomplete"}
        done = self._inside_item(block, f"{names.text}.done") | {names.field: text}
        if block.kind == "call":
            item[names.field] = text
            yield done | {"name": item["name"]}
        else:
            item["content"] = [self._part(text)]
            yield done
            yield self._inside_item(block, "content_part.done") | {"part": self._part(text)}
        if block.kind == "reasoning" and self._packs_thoughts:
            item["encrypted_content"] = pack_thought(text)
        self._response["output"] = [*self._response["output"], item]
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    @property
    def _names(self) -> _ItemNames:
        return _ITEM_NAMES[self._item["type"]]

    def _inside_item(self, block: OutputBlock, name: str) -> Json:
        body = {
            "type": f"response.{name}",
            "item_id": self._item["id"],
            "output_index": block.index,
        }
        if block.kind != "call":
            body["content_index"] = 0
        return body | ({"logprobs": []} if name.startswith("output_text") else {})

    def _part(self, text: str) -> Json:
        extra: Json = {"annotations": [], "logprobs": []} if self._item["type"] == "message" else {}
        return {"type": self._names.text, "text": text, **extra}

    def _new_item(self, block: OutputBlock) -> Json:
        item: Json
        if block.kind == "reasoning":
            item = {"type": "reasoning", "summary": [], "content": []}
        elif block.kind == "text":
            item = {"type": "message", "role": "assistant", "content": []}
        else:
            tool = self._tools[block.name]
            kind = "custom_tool_call" if tool.is_custom else "function_call"
            item = {"type": kind, "call_id": new_id("call_"), "name": tool.name}
            item[_ITEM_NAMES[kind].field] = ""
            if tool.namespace:
                item["namespace"] = tool.namespace
        return {"id": new_id(_ITEM_NAMES[item["type"]].id_prefix), **item, "status": "in_progress"}


class _CustomInput:
    """Takes the text of a custom tool's one argument out of its JSON, as that arrives."""

    def __init__(self) -> None:
        self._to_skip = len(_INPUT_START)
        self._held = ""

    def push(self, arguments: str) -> str:
        text = self._held + arguments[self._to_skip :]
        self._to_skip = max(0, self._to_skip - len(arguments))
        whole = _WHOLE_CHARACTERS.match(text)
        assert whole
        self._held = text[whole.end() :]
        # An escape may spell half of a surrogate pair, which UTF-8 cannot hold.
        return str(json.loads(f'"{whole[0]}"').encode(errors="replace").decode())
