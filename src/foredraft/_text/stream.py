"""Turns tokens into text as they come, holding back what may yet change."""

from collections.abc import Callable, Sequence
from os.path import commonprefix

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_PROMPT_TAIL = 4  # Enough tokens to hold any one character.


class Detokenizer:
    """Decodes each token beside those before it, since spacing and bytes depend on neighbours."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        tail = list(prompt[-_PROMPT_TAIL:])
        while decode(tail).startswith(_INCOMPLETE) and decode(tail).strip(_INCOMPLETE):
            del tail[0]  # The window must begin at a character.
        self._window = tail
        self._shown = decode(tail)
        # The window's tokens up to the last whole character, which may be dropped at the next.
        self._context = 0 if self._shown.endswith(_INCOMPLETE) else len(tail)

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        settled = text.rstrip(_INCOMPLETE)
        if self._shown.startswith(settled):
            return ""
        # The two differ before the end where the answer finishes a character of the prompt's.
        new = settled[len(commonprefix([self._shown, settled])) :]  # noqa: RUF071
        self._shown = settled
        if settled == text:
            del self._window[: self._context]
            self._context = len(self._window)
            self._shown = self._decode(self._window)
        return new

    def flush(self) -> str:
        text = self._decode(self._window)
        if text.startswith(self._shown):
            return text[len(self._shown) :]
        # A byte-fallback decoder spoils a whole run of bytes for one unfinished character.
        return self._decode(self._window[self._context :])


class StopMatcher:
    """Passes text on, up to the first stop string, and never a part of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched = False

    def push(self, new: str, *, may_stop: bool) -> str:
        text = self._held + new
        # Only a match that ends in the new text counts: an earlier one came too soon to stop.
        starts = [text.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in self._stops]
        if may_stop and (found := [start for start in starts if start >= 0]):
            self.matched, self._held = True, ""
            return text[: min(found)]
        cut = next(start for start in range(len(text) + 1) if self._could_match(text[start:]))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        return self._held

    def _could_match(self, tail: str) -> bool:
        return not tail or any(stop.startswith(tail) for stop in self._stops)
