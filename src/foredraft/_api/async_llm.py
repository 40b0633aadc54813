"""The AsyncLLM class."""

import asyncio
import inspect
import threading
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from foredraft._api.llm import LLM
from foredraft._api.requests import (
    Call,
    CallBuilder,
    Conversations,
    Params,
    Prompt,
    ToolChoiceArgument,
    Tools,
    chat_options,
)
from foredraft._api.submission import IndexedEvent, Submission
from foredraft._core.records import MAX_BATCH
from foredraft._text.chat.messages import Message
from foredraft._types.errors import ClosedError, ForedraftError
from foredraft._types.options import ReasoningEffort, SamplingParams
from foredraft._types.results import Completion, Piece

_Options = ParamSpec("_Options")
_Result = TypeVar("_Result")
_Build = Callable[[CallBuilder], Call]


def _takes_arguments_of(
    original: Callable[Concatenate[LLM, _Options], None],
) -> Callable[[Callable[..., None]], Callable[Concatenate["AsyncLLM", _Options], None]]:
    """Shows the original's parameters to type checkers and to `help`."""
    return wraps(original, assigned=())


class AsyncLLM:
    """An LLM for asyncio, with the same options. Requests of all tasks are batched together.

    The model loads on another thread. `async with`, `await` and every method wait for it, and
    raise its error if it cannot be loaded. Cancelling a task cancels the task's request.
    """

    @_takes_arguments_of(LLM.__init__)
    def __init__(self, *arguments: Any, **options: Any) -> None:
        inspect.signature(LLM).bind(*arguments, **options)  # A misspelt option fails at once.
        self._llm = _start(partial(LLM, *arguments, **options))
        # The loop's own executor has few threads, which slow grammars could all take.
        self._threads = ThreadPoolExecutor(MAX_BATCH, "foredraft-prompts")
        self._is_closed = False

    def __await__(self) -> Generator[Any, None, Self]:
        yield from self._loaded().__await__()
        return self

    async def __aenter__(self) -> Self:
        try:
            await self._loaded()
        except asyncio.CancelledError:  # No `__aexit__` will follow.
            self._start_closing()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Stops the worker and frees the memory. Requests that are still running fail."""
        await asyncio.wrap_future(self._start_closing())

    @property
    def max_context(self) -> int:
        """The most tokens in a sequence. Reading it blocks until the model has loaded."""
        return self._llm.result().max_context

    async def tokenize(self, text: str) -> list[int]:
        """Returns the ids that `generate` would read for this text."""
        return await self._on_thread(lambda llm: llm.tokenize(text))

    async def detokenize(self, ids: Sequence[int]) -> str:
        """Returns the text of these ids, with any special tokens spelt out."""
        return await self._on_thread(lambda llm: llm.detokenize(ids))

    async def generate(
        self, prompts: str | Sequence[Prompt], params: Params = None
    ) -> list[Completion]:
        """Completes one string, or each prompt in a list of strings or of token-id lists."""
        return await self._complete(lambda builder: builder.generate(prompts, params))

    async def chat(
        self,
        conversations: Conversations,
        params: Params = None,
        *,
        tools: Tools = None,
        tool_choice: ToolChoiceArgument = "auto",
        template_options: Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        continue_final_message: bool = False,
        reasoning_effort: ReasoningEffort | None = None,
    ) -> list[Completion]:
        """Answers one conversation, or each in a list of them. Tools have OpenAI's form."""
        options = chat_options(
            tools,
            tool_choice,
            template_options,
            parallel_tool_calls,
            continue_final_message,
            reasoning_effort,
        )
        return await self._complete(lambda builder: builder.chat(conversations, params, options))

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncGenerator[Piece, None]:
        """Streams a completion. It starts at the first `anext`; closing the iterator cancels it."""
        return self._stream(lambda builder: builder.generate([prompt], params))

    def stream_chat(
        self,
        messages: Sequence[Message],
        params: SamplingParams | None = None,
        *,
        tools: Tools = None,
        tool_choice: ToolChoiceArgument = "auto",
        template_options: Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        continue_final_message: bool = False,
        reasoning_effort: ReasoningEffort | None = None,
    ) -> AsyncGenerator[Piece, None]:
        """Streams the answer to a conversation. It starts and is cancelled like `stream`."""
        options = chat_options(
            tools,
            tool_choice,
            template_options,
            parallel_tool_calls,
            continue_final_message,
            reasoning_effort,
        )
        return self._stream(lambda builder: builder.chat_each([messages], params, options))

    async def _complete(self, build: _Build) -> list[Completion]:
        events: asyncio.Queue[IndexedEvent] = asyncio.Queue()
        with await self._prepare(build, events, streams=False) as submission:
            while submission.is_running:
                submission.read(await events.get())
        return submission.completions

    async def _stream(self, build: _Build) -> AsyncGenerator[Piece, None]:
        events: asyncio.Queue[IndexedEvent] = asyncio.Queue()

        def cancel() -> None:
            submission.cancel()
            # Another task may read on, and must not wait for pieces that will never come.
            events.put_nowait((0, ForedraftError("the task that read this stream was cancelled")))

        with await self._prepare(build, events, streams=True) as submission:
            while submission.is_running:
                piece = submission.read(await events.get())
                # A task that is cancelled between two pieces raises nothing in this generator.
                with _if_task_is_cancelled(cancel):
                    yield piece

    async def _prepare(
        self, build: _Build, events: asyncio.Queue[IndexedEvent], *, streams: bool
    ) -> Submission:
        loop, abandoned = asyncio.get_running_loop(), threading.Event()

        def deliver(event: IndexedEvent) -> None:
            with suppress(RuntimeError):  # The event loop has closed.
                loop.call_soon_threadsafe(events.put_nowait, event)

        def prepare(llm: LLM) -> Submission:
            call = build(CallBuilder(llm._service, abandoned))
            return Submission(llm._service, call, deliver, streams=streams)

        try:
            return await self._on_thread(prepare)
        except asyncio.CancelledError:
            abandoned.set()
            raise

    async def _on_thread(self, job: Callable[[LLM], _Result]) -> _Result:
        llm = await self._loaded()
        return await asyncio.wrap_future(self._threads.submit(job, llm))

    async def _loaded(self) -> LLM:
        if not self._llm.done():
            await asyncio.wrap_future(self._llm)
        if self._is_closed:
            raise ClosedError
        return self._llm.result()

    def _start_closing(self) -> Future[None]:
        """A model that is still loading is closed once it has loaded."""
        self._is_closed = True
        self._threads.shutdown(wait=False)
        loading = self._llm
        return _start(lambda: None if loading.exception() else loading.result().close())


def _start(job: Callable[[], _Result]) -> Future[_Result]:
    """Runs a job that cannot be cancelled.

    An executor's thread would keep the process from exiting until a whole download had ended.
    """
    future: Future[_Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="foredraft-loading", daemon=True).start()
    return future


@contextmanager
def _if_task_is_cancelled(callback: Callable[[], None]) -> Iterator[None]:
    def on_done(task: asyncio.Task[Any]) -> None:
        if task.cancelled():
            callback()

    task = asyncio.current_task()
    assert task
    task.add_done_callback(on_done)
    try:
        yield
    finally:
        task.remove_done_callback(on_done)
