"""The request fields and the interfaces that chat and text completions share."""

import secrets
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Protocol

from msgspec import Meta, Struct, field

from foredraft._engine.request import EngineRequest
from foredraft._runtime.service import EncodedPrompt, Service
from foredraft._server import limits
from foredraft._server.errors import ApiError, Json
from foredraft._server.memory import MemoryClaim
from foredraft._types.options import Count, Fraction, RepetitionPenalty, SamplingParams
from foredraft._types.results import Completion, Piece

_OpenAiPenalty = Annotated[float, Meta(ge=-2, le=2)]
_OpenAiBias = Annotated[float, Meta(ge=-100, le=100)]
_StopString = Annotated[str, Meta(max_length=limits.STOP_CHARACTERS)]
StopStrings = Annotated[list[_StopString], Meta(max_length=limits.STOP_STRINGS)]
_TOKEN_LIST_LIMIT = Meta(max_length=limits.TOKEN_LIST)
_PROMPT_TOKEN_BYTES = 40  # A Python int, and the list's pointer to it.


class StrictStruct(Struct, kw_only=True, forbid_unknown_fields=True):
    """Refuses unknown fields, because the client may expect them to change the output."""


class TextFormat(StrictStruct, tag="text"):
    pass


class ObjectFormat(StrictStruct, tag="json_object"):
    schema: dict[str, Any] | None = None  # llama.cpp takes a schema here.


class NamedSchema(StrictStruct):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None  # Unless it is true, as much of the schema is enforced as can be.


class SchemaFormat(StrictStruct, tag="json_schema"):
    json_schema: NamedSchema


class StreamOptions(StrictStruct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


@dataclass(frozen=True)
class Preparation:
    """What the threads that prepare one request work with."""

    service: Service
    claim: MemoryClaim
    abandoned: threading.Event  # Set once nobody waits for the request.
    check_model: Callable[[str | None], None]
    inline_reasoning: bool

    def claimed(self, prompt: list[int]) -> list[int]:
        """Charges the token ids to the request's memory claim, and returns them."""
        self.claim.grow(_PROMPT_TOKEN_BYTES * len(prompt))
        return prompt


class ChoiceFormatter(Protocol):
    """Formats one choice of a response, which is the output of one sequence."""

    request: EngineRequest
    # About how much memory the choice takes, in the engine's records and then as JSON.
    echo_bytes: int  # For a prompt that the response repeats or scores.
    token_bytes: int  # For each token of the answer.

    def deltas(self, piece: Piece) -> list[Json]:
        """Returns the choice's entries in the stream's chunks for the next piece."""

    def full(self, completion: Completion) -> Json:
        """Returns the choice's entry in a response that is not streamed."""


class SamplingFields(StrictStruct, kw_only=True):
    """The fields of every route that generates, whether or not the route's own API has them."""

    model: str | None = None
    stream: bool = False
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    presence_penalty: _OpenAiPenalty = 0
    frequency_penalty: _OpenAiPenalty = 0
    logit_bias: Annotated[dict[Count, _OpenAiBias], _TOKEN_LIST_LIMIT] | None = None
    seed: int | None = None
    stop: _StopString | StopStrings = ""
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Fraction | None = None
    repetition_penalty: RepetitionPenalty | None = None
    min_tokens: Count = 0
    stop_token_ids: Annotated[list[Count], _TOKEN_LIST_LIMIT] | None = None
    ignore_eos: bool = False
    regex: str | None = None
    max_reasoning_tokens: Count | None = None

    @property
    def stop_strings(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return [stop for stop in stops if stop]


class GenerationRequest(SamplingFields, kw_only=True):
    """The fields that the bodies of both completion routes have."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    n: Annotated[int, Meta(ge=1, le=limits.CHOICES)] = 1
    stream_options: StreamOptions | None = None
    response_format: TextFormat | ObjectFormat | SchemaFormat = field(default_factory=TextFormat)

    def __post_init__(self) -> None:
        if self.stream_options and not self.stream:
            raise ApiError(400, "stream_options needs stream: true", param="stream_options")
        if self.stream_options and self.stream_options.include_obfuscation:
            name = "stream_options.include_obfuscation"
            raise ApiError(400, f"{name} is not supported", param=name)

    @property
    def choice_count(self) -> int:
        return self.n

    @property
    def has_grammar(self) -> bool:
        """Whether the request may need a grammar. For some models, a limit on the thought does."""
        has_rule = self.regex is not None or not isinstance(self.response_format, TextFormat)
        return has_rule or self.max_reasoning_tokens is not None

    @property
    def has_logprobs(self) -> bool:
        raise NotImplementedError

    @property
    def has_prediction(self) -> bool:
        return False

    @property
    def repeated_bytes(self) -> int:
        """How many more bytes than the body the prompts may have, by repeating parts of it."""
        return 0

    def encode(self, preparation: Preparation) -> list[EncodedPrompt]:
        """Tokenizes the prompts and then any prediction, so it must not run on the event loop."""
        raise NotImplementedError

    def choices(
        self, preparation: Preparation, prompts: list[EncodedPrompt]
    ) -> Sequence[ChoiceFormatter]:
        """Returns n choices for each prompt, in order. It waits for any grammar to compile."""
        raise NotImplementedError

    def params(self, service: Service, **overrides: Any) -> SamplingParams:
        temperature = self.temperature
        # Use the checkpoint's temperature if it samples, and otherwise OpenAI's default of 1.
        if temperature is None:
            temperature = service.inputs.defaults.temperature or 1.0
        form = self.response_format
        return SamplingParams(
            temperature=temperature,
            top_k=None if self.top_k is None else max(self.top_k, 0),
            top_p=None if self.top_p is None else max(self.top_p, 1e-9),
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            seed=self.seed,
            min_tokens=self.min_tokens,
            stop=self.stop_strings,
            ignore_eos=self.ignore_eos,
            json_schema=self._schema(),
            regex=self.regex,
            strict_schema=isinstance(form, SchemaFormat) and bool(form.json_schema.strict),
            max_reasoning_tokens=self.max_reasoning_tokens,
            **{"stop_token_ids": self.stop_token_ids, **overrides},
        )

    def _schema(self) -> Json | None:
        match self.response_format:
            case TextFormat():
                return None
            case SchemaFormat(json_schema=NamedSchema(schema=dict(schema))):
                return schema
            case ObjectFormat(schema=dict(schema)):
                return schema
        return {"type": "object"}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
