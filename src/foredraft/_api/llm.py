"""The LLM class."""

import weakref
from collections.abc import Generator, Mapping, Sequence
from os import PathLike
from queue import SimpleQueue
from typing import Any, Literal, Self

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
from foredraft._runtime.service import Service
from foredraft._text.chat.messages import Message
from foredraft._types.errors import OptionError
from foredraft._types.options import (
    BackendName,
    Count,
    DtypeName,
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

NameOrPath = str | PathLike[str]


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
        dtype: DtypeName = EngineOptions.dtype,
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
            dtype=dtype,
        )
        self._service = Service(checked("model", model, str), speculation, options)
        self._calls = CallBuilder(self._service)
        # The finalizer also runs at garbage collection and when the interpreter exits.
        self._close = weakref.finalize(self, self._service.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the worker and frees the memory. Requests that are still running fail."""
        self._close()

    @property
    def max_context(self) -> int:
        """The most tokens in a sequence: its prompt and its answer together."""
        return self._service.inputs.max_context

    def tokenize(self, text: str) -> list[int]:
        """Returns the ids that `generate` would read for this text. It need not fit the context."""
        if not isinstance(text, str):
            raise OptionError(f"text must be a string, not {type(text).__name__}")
        return self._service.encoder.encode(text, must_fit=False)

    def detokenize(self, ids: Sequence[int]) -> str:
        """Returns the text of these ids, with any special tokens spelt out."""
        tokens = checked("ids", ids, list[Count])
        self._service.check_decodable("ids", tokens)
        return self._service.tokenizer.decode(tokens, with_special=True)

    def generate(self, prompts: str | Sequence[Prompt], params: Params = None) -> list[Completion]:
        """Completes one string, or each prompt in a list of strings or of token-id lists."""
        return self._complete(self._calls.generate(prompts, params))

    def chat(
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
        return self._complete(self._calls.chat(conversations, params, options))

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> Generator[Piece, None, None]:
        """Streams a completion. It starts at the first `next`; closing the iterator cancels it."""
        return self._stream(self._calls.generate([prompt], params))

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
        options = chat_options(
            tools,
            tool_choice,
            template_options,
            parallel_tool_calls,
            continue_final_message,
            reasoning_effort,
        )
        return self._stream(self._calls.chat_each([messages], params, options))

    def _complete(self, call: Call) -> list[Completion]:
        events: SimpleQueue[IndexedEvent] = SimpleQueue()
        with Submission(self._service, call, events.put, streams=False) as submission:
            while submission.is_running:
                submission.read(events.get())
        return submission.completions

    def _stream(self, call: Call) -> Generator[Piece, None, None]:
        events: SimpleQueue[IndexedEvent] = SimpleQueue()
        with Submission(self._service, call, events.put, streams=True) as submission:
            while submission.is_running:
                yield submission.read(events.get())
