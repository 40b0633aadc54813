"""Renders a checkpoint's chat template in a sandbox, with the Jinja setup of transformers."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import meta
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from foredraft._text.chat.messages import Conversation
from foredraft._text.quoting import unquote
from foredraft._types.errors import OptionError
from foredraft._types.validation import user_path


def read_template(given: str) -> str:
    """Returns the text of the option chat_template, which is that text or the name of a file."""
    text = given
    if "{{" not in given and "{%" not in given:
        try:
            text = user_path(given).read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise OptionError(f"cannot read the chat template {given!r:.200}: {reason}") from None
    try:
        reads = meta.find_undeclared_variables(_environment().parse(text))
    except jinja2.TemplateSyntaxError as error:
        raise OptionError(f"line {error.lineno} of the chat template: {error.message}") from None
    if "messages" not in reads:
        raise OptionError("the chat template never reads the variable messages")
    return text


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
        self.texts = named_templates(text)
        self._special_tokens = special_tokens
        self._model = model

    def render(self, conversation: Conversation, options: Mapping[str, Any] | None) -> str:
        """Gives the messages to the default template as they are."""
        return self.run("default", conversation, (), options or {})

    def run(
        self,
        name: str,
        conversation: Conversation,
        tools: Sequence[Mapping[str, Any]],
        options: Mapping[str, Any],
    ) -> str:
        if "default" not in self.texts:
            raise OptionError(
                f"{self._model} has no chat template; give it plain text with generate(), --raw "
                "or /v1/completions, or a template with chat_template"
            )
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
            return _compile(self.texts[name]).render(variables)
        except Exception as error:  # A template is a program, and can fail in any way.
            reason = unquote(str(error))
            raise OptionError(f"the chat template of {self._model} failed: {reason}") from None


@lru_cache(maxsize=8)
def _compile(text: str) -> jinja2.Template:
    return _environment().from_string(text)


def _environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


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
