"""Writes a message, whole or as the stream of its events, and errors in Anthropic's form."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec

from foredraft._server.active_request import ActiveRequest
from foredraft._server.blocks import BlockEvent, BlockSplitter, OutputBlock, pack_thought
from foredraft._server.errors import ApiError, Json
from foredraft._server.protocol import new_id
from foredraft._server.writer import event
from foredraft._types.results import Completion, Piece

NO_THREADS = "thread_unsupported_request"  # On this code, the SDK sends the whole conversation.

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_DELTAS = {  # The type and the field of each kind of block's delta.
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def anthropic_error(error: ApiError) -> Json:
    details = error.body["error"]
    # Anthropic's clients shorten a conversation when they see these words.
    start = "prompt is too long: " if details["code"] == "context_length_exceeded" else ""
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    body = {"type": kind, "message": start + details["message"]}
    if details["code"] == NO_THREADS:
        body["details"] = {"error_code": NO_THREADS}
    return {"type": "error", "error": body}


class MessageWriter:
    def __init__(self, model: str, max_tokens: int, *, omits_thoughts: bool) -> None:
        self._message = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        self._message["model"] = model
        self._max_tokens = max_tokens
        self._omits_thoughts = omits_thoughts
        self._splitter = BlockSplitter()
        self._has_begun = False

    def whole(self, active: ActiveRequest, completions: Sequence[Completion]) -> Json:
        [completion] = completions
        steps = [step for step in self._splitter.push(completion) if step.step == "stop"]
        content = [self._content(step.block, step.block.text) for step in steps]
        ending = self._ending(active, completion)
        return {**self._message, "content": content, **ending, "usage": _usage(active)}

    def begin(self, active: ActiveRequest) -> bytes:
        """The message starts with its first piece, when its use of the cache is known."""
        return event({"type": "ping"}, is_named=True)

    def write(self, active: ActiveRequest, index: int, piece: Piece) -> bytes:
        events: list[Json] = []
        if not self._has_begun:
            self._has_begun = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            message = {**self._message, **empty, "usage": _usage(active)}
            events.append({"type": "message_start", "message": message})
        events += [each for step in self._splitter.push(piece) for each in self._events(step)]
        if piece.completion:
            delta = self._ending(active, piece.completion)
            events.append({"type": "message_delta", "delta": delta, "usage": _usage(active)})
            events.append({"type": "message_stop"})
        return b"".join(event(each, is_named=True) for each in events)

    def end(self, active: ActiveRequest) -> bytes:
        return b""

    def fail(self, error: ApiError) -> bytes:
        return event(anthropic_error(error), is_named=True)

    def _events(self, step: BlockEvent) -> Iterator[Json]:
        block, place = step.block, {"index": step.block.index}
        is_thought = block.kind == "reasoning"
        if step.step == "start":
            content = self._content(block, "") | ({"signature": ""} if is_thought else {})
            yield {"type": "content_block_start", **place, "content_block": content}
        elif step.step == "stop":
            if is_thought:
                delta = {"type": "signature_delta", "signature": self._signature(block.text)}
                yield {"type": "content_block_delta", **place, "delta": delta}
            yield {"type": "content_block_stop", **place}
        elif not (is_thought and self._omits_thoughts):
            kind, name = _DELTAS[block.kind]
            yield {
                "type": "content_block_delta",
                **place,
                "delta": {"type": kind, name: step.delta},
            }

    def _content(self, block: OutputBlock, text: str) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": text}
        if block.kind == "reasoning":
            shown = "" if self._omits_thoughts else text
            return {"type": "thinking", "thinking": shown, "signature": self._signature(text)}
        arguments: object = {}
        with suppress(msgspec.DecodeError):  # The call has only begun, or was cut short.
            arguments = msgspec.json.decode(text, type=msgspec.Raw)
        return {"type": "tool_use", "id": new_id("toolu_"), "name": block.name, "input": arguments}

    def _signature(self, thought: str) -> str:
        """A thought that is not shown comes back in the next request by its signature."""
        return pack_thought(thought if self._omits_thoughts else "")

    def _ending(self, active: ActiveRequest, completion: Completion) -> Json:
        stop = active.sequences[0].output.matched_stop
        if completion.finish_reason == "length":
            is_at_limit = len(completion.token_ids) == self._max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif completion.finish_reason == "tool_calls":
            reason, stop = "tool_use", None
        else:
            reason = "stop_sequence" if stop else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}


def _usage(active: ActiveRequest) -> Json:
    """Unlike OpenAI's count of input tokens, this one leaves out those that were cached."""
    counts = active.usage()
    return {
        "input_tokens": counts.prompt - counts.cached,
        "cache_read_input_tokens": counts.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": counts.generated,
        "output_tokens_details": {"thinking_tokens": counts.reasoning},
    }
