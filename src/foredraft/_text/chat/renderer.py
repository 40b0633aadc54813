"""Renders a conversation, and says what form the reply to it will have."""

import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from foredraft._text.calls.formats import HARMONY, HERMES, CallFormat
from foredraft._text.chat import history
from foredraft._text.chat.dialect import THOUGHT_FIELDS, Dialect
from foredraft._text.chat.messages import Conversation, Message, normalise
from foredraft._text.chat.tools import ToolSet
from foredraft._text.reply.thought import (
    GRANITE_THINK,
    HARMONY_ANALYSIS,
    THINK,
    Stage,
    ThoughtFormat,
)
from foredraft._text.tokenizer import Tokenizer
from foredraft._types.errors import OptionError
from foredraft._types.options import ReasoningEffort
from foredraft._types.validation import checked

# A template with levels of its own has these three. For any other, a level limits the thought.
_TEMPLATE_LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_EFFORT_TOKENS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_EMPTY_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}


@dataclass(frozen=True, kw_only=True)
class ChatOptions:
    tool_set: ToolSet | None = None
    template_options: Mapping[str, Any] | None = None
    reasoning_effort: ReasoningEffort | None = None
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        checked("reasoning_effort", self.reasoning_effort, ReasoningEffort | None)
        checked("continue_final_message", self.continue_final_message, bool)


@dataclass(frozen=True, kw_only=True)
class ReplyContext:
    """What a prompt implies for its reply. The defaults are those of a raw prompt."""

    tool_set: ToolSet | None = None
    call_format: CallFormat = HERMES
    thought_format: ThoughtFormat | None = None
    stage: Stage = Stage.START  # Where the prompt ends.
    max_reasoning_tokens: int | None = None
    has_begun: bool = False  # Whether the prompt ends inside the answer.


class RenderedChat(NamedTuple):
    text: str
    context: ReplyContext


class ChatRenderer:
    def __init__(self, tokenizer: Tokenizer, *, quotes_special_tokens: bool = True) -> None:
        self._tokenizer = tokenizer
        self._quotes = quotes_special_tokens

    def render(self, messages: Sequence[Message], options: ChatOptions) -> RenderedChat:
        tools = options.tool_set.offered if options.tool_set else []
        dialect = self._tool_dialect if tools else self._dialect
        conversation = normalise(messages, knows_developer=dialect.knows_developer)
        variables = _effort_variables(options.reasoning_effort, dialect)
        variables |= checked("template_options", options.template_options or {}, dict[str, Any])
        continued = _take_continued(conversation) if options.continue_final_message else None
        if continued is not None:
            # Templates close the last message, and may trim it. So it is cut at a random ending.
            ending = secrets.token_hex(16)
            conversation[-1]["content"] += ending
            variables["add_generation_prompt"] = False
        if self._quotes:
            conversation, tools, variables = self._quoted(conversation, tools, variables, dialect)
        text = _render(conversation, tools, variables, dialect)
        if continued is not None:
            text, found, _ = text.partition(ending)
            if not found:
                raise OptionError(
                    "the chat template leaves out the message that is to be continued"
                )
        return RenderedChat(text, self._context(text, continued, options, variables, dialect))

    def raw_context(self, ending: str) -> ReplyContext:
        """The context for a raw prompt with this ending, if its thought is to be limited."""
        form = self._dialect.thought_format or THINK
        return ReplyContext(thought_format=form, stage=_stage_after(ending, None, form))

    @cached_property
    def _dialect(self) -> Dialect:
        return self._dialect_of("default")

    @cached_property
    def _tool_dialect(self) -> Dialect:
        if "tool_use" in self._tokenizer.template.texts:
            dialect = self._dialect_of("tool_use")
            if dialect.own_call_format:
                return dialect
        return self._dialect

    def _dialect_of(self, name: str) -> Dialect:
        template = self._tokenizer.template
        source = template.texts.get(name, "")
        return Dialect(source, partial(template.run, name), self._tokenizer.added_tokens)

    def _quoted(
        self,
        conversation: Conversation,
        tools: list[dict[str, Any]],
        variables: dict[str, Any],
        dialect: Dialect,
    ) -> tuple[Conversation, list[dict[str, Any]], dict[str, Any]]:
        """An assistant's content keeps the tags of thoughts and calls, which belong there."""
        quote = self._tokenizer.quoter.quote
        answers = [each["content"] for each in conversation if each["role"] == "assistant"]
        conversation, tools, documents = quote([conversation, tools, variables.get("documents")])
        quoted = [each for each in conversation if each["role"] == "assistant"]
        for message, answer in zip(quoted, answers, strict=True):
            if message["content"] != answer:
                message["content"] = quote(answer, keep=_content_tags(dialect))
        return conversation, tools, variables | ({"documents": documents} if documents else {})

    def _context(
        self,
        text: str,
        continued: str | None,
        options: ChatOptions,
        variables: Mapping[str, Any],
        dialect: Dialect,
    ) -> ReplyContext:
        form = dialect.thought_format
        if form is GRANITE_THINK and not variables.get("thinking"):
            form = None  # Its tags are text, which a schema would otherwise have to let pass.
        if form is None and text.rstrip().endswith(THINK.opening):
            form = THINK
        stage = _stage_after(text, continued, form) if form else Stage.ANSWER
        calls = HARMONY if form is HARMONY_ANALYSIS else HERMES
        effort = options.reasoning_effort
        is_limited = effort == "none" or not dialect.reads("reasoning_effort")
        return ReplyContext(
            tool_set=options.tool_set,
            call_format=(options.tool_set and dialect.own_call_format) or calls,
            thought_format=form,
            stage=stage,
            max_reasoning_tokens=_EFFORT_TOKENS.get(effort or "") if is_limited else None,
            has_begun=continued is not None and stage is Stage.ANSWER,
        )


