"""Renders a checkpoint's chat template in a sandbox, with the Jinja setup of transformers."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from foredraft._text.calls import BARE, TAGGED, CallFormat
from foredraft._text.messages import Conversation, Message, normalise, tools_as_text
from foredraft._types.errors import OptionError
from foredraft._types.validation import checked

# Rendering this sample shows whether a template supports tools, and in which call format.
_SAMPLE_CALL = {"name": "sample", "arguments": {"key": 1}}
_SAMPLE_TOOL = {
    "name": "sample",
    "description": "a sample tool",
    "parameters": {"type": "object", "properties": {}},
}
_SAMPLE_MESSAGES = [
    {"role": "user", "content": "Call it."},
    {"role": "assistant", "tool_calls": [{"id": "call00001", "function": _SAMPLE_CALL}]},
]


def named_templates(stored: object) -> dict[str, str]:
    """Reads a chat_template setting: one template, or several in a list or an object."""
    named = stored if isinstance(stored, dict) else {"default": stored}
    if isinstance(stored, list):
        named = {
            str(each.get("name")): each.get("template") for each in stored if type(each) is dict
        }
    return {name: text for name, text in named.items() if isinstance(text, str)}


class ChatTemplate:
    def __init__(self, text: object, special_tokens: Mapping[str, str], model: str) -> None:
        self._texts = named_templates(text)
        self._special_tokens = special_tokens
        self._model = model

    @property
    def call_format(self) -> CallFormat:
        return self._own_call_format or TAGGED

    def render(
        self,
        messages: Sequence[Message],
        options: Mapping[str, Any] | None,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> str:
        if "default" not in self._texts:
            raise OptionError(
                f"{self._model} has no chat template; give it plain text with generate(), --raw "
                "or /v1/completions"
            )
        knows_developer = "developer" in self._text_for(
            tools if tools and self._own_call_format else ()
        )
        conversation = normalise(messages, knows_developer=knows_developer)
        has_calls = any("tool_calls" in message for message in conversation)
        if (tools or has_calls) and not self._own_call_format:
            conversation, tools = tools_as_text(conversation, tools), ()
        variables = checked("template_options", options or {}, dict[str, Any])
        return self._run(conversation, tools, variables)

    @cached_property
    def _own_call_format(self) -> CallFormat | None:
        """The format in which the template writes calls, or None if it uses no known format."""
        conversation = normalise(_SAMPLE_MESSAGES, knows_developer=False)
        try:
            text = self._run(conversation, [{"type": "function", "function": _SAMPLE_TOOL}], {})
        except OptionError:
            return None
        if "a sample tool" not in text:
            return None
        if TAGGED.opening in text and '"arguments": {"key": 1}' in text:
            return TAGGED
        return BARE if BARE.write("sample", '{"key": 1}') in text else None

    def _text_for(self, tools: Sequence[Mapping[str, Any]]) -> str:
        return self._texts["tool_use" if tools and "tool_use" in self._texts else "default"]

    def _run(
        self,
        conversation: Conversation,
        tools: Sequence[Mapping[str, Any]],
        options: dict[str, Any],
    ) -> str:
        variables = {
            **self._special_tokens,
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
            **options,
            **({"tools": tools} if tools else {}),
            "messages": conversation,
        }
        try:
            return _compile(self._text_for(tools)).render(variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise OptionError(f"the chat template of {self._model} failed: {error}") from None


@lru_cache(maxsize=8)
def _compile(text: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment.from_string(text)


class _GenerationTag(Extension):
    """Accepts {% generation %}, which marks the assistant's text for training, and ignores it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, **options: Any) -> str:
    """Unlike Jinja's own filter, this escapes neither HTML nor non-ASCII characters."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
