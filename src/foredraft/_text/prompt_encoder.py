"""Tokenizes prompts, and refuses one that is too long before it has cost much.

The tokenizers library takes up to 350 bytes of memory for each byte of a text, and cannot be
stopped. So a long text is first counted in slices, which takes little memory and ends as soon as
the context is full. Its ids always come from the whole text, because a cut can change them.
"""

import threading

from foredraft._text.tokenizer import Tokenizer
from foredraft._types.errors import AbandonedError, ContextError

_SLICE_CHARACTERS = 1 << 14
_LONG_CHARACTERS = 1 << 16  # Longer texts are tokenized one at a time.


class PromptEncoder:
    """Any thread may call it. Once `abandoned` is set, a call stops at its next slice."""

    def __init__(self, tokenizer: Tokenizer, max_context: int, max_characters: int) -> None:
        self._tokenizer = tokenizer
        self._max_characters = max_characters
        self._max_context = max_context
        self._long_text_lock = threading.Lock()

    def encode(
        self,
        text: str,
        abandoned: threading.Event | None = None,
        *,
        add_special_tokens: bool = True,
        must_fit: bool = True,
    ) -> list[int]:
        """Without `must_fit`, the text may be longer than the context."""
        tokenizer = self._tokenizer
        encode = tokenizer.encode if add_special_tokens else tokenizer.encode_rendered
        if len(text) > self._max_characters:
            raise ContextError(
                f"the prompt has {len(text)} characters, and the memory budget has no room to "
                f"tokenize more than {self._max_characters}. This model's maximum context length "
                f"is {self._max_context} tokens; shorten the prompt"
            )
        if must_fit and len(text) > _SLICE_CHARACTERS and self._cannot_fit(text, abandoned):
            raise too_long(f"{len(text)} characters", self._max_context)
        if len(text) > _LONG_CHARACTERS:
            with self._long_text_lock:
                tokens = encode(text)
        else:
            tokens = encode(text)
        if must_fit and len(tokens) >= self._max_context:
            raise too_long(f"{len(tokens)} tokens", self._max_context)
        return tokens

    def _cannot_fit(self, text: str, abandoned: threading.Event | None) -> bool:
        try:
            if len(text.encode()) < self._max_context:  # Even a token for each byte would fit.
                return False
        except UnicodeEncodeError:  # The tokenizer refuses it, and says where it is wrong.
            return False
        longest = self._tokenizer.longest_token
        if len(text) > self._max_context * longest:
            return True
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            if abandoned and abandoned.is_set():
                raise AbandonedError
            tokens = self._tokenizer.encode_rendered(text[start : start + _SLICE_CHARACTERS])
            # A cut inside a token can turn each of its characters into a token. It can also regroup
            # the rest of a long word or number, for which the count leaves a margin of an eighth.
            count += max(0, len(tokens) - longest)
            if count > self._max_context * 9 // 8:
                return True
        return False


def too_long(size: str, max_context: int) -> ContextError:
    """Clients recognise this error by the start of its second sentence, which is OpenAI's."""
    return ContextError(
        f"the prompt has {size}, which leaves no room for an answer. This model's maximum context "
        f"length is {max_context} tokens; shorten the prompt, or raise max_context and "
        "kv_cache_tokens if the model allows"
    )
