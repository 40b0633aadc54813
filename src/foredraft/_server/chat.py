"""The request and the response format of /v1/chat/completions."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, json

from foredraft._engine.request import EngineRequest
from foredraft._runtime.service import EncodedPrompt
from foredraft._server import limits
from foredraft._server.errors import ApiError, Json
from foredraft._server.json_size import JsonSize
from foredraft._server.logprobs import (
    TokenToBytes,
    TopLogprobs,
    bytes_per_token,
    encoded,
    finite,
    token_text,
)
from foredraft._server.protocol import GenerationRequest, Preparation, StrictStruct, new_id
from foredraft._text.chat.renderer import ChatOptions
from foredraft._text.chat.tools import Tool, ToolChoice, ToolSet
from foredraft._types.options import ReasoningEffort, Size
from foredraft._types.results import Completion, Piece, TokenLogprob, ToolCall

_ROLES = ["system", "developer", "user", "assistant", "tool"]
# A message stays a dict, because templates read extra fields such as reasoning_content.
_MESSAGE_SCHEMA = {
    "required": ["role", "content"],
    "properties": {"role": {"enum": _ROLES}, "content": {"type": ["string", "array", "null"]}},
}
_ChatMessage = Annotated[dict[str, Any], Meta(extra_json_schema=_MESSAGE_SCHEMA)]
_LOGPROB_BYTES = 280  # The memory of one logprob, in the engine's records and as JSON.


class PredictionPart(StrictStruct):
    type: Literal["text"]
    text: str
    prompt_cache_breakpoint: Any = None  # OpenAI allows this on any text part. It has no effect.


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
    max_tokens: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None  # -1 sets no limit.
    max_completion_tokens: Size | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[list[Tool], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    prediction: Prediction | None = None
    reasoning_effort: ReasoningEffort | None = None
    # These fields are extensions to OpenAI's API.
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_tokens == 0:
            raise ApiError(400, "max_tokens cannot be 0", param="max_tokens", code="invalid_value")
        if self.continue_final_message and self.add_generation_prompt:
            problem = "continue_final_message cannot go with add_generation_prompt: true"
            raise ApiError(400, problem, param="add_generation_prompt")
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
        return super().has_grammar or bool(self.tools) or self.reasoning_effort == "none"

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

    def encode(self, preparation: Preparation) -> list[EncodedPrompt]:
        prompt = self.encode_messages(preparation)
        prediction = preparation.service.encode_prediction(
            self.prediction.text if self.prediction else None, preparation.abandoned
        )
        return [prompt, EncodedPrompt(preparation.claimed(prediction))]

    def encode_messages(self, preparation: Preparation, *, must_fit: bool = True) -> EncodedPrompt:
        preparation.claim.grow(
            4 * self.repeated_bytes + _arguments_size(self.messages).parsed_bytes
        )
        variables = dict(self.chat_template_kwargs or {})
        if self.add_generation_prompt is not None:
            variables["add_generation_prompt"] = self.add_generation_prompt
        options = ChatOptions(
            tool_set=ToolSet.of(self.tools, self.tool_choice, parallel=self.parallel_tool_calls),
            template_options=variables,
            reasoning_effort=self.reasoning_effort,
            continue_final_message=self.continue_final_message,
        )
        prompt = preparation.service.encode_chat(
            self.messages, options, preparation.abandoned, must_fit=must_fit
        )
        preparation.claimed(prompt.tokens)
        return prompt

    def choices(
        self, preparation: Preparation, prompts: list[EncodedPrompt]
    ) -> list["ChatChoiceFormatter"]:
        service, max_tokens = preparation.service, self.max_completion_tokens or self.max_tokens
        params = self.params(
            service,
            max_tokens=None if max_tokens == -1 else max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
        prompt, prediction = prompts
        request = service.inputs.make(
            prompt.tokens, params, prompt.context, preparation.abandoned, prediction.tokens
        )
        # A thought before JSON would keep the content from parsing.
        form = request.reply.form
        if is_inline := preparation.inline_reasoning and not form.has_answer_rule:
            reply = request.reply._replace(form=replace(form, text_has_thought=True))
            request = replace(request, reply=reply)
        to_bytes = service.inputs.token_to_bytes() if self.logprobs else None
        return [ChatChoiceFormatter(each, to_bytes, is_inline) for each in request.choices(self.n)]


class ChatChoiceFormatter:
    def __init__(
        self, request: EngineRequest, to_bytes: TokenToBytes | None, inline_reasoning: bool
    ) -> None:
        self.request = request
        self._inline_reasoning = inline_reasoning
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
        content_delta: Json = self._texts(piece)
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
        content = None if completion.tool_calls else ""
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        message |= self._texts(completion)
        if completion.tool_calls:
            message["tool_calls"] = [_call(c.name, c.arguments) for c in completion.tool_calls]
        return {
            "message": message,
            "logprobs": self._logprobs(completion.logprobs),
            "finish_reason": completion.finish_reason,
        }

    def _texts(self, output: Piece | Completion) -> Json:
        texts = {"reasoning_content": output.reasoning, "content": output.content}
        if self._inline_reasoning:
            texts = {"content": output.text}
        return {name: text for name, text in texts.items() if text}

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
        "id": new_id("call_"),
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }
