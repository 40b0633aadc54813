"""Keeps a special token's spelling inside a message from becoming that token.

`quote` replaces the spelling's first character by a code of digits, which passes unchanged through
whatever a chat template does to a string. `encode` then tokenizes the template's own special tokens
as usual, and the quoted ones as the ordinary text around them.
"""

import os
import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from typing import Any

import tokenizers

from foredraft._types.errors import OptionError

_CODE = str(10**17 + secrets.randbelow(9 * 10**17))  # It is random, so no user can write it.
_QUOTED = re.compile(_CODE + r"(\d{7})")
_MOST_QUOTED = 1 << 16  # A code makes the text longer, so their number is limited.


def is_quoted(text: str) -> bool:
    return _CODE in text


def unquote(text: str) -> str:
    return _QUOTED.sub(lambda match: chr(int(match[1])), text)


class SpecialTokenQuoter:
    def __init__(self, tokenizer: tokenizers.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self._special = {each.content: id_ for id_, each in self._added.items() if each.special}
        pattern = _any_of(self._special) if self._special else "(?!)"
        self._spelling = re.compile(pattern)
        self._first_character = re.compile(f"(?=({pattern})).", re.S)

    def spellings_in(self, text: str) -> list[str]:
        return self._spelling.findall(text)

    def quote(self, value: Any, keep: Iterable[str] = ()) -> Any:
        """Returns a copy of a JSON value, with all special tokens quoted but those in `keep`."""
        kept, count = frozenset(keep), 0

        def code(match: re.Match[str]) -> str:
            nonlocal count
            if (count := count + 1) > _MOST_QUOTED:
                raise OptionError(f"the messages spell more than {_MOST_QUOTED} special tokens")
            return match[0] if match[1] in kept else f"{_CODE}{ord(match[0]):07}"

        def visit(item: Any) -> Any:
            if isinstance(item, str):
                return (
                    self._first_character.sub(code, item) if self._spelling.search(item) else item
                )
            if isinstance(item, dict):
                return {visit(key): visit(member) for key, member in item.items()}
            return list(map(visit, item)) if isinstance(item, list) else item

        return visit(value)

    def encode(self, text: str) -> list[int]:
        aliased = unquote(self._spelling.sub(lambda match: _alias(match[0]), text))
        plain, original_ids = self._plain_tokenizer
        unknown = self._special.get(getattr(plain.model, "unk_token", None) or "")
        tokens = []
        for token in plain.encode_batch([aliased], add_special_tokens=False)[0].ids:
            if token in original_ids:
                tokens.append(original_ids[token])
            elif token in self._added and token != unknown:
                # Some vocabularies have merges that lead to a special token.
                pieces = map(plain.model.tokenize, self._added[token].content)
                tokens += [each.id for piece in pieces for each in piece]
            else:
                tokens.append(token)
        return tokens

    @cached_property
    def _plain_tokenizer(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A tokenizer that knows special tokens only by an alias, and its added tokens' real ids.

        It shares the vocabulary, and so takes little time or memory.
        """
        plain = tokenizers.Tokenizer(self._tokenizer.model)
        plain.normalizer = self._tokenizer.normalizer
        plain.pre_tokenizer = self._tokenizer.pre_tokenizer
        copies = {
            id_: tokenizers.AddedToken(
                _alias(each.content) if each.special else each.content,
                single_word=each.single_word,
                lstrip=each.lstrip,
                rstrip=each.rstrip,
                normalized=each.normalized,
            )
            for id_, each in self._added.items()
        }
        plain.add_tokens(list(copies.values()))
        added = plain.get_added_tokens_decoder()
        ids = {each.content: id_ for id_, each in added.items()}
        return plain, {ids[copy.content]: id_ for id_, copy in copies.items()}


def _alias(spelling: str) -> str:
    return f"{spelling[0]}{_CODE}x{spelling[1:]}"


def _any_of(words: Iterable[str]) -> str:
    """A regular expression in the shape of a trie, whose time does not grow with their number."""
    branches = []
    for _, group in groupby(sorted(words, reverse=True), lambda word: word[:1]):
        alike = list(group)
        start = os.path.commonprefix(alike)  # noqa: RUF071
        rest = _any_of(word[len(start) :] for word in alike) if len(alike) > 1 else ""
        branches.append(re.escape(start) + rest)
    return f"(?:{'|'.join(branches)})"
