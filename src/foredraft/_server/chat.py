"""The request and the response format of /v1/chat/completions."""

import secrets
from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, json

from foredraft._engine.request import EngineRequest
from foredraft._server import limits
from foredraft._server.errors import ApiError, Json
from foredraft._server.json_size import JsonSize
from foredraft._server.protocol import (
    GenerationRequest,
    Preparation,
    StrictStruct,
    TokenToBytes,
    TopLogprobs,
    bytes_per_token,
    encoded,
    finite,
    token_text,
)
from foredraft._text.tools import Tool, ToolChoice, ToolSet
from foredraft._types.options import Size
from foredraft._types.results import Completion, Piece, TokenLogprob, ToolCall

_ROLES = ["system", "developer", "user", "assistant", "tool"]
# A message stays a dict, because templates read extra fields such as reasoning_content.
_MESSAGE_SCHEMA = {
    "required": ["role", "content"],
    "properties": {"role": {"enum": _ROLES}, "content": {"type": ["string", "array", "null"]}},
}
_ChatMessage = Annotated[dict[str, Any], Meta(extra_json_schema=_MESSAGE_SCHEMA)]
_LOGPROB_BYTES = 280


class PredictionPart(StrictStruct):
    type: Literal["text"]
    text: str


class Prediction(StrictStruct):
    type: Literal["content"]
    content: str | list[PredictionPart]

    @property
    def text(self) -> str:
        content = self.content
        return content if isinstance(content, str) else "".join(part.text for part in content)


class ChatCompletionRequest(GenerationRequest, kw_only=True):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    messages: Annotated[list[_ChatMessage], Meta(min_length=1, max_length=limits.MESSAGES)]
    max_tokens: Size | None = None
    max_completion_tokens: Size | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[list[Tool], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    prediction: Prediction | None = None
    chat_template_kwargs: dict[str, Any] | None = None  # An extension to OpenAI's API.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs: true", param="top_logprobs")
        for index, message in enumerate(self.messages):
            if message.get("role") not in _ROLES:
                name = f"messages[{index}].role"
                raise ApiError(400, f"{name} must be one of {', '.join(_ROLES)}", param=name)
        if self.repeated_bytes > limits.TEMPLATE_OPTION_BYTES:
            raise ApiError(
                400,
                "the size of chat_template_kwargs times the number of messages is over the limit "
                f"of {limits.TEMPLATE_OPTION_BYTES} bytes",
                param="chat_template_kwargs",
            )

    @property
    def has_grammar(self) -> bool:
        return super().has_grammar or bool(self.tools)

    @property
    def has_logprobs(self) -> bool:
        return self.logprobs

    @property
    def has_prediction(self) -> bool:
        return self.prediction is not None

    @property
    def repeated_bytes(self) -> int:
        """A template may write a variable, such as eos_token, for every message."""
        options = self.chat_template_kwargs or {}
        repeated = [value for name, value in options.items() if name != "documents"]
        return len(json.encode(repeated)) * len(self.messages)

    def encode(self, preparation: Preparation) -> list[list[int]]:
        preparation.claim.grow(
            4 * self.repeated_bytes + _arguments_size(self.messages).parsed_bytes
        )
        prompt = preparation.service.encode_chat(
            self.messages, self._tool_set(), self.chat_template_kwargs, preparation.abandoned
        )
        prediction = preparation.service.encode_prediction(
            self.prediction.text if self.prediction else None, preparation.abandoned
        )
        return [preparation.claimed(prompt), preparation.claimed(prediction)]

    def choices(
        self, preparation: Preparation, prompts: list[list[int]]
    ) -> list["ChatChoiceFormatter"]:
        service = preparation.service
        params = self.params(
            service,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        prompt, prediction = prompts
        request = service.inputs.make(
            prompt, params, self._tool_set(), preparation.abandoned, prediction
        )
        to_bytes = service.inputs.token_to_bytes() if self.logprobs else None
        return [ChatChoiceFormatter(each, to_bytes) for each in request.choices(self.n)]

    def _tool_set(self) -> ToolSet | None:
        return ToolSet.of(self.tools, self.tool_choice, parallel=self.parallel_tool_calls)


class ChatChoiceFormatter:
    def __init__(self, request: EngineRequest, to_bytes: TokenToBytes | None) -> None:
        self.request = request
        self.echo_bytes = 0
        self.token_bytes = bytes_per_token(request.logprobs, _LOGPROB_BYTES)
        self._to_bytes = to_bytes
        self._has_begun = False
        self._calls_begun = 0

    def deltas(self, piece: Piece) -> list[Json]:
        deltas = []
        if not self._has_begun:
            self._has_begun = True
            deltas.append(_delta({"role": "assistant", "content": ""}))
        content_delta: Json = {"content": piece.text} if piece.text else {}
        if piece.tool_calls:
            by_call = groupby(piece.tool_calls, lambda part: part.index)
            content_delta["tool_calls"] = [self._call_delta(list(parts)) for _, parts in by_call]
        logprobs = self._logprobs(piece.logprobs)
        if content_delta or (logprobs and logprobs["content"]):
            deltas.append(_delta(content_delta) | {"logprobs": logprobs})
        if piece.completion:
            deltas.append(_delta({}) | {"finish_reason": piece.completion.finish_reason})
        return deltas

    def full(self, completion: Completion) -> Json:
        message: Json = {"role": "assistant", "content": completion.text, "refusal": None}
        if completion.tool_calls:
            message["content"] = completion.text or None
            message["tool_calls"] = [_call(c.name, c.arguments) for c in completion.tool_calls]
        return {
            "message": message,
            "logprobs": self._logprobs(completion.logprobs),
            "finish_reason": completion.finish_reason,
        }

    def _call_delta(self, parts: list[ToolCall]) -> Json:
        index, arguments = parts[0].index, "".join(part.arguments for part in parts)
        if index < self._calls_begun:
            return {"index": index, "function": {"arguments": arguments}}
        self._calls_begun += 1
        return {"index": index, **_call(parts[0].name, arguments)}

    def _logprobs(self, logprobs: Sequence[TokenLogprob] | None) -> Json | None:
        if logprobs is None or not (to_bytes := self._to_bytes):
            return None

        def entry(token: int, logprob: float) -> Json:
            data = to_bytes(token)
            return {"token": token_text(data), "logprob": finite(logprob), "bytes": list(data)}

        content = [
            encoded(
                entry(each.token_id, each.logprob)
                | {"top_logprobs": [entry(*other) for other in each.top.items()]}
            )
            for each in logprobs
            if each.token_id not in self.request.stop_tokens  # A stop token is not in the content.
        ]
        return {"content": content, "refusal": None}


def _arguments_size(messages: list[Json]) -> JsonSize:
    """Earlier calls' arguments are JSON inside strings, which is parsed for the template."""
    total = JsonSize()
    for message in messages:
        calls = message.get("tool_calls")
        for call in calls if isinstance(calls, list) else ():
            match call:
                case {"function": {"arguments": str(arguments)}}:
                    total.add_text(arguments.encode())
                    total.check()
    return total


def _delta(content_delta: Json) -> Json:
    return {"delta": content_delta, "logprobs": None, "finish_reason": None}


def _call(name: str, arguments: str) -> Json:
    return {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
