"""The LLM class."""

import weakref
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from functools import cache
from os import PathLike
from queue import SimpleQueue
from typing import Any, Literal, Self

from foredraft._engine.request import EngineRequest
from foredraft._engine.sequence import Event
from foredraft._runtime.service import EncodedPrompt, Service
from foredraft._text.chat.messages import Message
from foredraft._text.chat.renderer import ChatOptions
from foredraft._text.chat.tools import ToolSet
from foredraft._types.errors import OptionError
from foredraft._types.options import (
    BackendName,
    Count,
    EngineOptions,
    KvQuantization,
    Method,
    Quantization,
    ReasoningEffort,
    SamplingParams,
    Speculation,
)
from foredraft._types.results import Completion, Piece
from foredraft._types.validation import checked

Prompt = str | Sequence[int]
Params = SamplingParams | Sequence[SamplingParams] | None
NameOrPath = str | PathLike[str]
Tools = Sequence[Mapping[str, Any]] | None
ToolChoiceArgument = Literal["auto", "none", "required"] | Mapping[str, Any]


class LLM:
    """A loaded model. Any number of threads may call it, and their requests are batched together.

    `model` and `draft` are hub names, checkpoint folders or GGUF files; `draft` may also be a
    worker's tcp://host:port. docs/reference.md describes every option.
    """

    def __init__(
        self,
        model: NameOrPath,
        *,
        draft: NameOrPath | None = EngineOptions.draft,
        speculation: Method | Speculation = Speculation.method,
        quantize: Quantization | None = EngineOptions.quantize,
        draft_quantize: Quantization | Literal["auto"] | None = EngineOptions.draft_quantize,
        device: str = EngineOptions.device,
        draft_device: str = EngineOptions.draft_device,
        backend: BackendName = EngineOptions.backend,
        draft_backend: BackendName = EngineOptions.draft_backend,
        tensor_parallel: int = EngineOptions.tensor_parallel,
        cuda_graphs: bool = EngineOptions.cuda_graphs,
        threads: int | None = EngineOptions.threads,
        draft_threads: int | None = EngineOptions.draft_threads,
        max_context: int | None = EngineOptions.max_context,
        kv_cache_tokens: int | None = EngineOptions.kv_cache_tokens,
        prefix_cache_tokens: int | None = EngineOptions.prefix_cache_tokens,
        draft_key: NameOrPath | None = EngineOptions.draft_key,
        trace: NameOrPath | None = EngineOptions.trace,
        kv_quantize: KvQuantization | None = EngineOptions.kv_quantize,
        weight_cache: NameOrPath | None = EngineOptions.weight_cache,
        chat_template: NameOrPath | None = EngineOptions.chat_template,
        special_tokens_in_messages: bool = EngineOptions.special_tokens_in_messages,
    ) -> None:
        if not isinstance(speculation, Speculation):
            speculation = Speculation(checked("speculation", speculation, Method))
        options = EngineOptions(
            draft=checked("draft", draft, str | None),
            quantize=quantize,
            draft_quantize=draft_quantize,
            device=device,
            draft_device=draft_device,
            backend=backend,
            draft_backend=draft_backend,
            tensor_parallel=tensor_parallel,
            cuda_graphs=cuda_graphs,
            threads=threads,
            draft_threads=draft_threads,
            max_context=max_context,
            kv_cache_tokens=kv_cache_tokens,
            prefix_cache_tokens=prefix_cache_tokens,
            draft_key=checked("draft_key", draft_key, str | None),
            trace=checked("trace", trace, str | None),
            kv_quantize=kv_quantize,
            weight_cache=checked("weight_cache", weight_cache, str | None),
            chat_template=checked("chat_template", chat_template, str | None),
            special_tokens_in_messages=special_tokens_in_messages,
        )
        self._service = Service(checked("model", model, str), speculation, options)
        # The finalizer also runs at garbage collection and when the interpreter exits.
        self._close = weakref.finalize(self, self._service.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the worker and frees the memory. Requests that are still running fail."""
        self._close()

    def generate(self, prompts: str | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """Completes one string, or each prompt in a list of strings or of token-id lists."""
        listed = checked("prompts", prompts, str | list[str | list[Count]])
        if isinstance(listed, str):
            listed = [listed]
        encoded = [self._encode(prompt) for prompt in listed]
        return self._complete(self._requests_for(encoded, params))

    def chat(
        self,
        conversations: Sequence[Message] | Sequence[Sequence[Message]],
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
        listed = checked("conversations", conversations, list[Any])
        if not (listed and isinstance(listed[0], list)):
            listed = [listed]
        options = ChatOptions(
            tool_set=ToolSet.of(tools, tool_choice, parallel=parallel_tool_calls),
            template_options=template_options,
            reasoning_effort=reasoning_effort,
            continue_final_message=continue_final_message,
        )
        encoded = [self._service.encode_chat(each, options) for each in listed]
        return self._complete(self._requests_for(encoded, params))

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> Generator[Piece, None, None]:
        """Streams a completion. It starts at the first `next`; closing the iterator cancels it."""
        return self._stream(self._requests_for([self._encode(prompt)], params))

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
    ) -> Generator[Piece, None, None]:
        """Streams the answer to a conversation. It starts and is cancelled like `stream`."""
        options = ChatOptions(
            tool_set=ToolSet.of(tools, tool_choice, parallel=parallel_tool_calls),
            template_options=template_options,
            reasoning_effort=reasoning_effort,
            continue_final_message=continue_final_message,
        )
        prompt = self._service.encode_chat(messages, options)
        return self._stream(self._requests_for([prompt], params))

    def _encode(self, prompt: Prompt) -> EncodedPrompt:
        if not isinstance(prompt, str):
            return EncodedPrompt(list(checked("a prompt", prompt, list[Count])))
        return EncodedPrompt(self._service.encode(prompt))

    def _requests_for(self, prompts: list[EncodedPrompt], params: Params) -> list[EngineRequest]:
        if params is None or isinstance(params, SamplingParams):
            params = [params or SamplingParams()] * len(prompts)
        if not isinstance(params, list | tuple) or not all(
            isinstance(each, SamplingParams) for each in params
        ):
            raise OptionError("params must be a SamplingParams, or a list of them")
        if len(params) != len(prompts):
            raise OptionError(f"there are {len(params)} params for {len(prompts)} prompts")
        make, predict = self._service.inputs.make, cache(self._service.encode_prediction)
        return [
            make(prompt.tokens, each, prompt.context, prediction=predict(each.prediction))
            for prompt, each in zip(prompts, params, strict=True)
        ]

    def _complete(self, requests: list[EngineRequest]) -> list[Completion]:
        with closing(self._run(requests, streams=False)) as pieces:
            finished = {index: piece.completion for index, piece in pieces if piece.completion}
        return [finished[index] for index in range(len(requests))]

    def _stream(self, requests: list[EngineRequest]) -> Generator[Piece, None, None]:
        with closing(self._run(requests, streams=True)) as pieces:
            for _, piece in pieces:
                yield piece

    def _run(
        self, requests: list[EngineRequest], *, streams: bool
    ) -> Generator[tuple[int, Piece], None, None]:
        events: SimpleQueue[tuple[int, Event]] = SimpleQueue()

        def emit(index: int, event: Event) -> None:
            # Waking the caller takes a core from the kernels. So unless the caller streams, it is
            # woken only for an error or a finished answer.
            if streams or not isinstance(event, Piece) or event.completion:
                events.put((index, event))

        sequences = dict(enumerate(self._service.new_sequences(requests, emit)))
        try:
            self._service.submit(list(sequences.values()))
            while sequences:
                index, event = events.get()
                if not isinstance(event, Piece):
                    raise event
                if event.completion:
                    del sequences[index]
                yield index, event
        finally:
            self._service.cancel(sequences.values())
