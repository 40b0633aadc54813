"""The requests of /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field, json

from foredraft._server import limits
from foredraft._server.adapting import chat_request, function_tool, schema_format, unsupported
from foredraft._server.chat import ChatCompletionRequest
from foredraft._server.errors import ApiError, Json
from foredraft._server.messages.content import Content, InputMessage, chat_messages
from foredraft._server.messages.writer import NO_THREADS, MessageWriter
from foredraft._server.protocol import SamplingFields, StopStrings, StrictStruct
from foredraft._server.request_body import convert, parse_fields
from foredraft._server.writer import ParsedRequest
from foredraft._types.options import Count, ReasoningEffort, Size


class _ClientTool(Struct):
    name: str
    input_schema: Json
    description: str | None = None
    strict: bool | None = None
    input_examples: list[Json] | None = None


class ToolUseChoice(StrictStruct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingSettings(Struct):
    """Anthropic's other fields are ignored. They concern signatures, which are not checked."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None
    display: str | None = None  # Unless it is "omitted", the whole thought is shown.


class OutputFormat(StrictStruct):
    type: Literal["json_schema"]
    schema: Json
    strict: bool = True  # Anthropic's answers always fit. This field is an extension.


class OutputSettings(StrictStruct):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class TokenCountRequest(SamplingFields, kw_only=True):
    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=limits.MESSAGES)]
    system: Content = ""
    max_tokens: Size | None = None
    stop_sequences: StopStrings | None = None
    tools: list[Json] = field(default_factory=list)
    tool_choice: ToolUseChoice = field(default_factory=ToolUseChoice)
    thinking: ThinkingSettings | None = None
    output_config: OutputSettings = field(default_factory=OutputSettings)
    output_format: OutputFormat | None = None  # The earlier name of output_config.format.
    chat_template_kwargs: Json | None = None  # An extension to Anthropic's API.

    def chat(self) -> ChatCompletionRequest:
        messages = chat_messages(self.system, self.messages)
        form, thinking = self.output_config.format or self.output_format, self.thinking
        is_off = thinking and thinking.type == "disabled"
        switch = {"enable_thinking": True, "thinking": True} if thinking and not is_off else {}
        last = messages[-1]
        return chat_request(
            self,
            messages=messages,
            continue_final_message=last["role"] == "assistant" and "tool_calls" not in last,
            max_tokens=self.max_tokens,
            stop=[*(self.stop_sequences or ()), *self.stop_strings],
            tools=[_function(tool, f"tools[{index}]") for index, tool in enumerate(self.tools)],
            tool_choice=_chat_tool_choice(self.tool_choice),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            response_format=schema_format(form.schema, form.strict) if form else None,
            reasoning_effort="none" if is_off else self.output_config.effort,
            max_reasoning_tokens=thinking.budget_tokens if thinking else None,
            chat_template_kwargs=switch | (self.chat_template_kwargs or {}),
        )


class MessagesRequest(TokenCountRequest, kw_only=True):
    max_tokens: Size


def parse_request(fields: Json, model: str) -> ParsedRequest:
    if fields.get("thread"):
        message = "thread: this server stores no state; send all the messages each time"
        raise ApiError(400, message, param="thread", code=NO_THREADS)
    body = parse_fields(fields, MessagesRequest)
    omits_thoughts = bool(body.thinking and body.thinking.display == "omitted")
    writer = MessageWriter(model, body.max_tokens, omits_thoughts=omits_thoughts)
    return ParsedRequest(body.chat(), writer)


def _function(given: Json, path: str) -> Json:
    if (kind := given.get("type")) not in (None, "custom"):
        raise unsupported(path, f"the tool {kind!r:.60} is hosted or built in; use a custom tool")
    tool = convert(given, _ClientTool, path)
    if tool.input_examples:
        examples = json.encode(tool.input_examples).decode()
        tool.description = f"{tool.description or ''}\nExamples of its input: {examples}".lstrip()
    return function_tool(path, tool.name, tool.description, tool.input_schema, tool.strict)


def _chat_tool_choice(choice: ToolUseChoice) -> str | Json:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if not choice.name:
        raise ApiError(400, "tool_choice.name is required", param="tool_choice.name")
    return {"type": "function", "function": {"name": choice.name}}
