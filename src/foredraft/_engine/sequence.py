"""A request inside the engine, and its part in one pass."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from foredraft._core.cache import CachePools, SequenceCache
from foredraft._core.history import TokenCounter
from foredraft._core.records import Draft, DraftRequest, SampleRequest, Segment
from foredraft._engine.output import OutputBuilder
from foredraft._engine.request import EngineRequest
from foredraft._text.reply.gate import ThoughtGate
from foredraft._types.results import Piece

Event = Piece | Exception

_ids = itertools.count()


class SequenceState:
    def __init__(
        self,
        request: EngineRequest,
        output: OutputBuilder,
        pools: CachePools,
        emit: Callable[[Event], None],
        group: object,
    ) -> None:
        self.id = next(_ids)
        self.group = group  # The sequences of one call or one HTTP request share it.
        self.request = request
        self.output = output
        self.cache = SequenceCache(pools, len(request.prompt))
        self._emit = emit
        self.has_ended = False  # Whether its caller has had its completion or an error.
        self.tokens = list(request.prompt)  # The prompt, and then the committed tokens.
        self.counter = TokenCounter(len(request.prompt))
        grammar, thought = request.reply.grammar, request.reply.thought
        self.matcher = grammar.matcher() if grammar else None
        # This gives the masks of allowed tokens, and is told of each commit.
        self.constraint = ThoughtGate(thought, self.matcher) if thought else self.matcher
        # The ratio rule's random numbers must be independent of those that a drafter draws.
        self.random = Random(f"verifier {request.sampling.seed}")

    @property
    def num_cached_tokens(self) -> int:
        return self.cache.length

    @property
    def tokens_left(self) -> int:
        return self.request.max_tokens - len(self.output.tokens)

    @property
    def is_decoding(self) -> bool:
        return bool(self.output.tokens) and self.num_cached_tokens == len(self.tokens) - 1

    def emit(self, event: Event) -> None:
        self._emit(event)
        self.has_ended = not isinstance(event, Piece) or event.completion is not None

    def reuse_prefix(self) -> None:
        """Skips tokens that are in the prefix cache, up to the first whose logits are needed."""
        scored = len(self.output.prompt_logprobs)
        is_scoring = self.request.prompt_logprobs is not None and scored < len(self.request.prompt)
        before = self.num_cached_tokens
        self.cache.reuse(self.tokens, (scored if is_scoring else len(self.tokens)) - 1)
        if not self.output.tokens:
            self.output.stats.cached_prompt_tokens += self.num_cached_tokens - before

    def drop_cache(self) -> None:
        self.cache.clear()
        if not self.output.tokens:
            self.output.stats.cached_prompt_tokens = 0


class _Prefix(Sequence[int]):
    """`tokens[:end]` without a copy. One for each chunk would make a prefill quadratic."""

    def __init__(self, tokens: list[int], end: int) -> None:
        self._tokens = tokens
        self._indices = range(end)

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self._tokens, len(self))

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self._tokens[at] for at in self._indices[index]]
        return self._tokens[self._indices[index]]


@dataclass(frozen=True, slots=True)
class ScheduledSequence:
    """A sequence's rows in one pass: its uncached tokens up to `end`, and then a draft."""

    sequence: SequenceState
    end: int
    budget: int  # The most tokens that the draft may have.

    @property
    def samples(self) -> bool:
        """Whether the pass reaches the last known token, and so yields new tokens."""
        return self.end == len(self.sequence.tokens)

    @property
    def num_known_rows(self) -> int:
        return self.end - self.sequence.num_cached_tokens

    @property
    def num_known_logits(self) -> int:
        """The rows of logits that it needs without a draft."""
        return self.num_known_rows if self.unscored_prompt() else int(self.samples)

    def draft_request(self) -> DraftRequest:
        sequence = self.sequence
        return DraftRequest(
            sequence.id,
            sequence.tokens if self.samples else _Prefix(sequence.tokens, self.end),
            sequence.request.sampling,
            self.budget,
            sequence.constraint.allowed if sequence.constraint else None,
            sequence.output.stats,
            sequence.request.prediction,
            sequence.cache,
            sequence.tokens_left,
        )

    def segment(self, draft: Draft) -> Segment:
        sequence = self.sequence
        known = sequence.tokens[sequence.num_cached_tokens : self.end]
        return sequence.cache.segment(
            sequence.num_cached_tokens,
            [*known, *draft.tokens],
            [self.end + parent for parent in draft.parents],
            self.num_known_logits + len(draft.tokens),
        )

    def unscored_prompt(self) -> range:
        """The positions in the prompt whose logprobs were asked for and come from this pass."""
        request = self.sequence.request
        if request.prompt_logprobs is None:
            return range(0)
        scored = len(self.sequence.output.prompt_logprobs)
        return range(scored, min(self.end + 1, len(request.prompt)))

    def sample_request(self, draft: Draft, node: int, root_row: int) -> SampleRequest:
        """Asks for the token after `node`, with only that node's ancestors in its history."""
        sequence, path = self.sequence, draft.path_to(node)
        sampling = sequence.request.sampling
        history = sequence.counter.history(sequence.tokens, path) if sampling.penalises else None
        allowed = sequence.constraint.allowed(path) if sequence.constraint else None
        return SampleRequest(root_row + 1 + node, sampling, self.end + len(path), history, allowed)
