"""A request whose sequences are in the engine, and the output that waits for its client."""

import asyncio
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from foredraft._engine.sequence import Event
from foredraft._runtime.service import Service
from foredraft._server import limits
from foredraft._server.errors import ApiError
from foredraft._server.memory import MemoryClaim
from foredraft._server.protocol import ChoiceFormatter, GenerationRequest
from foredraft._types.results import Completion, Piece, Stats

_SEQUENCE_BYTES = 8 << 10
_QUEUED_PIECE_BYTES = 700
_PREDICTION_TOKEN_BYTES = 10  # A sequence's output and its drafter each keep a copy.


class TokenUsage(NamedTuple):
    prompt: int
    cached: int
    generated: int
    # These count only the choices that have ended.
    reasoning: int
    accepted_prediction: int
    rejected_prediction: int


class ActiveRequest:
    """Has one sequence for each choice.

    The engine never waits for a client. So the output is charged to the request's claim as it is
    made, and the sequences are cancelled if there is no room for it.
    """

    def __init__(
        self,
        service: Service,
        body: GenerationRequest,
        choices: Sequence[ChoiceFormatter],
        claim: MemoryClaim,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        # Each sequence copies the list of its prompt's ids.
        prompt_copies = sum(8 * len(each.request.prompt) + each.echo_bytes for each in choices)
        predicted = sum(len(each.request.prediction) for each in choices)
        claim.grow(
            prompt_copies + _PREDICTION_TOKEN_BYTES * predicted + _SEQUENCE_BYTES * len(choices)
        )
        # A cycle through the sequences would keep their memory until a garbage collection.
        weak_emit = weakref.WeakMethod(self._emit)

        def emit(index: int, event: Event) -> None:
            if method := weak_emit():
                method(index, event)

        self.choices = choices
        self.sequences = service.new_sequences([choice.request for choice in choices], emit)
        self.unfinished = set(range(len(choices)))  # As far as the output has been read.
        self.num_in_engine = len(choices)
        self._service = service
        self._claim = claim
        self._loop = loop
        self._streams = body.stream
        self._choices_per_prompt = body.n
        self._events: asyncio.Queue[tuple[int, Event]] = asyncio.Queue()
        self._token_counts = [0] * len(choices)
        self._finished: list[Stats] = []

    @property
    def has_output(self) -> bool:
        return not self._events.empty()

    async def next_piece(self) -> tuple[int, Piece]:
        index, event = await self._events.get()
        if not isinstance(event, Piece):
            raise event
        if self._streams:
            self._claim.shrink(_QUEUED_PIECE_BYTES)
        self._token_counts[index] += len(event.token_ids)
        if event.completion:
            self._token_counts[index] = len(event.completion.token_ids)
            self._finished.append(event.completion.stats)
            self.unfinished.remove(index)
        return index, event

    async def completions(self) -> list[Completion]:
        """Waits for every choice to finish."""
        finished = {}
        while self.unfinished:
            index, piece = await self.next_piece()
            if piece.completion:
                finished[index] = piece.completion
        return [finished[index] for index in range(len(self.choices))]

    def usage(self) -> TokenUsage:
        """Counts the tokens read so far. A prompt counts once, however many choices it has."""
        first_choices = self.sequences[:: self._choices_per_prompt]
        return TokenUsage(
            prompt=sum(len(each.request.prompt) for each in first_choices),
            cached=sum(each.output.stats.cached_prompt_tokens for each in first_choices),
            generated=sum(self._token_counts),
            reasoning=sum(stats.reasoning_tokens for stats in self._finished),
            accepted_prediction=sum(stats.accepted_prediction_tokens for stats in self._finished),
            rejected_prediction=sum(stats.rejected_prediction_tokens for stats in self._finished),
        )

    def cancel(self) -> None:
        if self.num_in_engine > 0:
            self.num_in_engine = 0
            self._service.cancel(self.sequences)

    def _emit(self, index: int, event: Event) -> None:
        """Runs on the engine's thread."""
        if self.num_in_engine <= 0:
            return
        if isinstance(event, Piece):
            event = self._charge(self.choices[index], event)
        if not isinstance(event, Piece):
            self.cancel()
        elif event.completion:
            self.num_in_engine -= 1
        elif not self._streams:
            return  # Waking the event loop would take a core from the kernels.
        with suppress(RuntimeError):  # The event loop has closed.
            self._loop.call_soon_threadsafe(self._events.put_nowait, (index, event))

    def _charge(self, choice: ChoiceFormatter, piece: Piece) -> Event:
        """Returns the piece, or the error that ends the request if the piece cannot be kept."""
        if self._events.qsize() >= limits.UNSENT_PIECES:
            message = f"the client fell {limits.UNSENT_PIECES} chunks behind the stream"
            return ApiError(408, message, code="client_too_slow")
        texts = [piece.text, piece.reasoning, *(part.arguments for part in piece.tool_calls)]
        size = choice.token_bytes * len(piece.token_ids) + 4 * sum(map(len, texts))
        try:
            self._claim.grow(size + (_QUEUED_PIECE_BYTES if self._streams else 0), "answer")
        except ApiError as error:
            return error.with_traceback(None)
        return piece
