"""In Harmony, gpt-oss's format, a turn is several messages, and each has a header."""

from typing import NamedTuple

from foredraft._text.markup import Markup

FINAL = "<|channel|>final<|message|>"
PREAMBLE = "<|channel|>commentary<|message|>"  # Prose before a call.
NEXT_MESSAGE = "<|end|><|start|>assistant"


class ChannelText(NamedTuple):
    header: str
    analysis: str  # A second thought, which a model may write after its first.
    prose: str


class HeaderFilter:
    """Takes the headers out of prose. Their tags must be tokens."""

    def __init__(self, markup: Markup) -> None:
        self._starts = {markup.mark("<|start|>"), markup.mark("<|channel|>")}
        self._end = markup.mark("<|message|>")
        self._header: list[str] = []  # The one that is being read.
        self._is_analysis = False

    def push(self, text: str) -> ChannelText:
        header = analysis = prose = ""
        for char in text:
            if self._header or char in self._starts:
                header += char
                self._header.append(char)
            elif self._is_analysis:
                analysis += char
            else:
                prose += char
            if self._header and char == self._end:
                self._is_analysis, self._header = "analysis" in "".join(self._header), []
                analysis += "\n\n" * self._is_analysis
        return ChannelText(header, analysis, prose)
