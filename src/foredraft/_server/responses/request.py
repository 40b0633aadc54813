"""The request of /v1/responses."""

from typing import Annotated, Literal

from msgspec import Meta, field, structs, to_builtins

from foredraft._server import limits
from foredraft._server.adapting import chat_request, schema_format, unsupported
from foredraft._server.errors import ApiError, Json
from foredraft._server.protocol import NamedSchema, SamplingFields, StreamOptions, StrictStruct
from foredraft._server.request_body import convert, parse_fields
from foredraft._server.responses.items import messages_of
from foredraft._server.responses.tools import chat_tool_choice, offered_tools, qualified
from foredraft._server.responses.writer import ItemsWriter
from foredraft._server.writer import ParsedRequest
from foredraft._types.options import ReasoningEffort, Size

_STORED_STATE = ("previous_response_id", "conversation", "prompt", "background")


class ReasoningSettings(StrictStruct, omit_defaults=True):
    effort: ReasoningEffort | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None
    # The whole thought is returned, and no summary of it.
    summary: str | None = None
    generate_summary: str | None = None


class TextSettings(StrictStruct):
    format: Json | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class ResponsesRequest(SamplingFields, kw_only=True):
    input: str | Annotated[list[Json], Meta(min_length=1, max_length=4 * limits.MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Size | None = None
    tools: list[Json] = field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningSettings = field(default_factory=ReasoningSettings)
    text: TextSettings = field(default_factory=TextSettings)
    include: list[str] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)
    stream_options: StreamOptions | None = None
    truncation: Literal["auto", "disabled"] = "disabled"  # A prompt that is too long is an error.
    chat_template_kwargs: Json | None = None  # An extension to OpenAI's API.


def parse_request(fields: Json, model: str) -> ParsedRequest:
    for name in _STORED_STATE:
        if fields.get(name):
            raise unsupported(name, "this server stores no state; send the whole input each time")
    body = parse_fields(fields, ResponsesRequest)
    if "message.output_text.logprobs" in body.include:
        raise unsupported("include", "logprobs are given only by /v1/chat/completions")
    tools = list(offered_tools(body.tools))
    chat = chat_request(
        body,
        messages=_messages(body),
        max_tokens=body.max_output_tokens,
        tools=[tool.function for tool in tools],
        tool_choice=chat_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=_response_format(body.text.format),
        reasoning_effort=body.reasoning.effort,
        chat_template_kwargs=body.chat_template_kwargs,
        stream_options=to_builtins(body.stream_options) if body.stream else None,
    )
    writer = ItemsWriter(
        _echoed_settings(body) | {"model": model},
        {qualified(tool.namespace, tool.name): tool for tool in tools},
        packs_thoughts="reasoning.encrypted_content" in body.include,
    )
    return ParsedRequest(chat, writer)


def _messages(body: ResponsesRequest) -> list[Json]:
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if not ((messages := messages_of(items)) or body.instructions):
        raise ApiError(400, "input holds no message", param="input")
    if body.reasoning.context == "current_turn":
        asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
        for message in messages[: max(asked, default=0)]:
            message.pop("reasoning_content", None)
    if body.instructions:
        messages.insert(0, {"role": "system", "content": body.instructions})
    return messages


def _response_format(form: Json | None) -> Json | None:
    if not form or form.get("type") in ("text", "json_object"):
        return form
    if form.get("type") != "json_schema":
        raise unsupported("text.format.type", "expected text, json_object or json_schema")
    untyped = {name: value for name, value in form.items() if name != "type"}
    named = convert(untyped, NamedSchema, "text.format")
    return schema_format({"type": "object"} if named.schema is None else named.schema, named.strict)


def _echoed_settings(body: ResponsesRequest) -> Json:
    """A response repeats these."""
    names = (
        *("instructions", "max_output_tokens", "metadata", "parallel_tool_calls"),
        *("temperature", "top_p", "tool_choice", "tools"),
    )
    text = structs.asdict(body.text) | {"format": body.text.format or {"type": "text"}}
    fixed = {"previous_response_id": None, "store": False, "truncation": "disabled"}
    reasoning = {"effort": body.reasoning.effort, "summary": None}
    echoed = {name: getattr(body, name) for name in names}
    return echoed | fixed | {"text": text, "reasoning": reasoning}
