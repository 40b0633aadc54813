"""In Harmony, gpt-oss's format, a turn is several messages, and each has a header."""

from foredraft._text.markup import Markup

FINAL = "<|channel|>final<|message|>"
PREAMBLE = "<|channel|>commentary<|message|>"  # Prose before a call.
NEXT_MESSAGE = "<|end|><|start|>assistant"


class HeaderFilter:
    """Takes the headers out of prose. Their tags must be tokens."""

    def __init__(self, markup: Markup) -> None:
        self._starts = {markup.mark("<|start|>"), markup.mark("<|channel|>")}
        self._end = markup.mark("<|message|>")
        self._in_header = False

    def push(self, text: str) -> tuple[str, str]:
        """Returns the part of the text that is in headers, and the rest."""
        header: list[str] = []
        prose: list[str] = []
        for char in text:
            self._in_header |= char in self._starts
            (header if self._in_header else prose).append(char)
            self._in_header &= char != self._end
        return "".join(header), "".join(prose)
