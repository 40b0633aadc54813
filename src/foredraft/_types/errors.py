from collections.abc import Iterator
from contextlib import contextmanager


class ForedraftError(Exception):
    """The base of every error that foredraft raises on purpose. The message names the cause."""


class OptionError(ForedraftError, ValueError):
    """An option or a prompt that cannot be used."""


class ContextError(OptionError):
    """A prompt so long that the context has no room for an answer."""


class GrammarLimitError(OptionError):
    """A grammar that takes too much time or memory."""


class NestingError(GrammarLimitError):
    def __init__(
        self,
        message: str = "the schema or regex cannot be enforced: it is too complex, with rules or "
        "references nested too deeply",
    ) -> None:
        super().__init__(message)


class ClosedError(ForedraftError):
    def __init__(self, message: str = "this LLM has been closed") -> None:
        super().__init__(message)


class ForkedError(ForedraftError):
    def __init__(
        self, message: str = "an LLM does not survive a fork; create it in the child process"
    ) -> None:
        super().__init__(message)


class AbandonedError(ForedraftError):
    """Ends the preparation of a request whose client has left."""

    def __init__(self, message: str = "the request was abandoned") -> None:
        super().__init__(message)


@contextmanager
def located(location: str) -> Iterator[None]:
    """Puts the place of a prompt in front of the message of an error that it may have caused."""
    try:
        yield
    except ForedraftError as error:
        if not location or isinstance(error, ClosedError | ForkedError):
            raise
        raise type(error)(f"{location}: {error}") from None
