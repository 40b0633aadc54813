"""A checkpoint's tokenizer, with its special tokens and chat template."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from foredraft._errors import ForedraftError, OptionError
from foredraft._model.source import Source
from foredraft._text.template import ChatTemplate, Message

_SPECIAL_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")


class Tokenizer:
    def __init__(self, source: Source) -> None:
        path = source.require("tokenizer.json")
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing more specific.
            raise ForedraftError(f"{path} is not a valid tokenizer: {error}") from None
        # Settings left over from training would cut or pad prompts without a word.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

        config = source.read_json("tokenizer_config.json")
        if "eos_token" not in config:
            config |= source.read_json("special_tokens_map.json")
        self._special = {role: text for role in _SPECIAL_ROLES if (text := _text_of(config, role))}
        inline = config.get("chat_template")
        separate = source.read_text("chat_template.jinja", download=inline is None)
        self._template = ChatTemplate(separate or inline, source.name)

    @property
    def end_tokens(self) -> frozenset[int]:
        token = self._special_id("eos_token")
        return frozenset([] if token is None else [token])

    @property
    def special_tokens(self) -> dict[str, int]:
        """Those that `decode` leaves out."""
        added = self._tokenizer.get_added_tokens_decoder()
        return {token.content: id_ for id_, token in added.items() if token.special}

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers whose ids mean the same."""
        vocabulary = sorted(self._tokenizer.get_vocab().items())
        return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()

    def encode(self, text: str) -> list[int]:
        bare, complete = self._encode(text, False), self._encode(text, True)
        first = [self._special_id("bos_token")]
        begins_twice = bare[:1] == first and complete[: len(bare) + 1] == first + bare
        return complete[1:] if begins_twice else complete

    def encode_chat(
        self, messages: Sequence[Message], template_options: Mapping[str, Any] | None
    ) -> list[int]:
        # The template writes whichever special tokens the model was trained with.
        return self._encode(self._template.render(messages, self._special, template_options), False)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise OptionError(
                f"the prompt is not valid Unicode at character {error.start}; save it as UTF-8"
            ) from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def _special_id(self, role: str) -> int | None:
        return self._tokenizer.token_to_id(self._special[role]) if role in self._special else None


def _text_of(config: dict[str, Any], role: str) -> str | None:
    token = config.get(role)
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
