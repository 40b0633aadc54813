"""Turns the arguments of the library's methods into the engine's requests."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, Literal, TypeVar

from foredraft._engine.request import EngineRequest
from foredraft._runtime.service import EncodedPrompt, Service
from foredraft._text.chat.messages import Message
from foredraft._text.chat.renderer import ChatOptions
from foredraft._text.chat.tools import ToolSet
from foredraft._types.errors import AbandonedError, OptionError, located
from foredraft._types.options import Count, ReasoningEffort, SamplingParams
from foredraft._types.validation import checked

Prompt = str | Sequence[int]
Conversations = Sequence[Message] | Sequence[Sequence[Message]]
Params = SamplingParams | Sequence[SamplingParams] | None
Tools = Sequence[Mapping[str, Any]] | None
ToolChoiceArgument = Literal["auto", "none", "required"] | Mapping[str, Any]

_Input = TypeVar("_Input")


class Call:
    """The requests of one call of a method, in the order of its prompts."""

    def __init__(self, argument: str, count: int) -> None:
        self.requests: list[EngineRequest] = []
        self._argument = argument
        self._count = count

    def errors_located(self, index: int) -> AbstractContextManager[None]:
        """If there are several prompts, an error says which one it is about."""
        return located(f"{self._argument}[{index}]" if self._count > 1 else "")


class CallBuilder:
    """Builds a Call: tokenizes its prompts, and waits for their grammars to compile.

    Once `abandoned` is set, it raises AbandonedError.
    """

    def __init__(self, service: Service, abandoned: threading.Event | None = None) -> None:
        self._service = service
        self._abandoned = abandoned

    def generate(self, prompts: str | Sequence[Prompt], params: Params) -> Call:
        listed = [prompts] if isinstance(prompts, str) else checked("prompts", prompts, list[Any])
        return self._build("prompts", listed, self._encode, params)

    def chat(self, conversations: Conversations, params: Params, options: ChatOptions) -> Call:
        listed = checked("conversations", conversations, list[Any])
        if not (listed and isinstance(listed[0], list)):
            listed = [listed]
        return self.chat_each(listed, params, options)

    def chat_each(
        self, conversations: list[Sequence[Message]], params: Params, options: ChatOptions
    ) -> Call:
        encode = partial(self._service.encode_chat, options=options, abandoned=self._abandoned)
        return self._build("conversations", conversations, encode, params)

    def _encode(self, prompt: Prompt) -> EncodedPrompt:
        if isinstance(prompt, str):
            return EncodedPrompt(self._service.encode(prompt, self._abandoned))
        return EncodedPrompt(checked("a prompt", prompt, str | list[Count]))

    def _build(
        self,
        argument: str,
        prompts: list[_Input],
        encode: Callable[[_Input], EncodedPrompt],
        params: Params,
    ) -> Call:
        call, abandoned = Call(argument, len(prompts)), self._abandoned
        make = self._service.inputs.make
        predict = cache(partial(self._service.encode_prediction, abandoned=abandoned))
        for index, each in enumerate(_one_for_each(params, len(prompts))):
            if abandoned and abandoned.is_set():
                raise AbandonedError
            with call.errors_located(index):
                tokens, context = encode(prompts[index])
                request = make(tokens, each, context, abandoned, predict(each.prediction))
            call.requests.append(request)
        return call


def chat_options(
    tools: Tools,
    tool_choice: ToolChoiceArgument,
    template_options: Mapping[str, Any] | None,
    parallel_tool_calls: bool,
    continue_final_message: bool,
    reasoning_effort: ReasoningEffort | None,
) -> ChatOptions:
    return ChatOptions(
        tool_set=ToolSet.of(tools, tool_choice, parallel=parallel_tool_calls),
        template_options=template_options,
        reasoning_effort=reasoning_effort,
        continue_final_message=continue_final_message,
    )


def _one_for_each(params: Params, count: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * count
    if not isinstance(params, list | tuple) or not all(
        isinstance(each, SamplingParams) for each in params
    ):
        raise OptionError("params must be a SamplingParams, or a list of them")
    if len(params) != count:
        raise OptionError(f"there are {len(params)} params for {count} prompts")
    return params
