"""Prepares requests on threads, and admits them to the engine."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import TypeVar

from foredraft._runtime.service import EncodedPrompt, Service
from foredraft._server.active_request import ActiveRequest
from foredraft._server.errors import overloaded
from foredraft._server.memory import MemoryClaim, RequestMemory
from foredraft._server.metrics import Metrics
from foredraft._server.model_names import ModelNames
from foredraft._server.protocol import GenerationRequest, Preparation
from foredraft._server.thread_pool import ThreadPool
from foredraft._types.errors import ClosedError, ForedraftError

_Result = TypeVar("_Result")

_SHORT_BYTES = 64 << 10
_GRAMMAR_THREADS = 32  # They sleep while other processes compile.


class AsyncEngine:
    """Short prompts, long prompts and grammars each have their own threads.

    So a request waits only behind its own kind. For the same reason, it takes its places in the
    queue only once it is prepared. The state here belongs to the event loop, and needs no lock.
    """

    def __init__(
        self, service: Service, names: ModelNames, max_queue: int, *, inline_reasoning: bool = False
    ) -> None:
        self.service = service
        self.names = names
        self.max_queue = max_queue
        self.metrics = Metrics(service)
        self.memory = RequestMemory(service.budget.request_bytes)
        self.logprobs_pool = ThreadPool("logprobs", 1)
        self._inline_reasoning = inline_reasoning
        self._short_pool = ThreadPool("short prompts", 2)
        self._long_pool = ThreadPool("long prompts", 1, max_queue)
        self._grammar_pool = ThreadPool("grammars", _GRAMMAR_THREADS, max_queue)
        self._preparing: set[threading.Event] = set()
        self._active: set[ActiveRequest] = set()
        self._has_token_bytes = False
        self._is_closed = False
        # Computing this holds the GIL. Left to the first long prompt, it would stall every request.
        _ = service.tokenizer.longest_token

    async def parse(self, data: bytearray, parser: Callable[[], _Result]) -> _Result:
        return await self._long_pool.run(parser) if len(data) > _SHORT_BYTES else parser()

    async def run_tokenizer(
        self, job: Callable[[Preparation], _Result], claim: MemoryClaim
    ) -> _Result:
        """Runs a job that needs no place in the queue. A short body can render a long prompt."""
        with self._preparation(claim) as preparation:
            return await self._long_pool.run(partial(job, preparation))

    @asynccontextmanager
    async def run(
        self, body: GenerationRequest, body_bytes: int, claim: MemoryClaim
    ) -> AsyncIterator[ActiveRequest]:
        """Submits a request. Leaving the block in any way ends all work on it."""
        self.names.check(body.model)
        self._check_room(body.choice_count)
        active = await self._prepare(body, body_bytes, claim)
        try:
            self._check_room(body.choice_count)
            self._active.add(active)
            self.service.submit(active.sequences)
            yield active
        finally:
            self._active.discard(active)
            active.cancel()
            for sequence in active.sequences:
                self.metrics.count_answer(sequence)

    def close(self) -> None:
        """Ends every request with an error, whether it is running or being prepared."""
        self._is_closed = True
        for abandoned in self._preparing:
            abandoned.set()
        self.service.close()

    def _check_room(self, count: int) -> None:
        if self._is_closed:
            raise ClosedError
        queued = sum(active.num_in_engine for active in self._active)
        # An idle server admits a request of any size, which could otherwise never run.
        if queued > 0 and queued + count > self.max_queue:
            raise overloaded(f"the queue is full, at {self.max_queue} sequences")

    async def _prepare(
        self, body: GenerationRequest, body_bytes: int, claim: MemoryClaim
    ) -> ActiveRequest:
        loop = asyncio.get_running_loop()

        def encode() -> list[EncodedPrompt]:
            if preparation.abandoned.is_set():
                raise ClosedError
            return body.encode(preparation)

        def activate(prompts: list[EncodedPrompt]) -> ActiveRequest:
            choices = body.choices(preparation, prompts)
            return ActiveRequest(self.service, body, choices, claim, loop)

        is_short = body_bytes + body.repeated_bytes <= _SHORT_BYTES
        pool = self._short_pool if is_short else self._long_pool
        with self._preparation(claim) as preparation:
            if body.has_logprobs and not self._has_token_bytes:  # The first call takes seconds.
                await self.logprobs_pool.run(self.service.inputs.token_to_bytes)
                self._has_token_bytes = True
            if body.has_grammar:
                return await self._grammar_pool.run(partial(activate, await pool.run(encode)))
            return await pool.run(lambda: activate(encode()))

    @contextmanager
    def _preparation(self, claim: MemoryClaim) -> Iterator[Preparation]:
        """The threads that work on it are told if its task is cancelled, or the engine closes."""
        self._preparing.add(abandoned := threading.Event())
        try:
            yield Preparation(
                self.service, claim, abandoned, self.names.check, self._inline_reasoning
            )
        except ForedraftError:
            if self._is_closed:
                raise ClosedError from None
            raise
        except asyncio.CancelledError:
            abandoned.set()
            raise
        finally:
            self._preparing.remove(abandoned)
