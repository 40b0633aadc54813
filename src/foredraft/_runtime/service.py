"""A running engine, as the LLM class and the server both use it."""

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from foredraft._engine.output import OutputBuilder
from foredraft._engine.request import EngineRequest
from foredraft._engine.sequence import Event, SequenceState
from foredraft._engine.thread import EngineStatus, EngineThread
from foredraft._runtime.build import build
from foredraft._text.chat.messages import Message
from foredraft._text.chat.renderer import ChatOptions, ReplyContext
from foredraft._text.prompt_encoder import PromptEncoder
from foredraft._types.errors import ForedraftError, OptionError
from foredraft._types.options import EngineOptions, Speculation


class EncodedPrompt(NamedTuple):
    tokens: list[int]
    context: ReplyContext | None = None  # None for a raw prompt.


class Service:
    """Loads the models, and takes requests from any thread."""

    def __init__(self, model: str, speculation: Speculation, options: EngineOptions) -> None:
        parts = build(model, speculation, options)
        self.name = model
        self.inputs = parts.inputs
        self.budget = parts.budget
        self.tokenizer = parts.inputs.tokenizer
        context = self.inputs.max_context
        self.encoder = PromptEncoder(self.tokenizer, context, self.budget.longest_text(context))
        self._pools = parts.engine.pools
        self._engine_thread = EngineThread(parts.engine, on_exit=parts.close)

    def encode(self, text: str, abandoned: threading.Event | None = None) -> list[int]:
        return self.encoder.encode(text, abandoned) if text else []

    def encode_chat(
        self,
        messages: Sequence[Message],
        options: ChatOptions,
        abandoned: threading.Event | None = None,
        *,
        must_fit: bool = True,
    ) -> EncodedPrompt:
        text, context = self.inputs.renderer.render(messages, options)
        tokens = self.encoder.encode(text, abandoned, add_special_tokens=False, must_fit=must_fit)
        return EncodedPrompt(tokens, context)

    def encode_prediction(
        self, text: str | None, abandoned: threading.Event | None = None
    ) -> list[int]:
        """A prediction has a prompt's limits. It is part of an answer, so it gets no BOS."""
        try:
            return self.encoder.encode(text, abandoned, add_special_tokens=False) if text else []
        except OptionError as error:
            raise type(error)(str(error).replace("the prompt", "the prediction")) from None

    def check_decodable(self, name: str, tokens: Sequence[int]) -> None:
        """An id may be the tokenizer's alone, or one of the model's rows of padding."""
        size = max(self.tokenizer.size, self.inputs.vocabulary)
        if (highest := max(tokens, default=0)) >= size:
            raise OptionError(f"{name} has the id {highest}, but the model's ids end at {size - 1}")

    def new_sequences(
        self, requests: Sequence[EngineRequest], emit: Callable[[int, Event], None]
    ) -> list[SequenceState]:
        """Once submitted, each calls `emit` on the engine's thread, with its index and an event."""
        group = object()
        return [
            SequenceState(
                each,
                OutputBuilder(each, self.tokenizer),
                self._pools,
                partial(emit, index),
                group,
            )
            for index, each in enumerate(requests)
        ]

    def submit(self, sequences: Sequence[SequenceState]) -> None:
        self._engine_thread.submit(sequences)

    def cancel(self, sequences: Iterable[SequenceState]) -> None:
        for sequence in sequences:
            self._engine_thread.cancel(sequence)

    def status(self) -> EngineStatus:
        return self._engine_thread.status()

    def check_health(self) -> None:
        if fault := self.status().fault:
            raise ForedraftError(fault)

    def close(self) -> None:
        self._engine_thread.close()
