"""Turns tokens into text as they come, holding back what may yet change."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_PROMPT_TAIL = 4  # Enough tokens to hold any one character.


class Detokenizer:
    """Decodes each token beside those before it, since spacing and bytes depend on neighbours."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        tail = list(prompt[-_PROMPT_TAIL:])
        while tail and decode(tail).startswith(_INCOMPLETE):
            del tail[0]
        self._window = tail
        self._context = len(tail)  # The window's tokens up to the last whole character.
        self._shown = len(decode(tail))

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        new = text.rstrip(_INCOMPLETE)[self._shown :]
        self._shown += len(new)
        if new and self._shown == len(text):
            del self._window[: self._context]
            self._context = len(self._window)
            self._shown = len(self._decode(self._window))
        return new

    def flush(self) -> str:
        return self._decode(self._window)[self._shown :]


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
