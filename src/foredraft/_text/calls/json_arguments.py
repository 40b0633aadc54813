"""Arguments as a JSON object."""

from foredraft._text.calls.syntax import ArgumentSyntax
from foredraft._text.calls.values import ValueRules


class _ObjectScanner:
    """Only has to find where the object ends."""

    def __init__(self) -> None:
        self.is_done = False
        self._depth = 0
        self._in_string = self._is_escaped = False

    def read(self, text: str) -> tuple[str, str]:
        for at, char in enumerate(text, 1):
            if self._is_escaped or char == "\\":
                self._is_escaped = not self._is_escaped
            elif char == '"':
                self._in_string = not self._in_string
            elif char in "{}" and not self._in_string:
                self._depth += 1 if char == "{" else -1
                if self._depth == 0:
                    self.is_done = True
                    return text[:at], text[at:]
        return text, ""


JSON_ARGUMENTS = ArgumentSyntax(ValueRules, lambda schema, markup: _ObjectScanner())
