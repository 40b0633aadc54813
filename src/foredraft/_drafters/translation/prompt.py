"""Shows the draft model a chat in the format of its own template."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from foredraft._drafters.prompt_tail import PromptTail
from foredraft._text.token_bytes import TokenBytes
from foredraft._text.turn_markers import Marker, TurnMarkers

REASONING_TAG = b"<think>"
_LONGEST_DATE = 16  # In tokens.

# A small model has seen little reasoning, but most of what a target writes there is a manner of
# speech that two examples teach. These are questions and answers, in turn.
_REASONING_EXAMPLES = (
    "Why did the Roman Empire fall?",
    "<think>\nOkay, so I need to figure out why the Roman Empire fell. Let me start by recalling "
    "what I know about it. I remember that it was split in two, right? Hmm, I think that was "
    "around the fourth century, but I'm not sure. Wait, maybe I'm mixing that up with something "
    "else. The user might be asking about the western part. I should also mention the economy."
    "\n</think>\nIt fell for several reasons.",
    "Rewrite this sentence with the total: Tom has 3 boxes of 4 pens.",
    "<think>\nOkay, let's see. The user wants me to rewrite this sentence and check the total. "
    "First, I need to understand the sentence. Let me break it down step by step.\n\nThe sentence "
    'is: "Tom has 3 boxes of 4 pens." The first part, "3 boxes," means that there are three of '
    "them. Then it says each one has 4. So that would be 3 times 4, which is 12. That seems "
    "straightforward. Let me check that again to make sure. Yes, that's right.\n\nNow, the next "
    "part is the wording.\n</think>\nTom has 12 pens.",
)


class Replacement(NamedTuple):
    marker: Marker  # In the target's tokens.
    tokens: Marker  # In the draft model's.


_NO_MATCH = Replacement((), ())


class TurnTranslation(NamedTuple):
    """The draft model's marker for each of the target's."""

    first_user: Replacement = _NO_MATCH
    after_date: Marker = ()  # The rest of that marker, if the target's has a date.
    first_system: Replacement = _NO_MATCH
    between_turns: Sequence[Replacement] = ()

    @classmethod
    def of(cls, target: TurnMarkers, draft: TurnMarkers, examples: Marker = ()) -> Self:
        """A chat begins with `examples`. It is not translated if either side has no markers."""
        if not (target.reply and draft.reply):
            return cls()
        first_user = draft.first_user + draft.after_date
        first_system = draft.first_system or first_user
        if examples:
            first_user, first_system = examples + draft.user, examples + draft.end + first_system
        between_turns = [
            Replacement(target.reply, draft.reply),
            Replacement(target.user, draft.user),
            Replacement(target.user_after_system, draft.user_after_system or draft.user),
        ]
        return cls(
            Replacement(target.first_user, first_user),
            target.after_date,
            Replacement(target.first_system, first_system),
            [each for each in between_turns if each.marker],
        )

    def openings(self, prompt: Marker) -> list[Replacement]:
        """The markers that may begin this prompt, with whatever date it has. Longer come first."""
        (head, tokens), openings = self.first_user, [self.first_user]
        if self.after_date:
            dates = (prompt[len(head) : len(head) + length] for length in range(_LONGEST_DATE + 1))
            openings = [Replacement(head + date + self.after_date, tokens) for date in dates]
        openings = [each for each in (*openings, self.first_system) if each.marker]
        return sorted(openings, key=lambda each: -len(each.marker))


def reasoning_examples(draft: TurnMarkers, encoder: TokenBytes) -> Marker:
    """A chat in the draft model's tokens, in which the assistant reasons before it answers."""
    tokens = [*draft.first_user, *draft.after_date]
    for turn, text in enumerate(_REASONING_EXAMPLES):
        if turn:
            tokens += draft.reply if turn % 2 else draft.user
        tokens += encoder.encode(text.encode())
    return tuple(tokens)


class PromptReader:
    """Finds the markers in one sequence's prompt, however that is divided into chunks."""

    def __init__(
        self, translation: TurnTranslation, prompt_length: int, tail: PromptTail | None = None
    ) -> None:
        # A third of the tail goes to the prompt's opening. Its first marker stands for the draft's
        # own opening, with any examples of reasoning.
        self._before_gap = tail.tokens // 3 if tail else 0
        self._gap = tail.skipped(prompt_length) if tail else 0
        self._translation = translation
        self._first_tokens = {each.marker[0] for each in translation.between_turns}
        self._unread = prompt_length - self._gap
        self._held: tuple[int, ...] = ()  # The next chunk may complete a marker that these begin.
        self._is_at_start = True

    def read(self, tokens: Sequence[int]) -> Iterator[tuple[Sequence[int], Marker]]:
        """Yields runs of the target's tokens, each with any draft tokens that follow it."""
        tokens = self._without_gap(tokens)
        prompt, output = (*self._held, *tokens[: self._unread]), tokens[self._unread :]
        self._unread -= len(tokens) - len(output)
        self._held, start, at = (), 0, 0
        while at < len(prompt):
            marker, replacement = self._match(prompt, at)
            if at + len(marker) > len(prompt):
                prompt, self._held = prompt[:at], prompt[at:]
                break
            if marker:
                yield prompt[start:at], replacement
                start = at + len(marker)
            at += len(marker) or 1
            self._is_at_start = False
        yield (*prompt[start:], *output), ()

    def _without_gap(self, tokens: Sequence[int]) -> Sequence[int]:
        before, rest = tokens[: self._before_gap], tokens[self._before_gap :]
        after = rest[self._gap :]
        self._before_gap -= len(before)
        self._gap -= len(rest) - len(after)
        return (*before, *after)

    def _match(self, prompt: tuple[int, ...], at: int) -> Replacement:
        """The marker that starts at `at`, or that may once the next chunk has come."""
        candidates = self._translation.between_turns if prompt[at] in self._first_tokens else ()
        if self._is_at_start:
            candidates = [*self._translation.openings(prompt), *candidates]
        for each in candidates:
            found = prompt[at : at + len(each.marker)]
            if found == (each.marker[: len(found)] if self._unread else each.marker):
                return each
        return _NO_MATCH
