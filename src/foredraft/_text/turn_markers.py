"""The tokens that a chat template writes around messages."""

from collections.abc import Sequence
from datetime import datetime
from itertools import dropwhile
from typing import Annotated, Self

from msgspec import Meta, Struct

from foredraft._text.tokenizer import Tokenizer
from foredraft._types.errors import OptionError
from foredraft._types.options import Count

_LONGEST_MARKER = 1024
Marker = Annotated[tuple[Count, ...], Meta(max_length=_LONGEST_MARKER)]

_CONTENT = "Sample0Content"
# Some templates write today's date, which must be in no marker. These differ in every field.
_DATES = datetime(2001, 1, 1, 1, 1, 1), datetime(1992, 12, 22, 22, 22, 22)


class TurnMarkers(Struct, frozen=True, forbid_unknown_fields=True):
    """Each is empty if the template has no such marker."""

    # All that precedes the first message, if that is the user's. It may hold a default system
    # message, and that may hold today's date, at which this ends and `after_date` resumes.
    first_user: Marker = ()
    after_date: Marker = ()
    first_system: Marker = ()
    reply: Marker = ()  # From the end of a user's message to the start of the assistant's.
    user: Marker = ()  # From the end of the assistant's message to the start of a user's.
    user_after_system: Marker = ()
    end: Marker = ()  # All that follows the last message, if that is the assistant's.

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        """Finds the markers by rendering sample conversations."""
        (head, prompt), (other_head, _) = (_around(tokenizer, ["user"], day) for day in _DATES)
        system, other_system = (_around(tokenizer, ["system", "user"], day) for day in _DATES)
        _, reply, user, _ = _around(tokenizer, ["user", "assistant", "user"], _DATES[0])
        *_, end = _around(tokenizer, ["user", "assistant"], _DATES[0])
        added = set(tokenizer.added_tokens.values())

        def from_added_token(marker: Marker) -> Marker:
            """Plain text may join the end of a message, and may also occur inside one."""
            return tuple(dropwhile(lambda token: token not in added, marker))

        return cls(
            _common_start(head, other_head),
            () if head == other_head else _common_start(head[::-1], other_head[::-1])[::-1],
            _common_start(system[0], other_system[0]),
            # A template may add to either, as it does with an empty block of reasoning.
            from_added_token(_common_start(reply, prompt)),
            from_added_token(user),
            from_added_token(system[1]),
            end,
        )


def _around(tokenizer: Tokenizer, roles: Sequence[str], date: datetime) -> list[Marker]:
    """The markers before, between and after messages with these roles."""
    messages = [{"role": role, "content": _CONTENT} for role in roles]
    options = {"strftime_now": date.strftime, "add_generation_prompt": roles[-1] == "user"}
    try:
        texts = tokenizer.template.render(messages, options).split(_CONTENT)
    except OptionError:  # There is no template, or it refuses one of the roles.
        texts = []
    if len(texts) != len(roles) + 1:
        return [()] * (len(roles) + 1)
    # A last space would join the message's first word.
    markers = [tuple(tokenizer.encode_rendered(text.rstrip(" "))) for text in texts]
    return [marker if len(marker) <= _LONGEST_MARKER else () for marker in markers]


def _common_start(first: Marker, second: Marker) -> Marker:
    length = 0
    while length < min(len(first), len(second)) and first[length] == second[length]:
        length += 1
    return first[:length]