def _effort_variables(effort: ReasoningEffort | None, dialect: Dialect) -> dict[str, Any]:
    if effort is None:
        return {}
    variables: dict[str, Any] = {
        name: effort != "none" for name in _THINKING_SWITCHES if dialect.reads(name)
    }
    return variables | {"reasoning_effort": _TEMPLATE_LEVELS.get(effort, effort)}


def _take_continued(conversation: Conversation) -> str | None:
    """The text to continue. An empty last message is removed, since the reply begins it anyway."""
    last = conversation[-1]
    if last["role"] != "assistant" or "tool_calls" in last:
        raise OptionError("continue_final_message needs a last message of the assistant's prose")
    if last["content"] or any(map(last.get, THOUGHT_FIELDS)) or len(conversation) == 1:
        return str(last["content"])
    conversation.pop()
    return None


def _content_tags(dialect: Dialect) -> list[str]:
    if dialect.thought_format is HARMONY_ANALYSIS:  # Its tags would begin another message.
        return []
    calls, thought = dialect.own_call_format, dialect.thought_format
    return [*(calls.tags + calls.syntax.tags if calls else ()), *(thought.tags if thought else ())]


def _render(
    conversation: Conversation,
    tools: list[dict[str, Any]],
    variables: dict[str, Any],
    dialect: Dialect,
) -> str:
    """If the template refuses, it is tried once more with what templates commonly insist on."""
    conversation = history.adapt(conversation, tools, dialect)
    shown = tools if tools and dialect.own_call_format else []
    try:
        return dialect.render(conversation, shown, variables)
    except OptionError:
        whole = [tool | {"function": _EMPTY_FUNCTION | tool["function"]} for tool in shown]
        turns = history.alternating(conversation)
        # Changing as little as possible keeps the start of the prompt the same for later turns.
        for attempt in ((turns, shown), (conversation, whole), (turns, whole)):
            if attempt != (conversation, shown):
                with suppress(OptionError):
                    return dialect.render(*attempt, variables)
        raise


def _stage_after(text: str, continued: str | None, form: ThoughtFormat) -> Stage:
    if continued is not None:
        is_open = continued.rfind(form.opening) > continued.rfind(form.closing)
        return Stage.THOUGHT if is_open else Stage.ANSWER
    text = text[-256:].rstrip()
    if text.endswith(form.opening):
        return Stage.THOUGHT
    # A template turns thinking off by writing an empty thought.
    is_closed = text.removesuffix(form.closing).rstrip().endswith(form.opening)
    return Stage.ANSWER if is_closed else Stage.START
