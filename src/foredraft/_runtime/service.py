"""A running engine, as the LLM class and the server both use it."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from foredraft._engine.output import OutputBuilder
from foredraft._engine.request import EngineRequest
from foredraft._engine.sequence import Event, SequenceState
from foredraft._engine.thread import EngineStatus, EngineThread
from foredraft._runtime.build import build
from foredraft._text.messages import Message
from foredraft._text.prompt_encoder import PromptEncoder
from foredraft._text.tools import ToolSet
from foredraft._types.errors import ForedraftError, OptionError
from foredraft._types.options import EngineOptions, Speculation


class Service:
    """Loads the models, and takes requests from any thread."""

    def __init__(self, model: str, speculation: Speculation, options: EngineOptions) -> None:
        parts = build(model, speculation, options)
        self.inputs = parts.inputs
        self.budget = parts.budget
        self.tokenizer = parts.inputs.tokenizer
        context = self.inputs.max_context
        self._encoder = PromptEncoder(self.tokenizer, context, self.budget.longest_text(context))
        self._pools = parts.engine.pools
        self._engine_thread = EngineThread(parts.engine, on_exit=parts.close)

    def encode(self, text: str, abandoned: threading.Event | None = None) -> list[int]:
        return self._encoder.encode(text, abandoned) if text else []

    def encode_chat(
        self,
        messages: Sequence[Message],
        tool_set: ToolSet | None,
        template_options: Mapping[str, Any] | None,
        abandoned: threading.Event | None = None,
    ) -> list[int]:
        tools = tool_set.offered if tool_set else []
        text = self.tokenizer.template.render(messages, template_options, tools)
        return self._encoder.encode_rendered(text, abandoned)

    def encode_prediction(
        self, text: str | None, abandoned: threading.Event | None = None
    ) -> list[int]:
        """A prediction has a prompt's limits. It is part of an answer, so it gets no BOS."""
        try:
            return self._encoder.encode_rendered(text, abandoned) if text else []
        except OptionError as error:
            raise type(error)(str(error).replace("the prompt", "the prediction", 1)) from None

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
