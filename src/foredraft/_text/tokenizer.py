"""A checkpoint's tokenizer, with its special tokens and chat template."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import tokenizers

from foredraft._checkpoint.files import CheckpointFiles
from foredraft._checkpoint.gguf_file import GgufFile
from foredraft._checkpoint.source import CheckpointSource
from foredraft._text.chat.template import ChatTemplate, named_templates
from foredraft._text.gguf_tokenizer import read_tokenizer
from foredraft._text.quoting import SpecialTokenQuoter, is_quoted
from foredraft._types.errors import ForedraftError, OptionError

_SPECIAL_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token")
# Where save_pretrained writes the two named templates that are ever chosen.
TEMPLATE_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
# These end a turn of calls in Llama 3, Harmony and Gemma 4. Not every checkpoint lists them.
_CALL_ENDS = ("<|eom_id|>", "<|call|>", "<|tool_response>")
_CACHED_SPELLINGS = 1 << 12
# BPE keeps a cache of words for each thread. At its default size, 64 threads would take 200 MB.
_CACHED_WORDS = 1000


class Tokenizer:
    def __init__(self, source: CheckpointSource, chat_template: str | None = None) -> None:
        """`chat_template` is the text of a template that replaces the checkpoint's."""
        try:
            self._tokenizer, config = (
                read_tokenizer(source) if isinstance(source, GgufFile) else _read_files(source)
            )
        except (ForedraftError, KeyboardInterrupt, SystemExit):
            raise
        # tokenizers raises plain Exception, and a Rust panic is a BaseException.
        except BaseException as error:
            where = "the tokenizer" if isinstance(source, GgufFile) else "tokenizer.json"
            raise ForedraftError(f"{where} of {source.name} is not valid: {error}") from None
        # Settings left over from training would silently truncate or pad prompts.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        if isinstance(model := self._tokenizer.model, tokenizers.models.BPE):
            model._resize_cache(_CACHED_WORDS)  # tokenizers has no public way to do this.
        self._special = {role: text for role in _SPECIAL_ROLES if (text := _text_of(config, role))}
        templates = chat_template or config.get("chat_template")
        self.template = ChatTemplate(templates, self._special, source.name)
        # This gives a token's text as it reads in the middle of a text.
        self.spell = lru_cache(_CACHED_SPELLINGS)(partial(_spell, self._tokenizer))

    @property
    def end_tokens(self) -> frozenset[int]:
        tokens = [self._special_id("eos_token"), *map(self.special_tokens.get, _CALL_ENDS)]
        return frozenset(token for token in tokens if token is not None)

    @property
    def bos_token(self) -> int | None:
        return self._special_id("bos_token")

    @property
    def size(self) -> int:
        return int(self._tokenizer.get_vocab_size())

    @cached_property
    def longest_token(self) -> int:
        """An upper bound on the characters in one token."""
        return max(map(len, self._tokenizer.get_vocab()))

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        added = self._tokenizer.get_added_tokens_decoder()
        return {token.content: id_ for id_, token in added.items()}

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """The added tokens that `decode` leaves out."""
        added = self._tokenizer.get_added_tokens_decoder()
        return {token.content: id_ for id_, token in added.items() if token.special}

    @cached_property
    def quoter(self) -> SpecialTokenQuoter:
        return SpecialTokenQuoter(self._tokenizer)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for tokenizers whose ids stand for the same text.

        Added tokens are left out, because they differ between the models of one family.
        """
        vocabulary = sorted(self._ordinary_tokens().items())
        return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()

    def has_same_tokens(self, other: "Tokenizer") -> bool:
        """Whether the fingerprints are equal. This is much quicker than making them."""
        return other is self or self._ordinary_tokens() == other._ordinary_tokens()

    def serialized(self) -> str:
        return str(self._tokenizer.to_str())

    def encode(self, text: str) -> list[int]:
        """Encodes with special tokens such as BOS, but adds no BOS if the text begins with one."""
        if is_quoted(text):
            return self.encode("") + self.encode_rendered(text)
        encoding = self._encode(text, True)
        tokens, is_added = list(encoding.ids), [each is None for each in encoding.sequence_ids[:2]]
        begins_twice = (
            is_added == [True, False] and tokens[:2] == [self._special_id("bos_token")] * 2
        )
        return tokens[1:] if begins_twice else tokens

    def encode_rendered(self, text: str) -> list[int]:
        """Encodes without adding special tokens, because a chat template writes its own."""
        if is_quoted(text):
            return self.quoter.encode(_checked_unicode(text))
        return list(self._encode(text, False).ids)

    def decode(self, tokens: Sequence[int], *, with_special: bool = False) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=not with_special))

    def _ordinary_tokens(self) -> dict[str, int]:
        vocabulary: dict[str, int] = self._tokenizer.get_vocab(with_added_tokens=False)
        for text in self.added_tokens:
            vocabulary.pop(text, None)
        return vocabulary

    def _encode(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        texts = [_checked_unicode(text)]
        # Unlike encode, encode_batch releases the GIL, so the engine's thread keeps running.
        return self._tokenizer.encode_batch(texts, add_special_tokens=add_special_tokens)[0]

    def _special_id(self, role: str) -> int | None:
        return self._tokenizer.token_to_id(self._special[role]) if role in self._special else None


def _spell(tokenizer: tokenizers.Tokenizer, token: int) -> str:
    """Some decoders strip the first token's space, so this takes the text of a second one."""
    return str(tokenizer.decode([token, token])[len(tokenizer.decode([token])) :])


def _checked_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise OptionError(
            f"the prompt is not valid Unicode at character {error.start}; save it as UTF-8"
        ) from None
    return text


def _read_files(files: CheckpointFiles) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    is_cached = files.find("tokenizer.json", download=False) is not None
    config = files.read_json("tokenizer_config.json")
    # Most models have no template files, and a cached one that has a template must start without
    # the hub. They are fetched before tokenizer.json, so an interrupted download misses none.
    templates = _read_templates(files, config, not (is_cached and config.get("chat_template")))
    tokenizer = tokenizers.Tokenizer.from_buffer(files.require("tokenizer.json").read_bytes())
    if "eos_token" not in config:
        config |= files.read_json("special_tokens_map.json")
    return tokenizer, config | {"chat_template": templates}


def _read_templates(
    files: CheckpointFiles, config: dict[str, Any], download: bool
) -> dict[str, str]:
    """As in transformers, template files replace the templates in tokenizer_config.json.

    Its tokenizers never read chat_template.json, which processors wrote, so that file comes last.
    """
    separate = {
        name: text
        for name, filename in TEMPLATE_FILES.items()
        if files.find(filename, download=download) and (text := files.read_text(filename))
    }
    if "default" in separate:
        return separate
    if not config.get("chat_template"):
        config = files.read_json("chat_template.json")
    return named_templates(config.get("chat_template")) | separate


def _text_of(config: dict[str, Any], role: str) -> str | None:
    token = config.get(role)
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
