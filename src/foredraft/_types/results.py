"""The records that a request returns."""

import hashlib
from dataclasses import dataclass, fields
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]
Origin = Literal["target", "draft", "lookup"]

_SAME_AS_TEXT: Any = None


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """The target model's log-probabilities at one position, before temperature and penalties."""

    token_id: int
    logprob: float
    top: dict[int, float]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """One tool call of an answer. In a Piece, `arguments` is only the next part of the text."""

    index: int
    name: str
    arguments: str  # A JSON object, unless the answer was cut short.


@dataclass(slots=True, kw_only=True)
class Stats:
    """Counts and times for one completion.

    A round is one forward pass of the target model, after the pass that gave the first token.
    """

    rounds: int = 0
    drafted: int = 0  # Draft tokens that were sent to the target model.
    accepted: int = 0
    rejections: int = 0  # Rounds that ended by rejecting a draft token.
    outcome_hits: int = 0  # Under SSD, rounds whose outcome was in the speculation cache.
    outcome_misses: int = 0
    cached_prompt_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    accepted_prediction_tokens: int = 0  # Tokens of the prediction that the answer copied.
    rejected_prediction_tokens: int = 0  # The prediction's other tokens.
    reasoning_tokens: int = 0  # The thought's tokens, with its tags.

    def __setstate__(self, state: tuple[None, dict[str, float]]) -> None:
        """Gives defaults to the fields that an earlier release's pickle lacks."""
        for field in fields(self):
            setattr(self, field.name, state[1].get(field.name, field.default))

    @property
    def tokens_per_round(self) -> float | None:
        return _ratio(self.accepted + self.rounds, self.rounds)

    @property
    def acceptance_rate(self) -> float | None:
        """The share of tested draft tokens that were accepted.

        Tokens after a rejection were never tested, so they do not count.
        """
        return _ratio(self.accepted, self.accepted + self.rejections)

    @property
    def hit_rate(self) -> float | None:
        return _ratio(self.outcome_hits, self.outcome_hits + self.outcome_misses)


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """A finished answer. `token_ids` includes the token that stopped it; `text` does not.

    `text` is all that was written, but under a schema, a regex or tools it is `content` alone.
    """

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    tool_calls: list[ToolCall]
    logprobs: list[TokenLogprob] | None
    prompt_logprobs: list[TokenLogprob | None] | None  # The first token's entry is None.
    stats: Stats
    reasoning: str = ""  # The thought, without its tags.
    content: str = _SAME_AS_TEXT  # The answer after it.

    def __post_init__(self) -> None:
        _default_content(self)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as a message that `chat` takes back, with its thought and its calls."""
        message: dict[str, Any] = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            turn = hashlib.sha256(
                repr([self.prompt_token_ids, self.token_ids]).encode()
            ).hexdigest()
            message["tool_calls"] = [
                {
                    "id": f"call_{turn[:16]}_{call.index}",
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
                for call in self.tool_calls
            ]
        return message


@dataclass(frozen=True, slots=True, kw_only=True)
class Piece:
    """The part of a streamed answer that one round produced. The last piece has `completion`."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None
    # For each token, the text that it released and what proposed it.
    spans: list[tuple[str, Origin]]
    tool_calls: list[ToolCall]
    prompt_logprobs: list[TokenLogprob | None] | None  # Only the first piece has these.
    completion: Completion | None
    reasoning: str = ""
    content: str = _SAME_AS_TEXT

    def __post_init__(self) -> None:
        _default_content(self)


def _default_content(record: Completion | Piece) -> None:
    if record.content is _SAME_AS_TEXT:
        object.__setattr__(record, "content", record.text)


def _load_pickle(record: Completion | Piece, state: list[Any]) -> None:
    """Gives defaults to the last fields, which an earlier release's pickle lacks."""
    for index, field in enumerate(fields(record)):
        object.__setattr__(
            record, field.name, state[index] if index < len(state) else field.default
        )
    _default_content(record)


# Before Python 3.11.4, a frozen dataclass with slots would replace a method of this name.
Completion.__setstate__ = Piece.__setstate__ = _load_pickle  # type: ignore[attr-defined]


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None
