"""Incremental detokenization and stop strings. Both hold back text that may still change."""

from collections.abc import Callable, Sequence
from os.path import commonprefix

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_PROMPT_TAIL = 4  # A character has at most four bytes, so it spans at most four tokens.
_UNFINISHED_BYTES = 3  # Each may be decoded as a replacement character of its own.
# A window that grows past the first number of tokens is cut to the second.
_LONGEST_WINDOW = 32
_CUT_WINDOW = 8


class Detokenizer:
    """Decodes a sliding window of tokens, because a token's text depends on its neighbours.

    A token may hold only part of a character, and some decoders strip the first token's space.
    The window stays short whatever the tokens are, so each takes constant time.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._start_after(prompt)

    def restart(self, token: int) -> None:
        """Goes on after `token`, whose text the caller has dealt with, as it has with `flush`."""
        self._start_after([*self._window, token] if self._decode([token, token]) else self._window)

    def _start_after(self, tokens: Sequence[int]) -> None:
        decode, tail = self._decode, list(tokens[-_PROMPT_TAIL:])
        while decode(tail).startswith(_INCOMPLETE) and decode(tail).strip(_INCOMPLETE):
            del tail[0]  # The window must not begin in the middle of a character.
        self._window = tail
        self._shown = decode(tail)
        # This many tokens at the start of the window end with a whole character. They are dropped
        # once a later token also ends with one.
        self._context = 0 if self._shown.endswith(_INCOMPLETE) else len(tail)

    def push(self, token: int) -> str:
        self._window.append(token)
        new = self._take_settled()
        # Special tokens have no text anywhere. A space alone has none either if it is stripped.
        if not new and not self._decode([token, token]):
            self._window.pop()
        return new + self._cut() if len(self._window) > _LONGEST_WINDOW else new

    def flush(self) -> str:
        text = self._decode(self._window)
        if text.startswith(self._shown):
            return text[len(self._shown) :]
        # A byte-fallback decoder replaces a whole run of bytes if its last character is unfinished.
        # So decode only the tokens that have not been shown.
        return self._decode(self._window[self._context :])

    def _take_settled(self) -> str:
        text = self._decode(self._window)
        settled = text.rstrip(_INCOMPLETE)
        if self._shown.startswith(settled):
            return ""
        # The shown text is not a prefix if this token completes the prompt's last character.
        new = settled[len(commonprefix([self._shown, settled])) :]  # noqa: RUF071
        self._shown = settled
        if settled == text:
            del self._window[: self._context]
            self._context = len(self._window)
            self._shown = self._decode(self._window)
        return new

    def _cut(self) -> str:
        """Shortens a run of tokens of which none ends with a whole character.

        Later tokens can complete only the last few bytes, so the text before those is final.
        """
        unshown = self.flush()
        del self._window[:-_CUT_WINDOW]
        text = self._decode(self._window)
        held = min(len(text) - len(text.rstrip(_INCOMPLETE)), len(unshown), _UNFINISHED_BYTES)
        self._shown = text[: len(text) - held]
        self._context = 0 if held else _CUT_WINDOW
        return unshown[: len(unshown) - held]


class StopMatcher:
    """Passes text on up to the first stop string, and holds back what could begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.matched: str | None = None

    def push(self, new: str, *, may_stop: bool) -> str:
        text = self._held + new
        # Only a match that ends in the new text counts. An earlier match came while `may_stop` was
        # false.
        starts = {s: text.find(s, max(0, len(self._held) - len(s) + 1)) for s in self._stops}
        if may_stop and (found := [stop for stop, start in starts.items() if start >= 0]):
            self.matched, self._held = min(found, key=starts.__getitem__), ""
            return text[: starts[self.matched]]
        cut = next(start for start in range(len(text) + 1) if self._could_match(text[start:]))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _could_match(self, tail: str) -> bool:
        return not tail or any(stop.startswith(tail) for stop in self._stops)
