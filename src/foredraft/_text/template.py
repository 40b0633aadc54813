"""Renders a checkpoint's chat template, in a sandbox, in the dialect that transformers defines."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from foredraft._errors import OptionError
from foredraft._options import checked

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, text: object, model: str) -> None:
        if isinstance(text, list):  # Several templates, by name.
            named = {item.get("name"): item.get("template") for item in text if type(item) is dict}
            text = named.get("default")
        self._text = text if isinstance(text, str) else None
        self._model = model

    def render(
        self,
        messages: Sequence[Message],
        special_tokens: Mapping[str, str],
        options: Mapping[str, Any] | None,
    ) -> str:
        if self._text is None:
            raise OptionError(
                f"{self._model} has no chat template; give it plain text with generate() or --raw"
            )
        variables = {
            **special_tokens,
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
            **checked("template_options", options or {}, dict[str, Any]),
            "messages": _checked_messages(messages),
        }
        try:
            return self._compiled.render(variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise OptionError(f"the chat template of {self._model} failed: {error}") from None

    @cached_property
    def _compiled(self) -> jinja2.Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        return environment.from_string(self._text or "")


def _checked_messages(messages: object) -> list[dict[str, Any]]:
    conversation: list[dict[str, Any]] = checked("a conversation", messages, list[dict[str, Any]])
    if not conversation:
        raise OptionError("the conversation is empty")
    for number, message in enumerate(conversation, 1):
        for key in ("role", "content"):
            checked(f"the {key} of message {number}", message.get(key), str)
    return conversation


class _GenerationTag(Extension):
    """Marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, **options: Any) -> str:
    """Unlike Jinja's own filter, this escapes neither HTML nor other scripts."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
