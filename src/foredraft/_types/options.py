"""Every option, declared once. Its validation and its flag are derived from the declaration."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol, runtime_checkable

from msgspec import Meta

from foredraft._types.errors import OptionError
from foredraft._types.validation import checked, json_object

MAX_DRAFT_TOKENS = 64
MAX_OUTCOMES = 256
# On a command line, the word "none" sets these options to None.
OPTIONS_ACCEPTING_NONE = ("draft", "quantize", "draft_quantize", "kv_quantize", "weight_cache")
METHODS_WITH_A_MODEL = ("auto", "chain", "tree", "ssd")  # These can use a draft model.

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Size = Annotated[int, Meta(ge=1, lt=2**31)]
ThreadCount = Annotated[int, Meta(ge=1, le=1024)]
RankCount = Annotated[int, Meta(ge=1, le=64)]
Temperature = Annotated[float, Meta(ge=0, le=1e30)]
TopP = Annotated[float, Meta(gt=0, le=1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
RepetitionPenalty = Annotated[float, Meta(ge=1e-6, le=1e6)]
Penalty = Annotated[float, Meta(ge=-1e6, le=1e6)]
Bias = Annotated[float, Meta(le=1e30)]
DraftTokens = Annotated[int, Meta(ge=1, le=MAX_DRAFT_TOKENS)]
Outcomes = Annotated[int, Meta(ge=1, le=MAX_OUTCOMES)]

Method = Literal["auto", "off", "lookup", "chain", "tree", "ssd"]
DraftShape = Literal["auto", "chain", "tree"]
Acceptance = Literal["shared-noise", "ratio"]
FanOut = Literal["adaptive", "geometric", "uniform"]
Backup = Literal["auto", "draft", "lookup"]
Quantization = Literal["int8", "int4"]
KvQuantization = Literal["int8"]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
BackendName = Literal["auto", "native", "torch"]
DtypeName = Literal["auto", "float32", "float16", "bfloat16"]


@runtime_checkable
class _SchemaClass(Protocol):
    """A pydantic model, for example."""

    def model_json_schema(self) -> dict[str, Any]: ...


if TYPE_CHECKING:
    _Schema = str | Mapping[str, Any] | _SchemaClass
else:  # A class is replaced by its schema before the fields are validated.
    _Schema = str | Mapping[str, Any]


def _doc(description: str) -> Meta:
    return Meta(description=description)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens, and when to stop.

    The steps apply in this order: penalties, bias and masks, temperature, top-k, top-p, min-p. If
    one of the first five fields is unset, it takes its value from the checkpoint's generation
    config. If that has none either, the step is skipped.
    """

    temperature: Annotated[
        Temperature | None, _doc("The sampling temperature. 0 is greedy decoding.")
    ] = None
    top_k: Annotated[
        Count | None, _doc("Sample from the k likeliest tokens. 0 keeps all tokens.")
    ] = None
    top_p: Annotated[
        TopP | None, _doc("Sample from the fewest tokens whose probabilities reach this sum.")
    ] = None
    min_p: Annotated[
        Fraction | None,
        _doc("Drop tokens whose probability is below this share of the top token's."),
    ] = None
    repetition_penalty: Annotated[
        RepetitionPenalty | None,
        _doc("Values above 1 discourage tokens that are in the prompt or the output."),
    ] = None
    presence_penalty: Annotated[
        Penalty, _doc("Subtracted once from the logit of each token that is in the output.")
    ] = 0.0
    frequency_penalty: Annotated[
        Penalty, _doc("Subtracted from a token's logit for each time that it is in the output.")
    ] = 0.0
    logit_bias: Annotated[
        Mapping[Count, Bias] | None, _doc("A number to add to a token's logit, by token id.")
    ] = None
    seed: Annotated[int | None, _doc("The random seed, which makes sampling repeatable.")] = None
    max_tokens: Annotated[Size | None, _doc("The most tokens to generate.")] = None
    min_tokens: Annotated[
        Count, _doc("Generate this many tokens before a stop token or stop string counts.")
    ] = 0
    stop: Annotated[Sequence[str] | str | None, _doc("Strings that end the answer.")] = None
    stop_token_ids: Annotated[Sequence[Count] | None, _doc("Token ids that end the answer.")] = None
    ignore_eos: Annotated[bool, _doc("Keep generating after an end-of-sequence token.")] = False
    logprobs: Annotated[
        Count | None, _doc("Report each generated token's logprob, and this many top logprobs.")
    ] = None
    prompt_logprobs: Annotated[
        Count | None, _doc("Report each prompt token's logprob, and this many top logprobs.")
    ] = None
    json_schema: Annotated[
        _Schema | None,
        _doc("Constrain the answer to JSON that fits this schema: a file, or its text."),
    ] = None
    regex: Annotated[
        str | None, _doc("Constrain the whole answer to match this regular expression.")
    ] = None
    prediction: Annotated[
        str | None, _doc("Text that the answer will probably resemble. It changes only the speed.")
    ] = None
    max_reasoning_tokens: Annotated[
        Count | None, _doc("End the model's thought after this many tokens, so that it answers.")
    ] = None
    strict_schema: Annotated[
        bool | None,
        _doc("Refuse a schema that cannot be enforced whole, and do not enforce just a part."),
    ] = None

    def __post_init__(self) -> None:
        if isinstance(self.json_schema, type | _SchemaClass):
            object.__setattr__(self, "json_schema", _schema_of(self.json_schema))
            # A generated schema may have keywords that no grammar can enforce. The class will check
            # those when it parses the answer, so by default they are no reason to refuse it.
            object.__setattr__(self, "strict_schema", bool(self.strict_schema))
        _validate(self)
        if isinstance(self.json_schema, str | Mapping):
            object.__setattr__(self, "json_schema", json_object("json_schema", self.json_schema))
            if self.regex is not None:
                raise OptionError("an answer can follow json_schema or regex, but not both")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise OptionError(
                f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})"
            )
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", [self.stop])
        if "" in (self.stop or ()):
            raise OptionError("stop holds an empty string, which would match everywhere")


_DRAFTING_METHODS = ("auto", "lookup", "chain", "tree", "ssd")
_METHODS_BY_OPTION = {
    "draft_tokens": _DRAFTING_METHODS,
    "acceptance": _DRAFTING_METHODS,
    "shape": ("ssd",),
    "outcomes": ("ssd",),
    "fan_out": ("ssd",),
    "backup": ("ssd",),
    "downweight": ("ssd",),
}


@dataclass(frozen=True)
class Speculation:
    """How to draft tokens. Under the shared-noise rule, no setting here changes the text."""

    method: Annotated[Method, _doc("The speculative decoding method.")] = "auto"
    _: KW_ONLY
    draft_tokens: Annotated[
        DraftTokens | None,
        _doc("Draft tokens to verify in each round. If unset, the planner decides."),
    ] = None
    acceptance: Annotated[
        Acceptance,
        _doc("How drafts are verified: Gumbel-max coupling, or rejection sampling (ratio)."),
    ] = "shared-noise"
    shape: Annotated[DraftShape, _doc("For ssd: whether drafts are chains or trees.")] = "auto"
    outcomes: Annotated[
        Outcomes | None,
        _doc("For ssd: how many outcomes to draft ahead for. If unset, as time allows."),
    ] = None
    fan_out: Annotated[
        FanOut, _doc("For ssd: how the outcomes are spread over a draft's positions.")
    ] = "adaptive"
    backup: Annotated[
        Backup, _doc("For ssd: what drafts after a miss in the speculation cache.")
    ] = "auto"
    downweight: Annotated[
        Fraction | None,
        _doc("For ssd: the constant C of Saguaro sampling. It needs the ratio rule."),
    ] = None

    def __post_init__(self) -> None:
        _validate(self)
        for name, methods in _METHODS_BY_OPTION.items():
            if self.method not in methods and getattr(self, name) != getattr(Speculation, name):
                raise OptionError(
                    f"{name} has no meaning under the method {self.method!r}; "
                    f"leave it out, or use {' or '.join(map(repr, methods))}"
                )
        if self.downweight is not None and self.acceptance != "ratio":
            raise OptionError("downweight needs acceptance='ratio'")
        if self.acceptance == "ratio" and "tree" in (self.method, self.shape):
            raise OptionError("the ratio rule verifies chains only; trees need 'shared-noise'")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The keyword arguments of LLM, apart from `speculation`."""

    draft: Annotated[
        str | None, _doc("The draft: a model, a head, a worker's tcp://host:port, auto or none.")
    ] = "auto"
    quantize: Annotated[
        Quantization | None,
        _doc("Quantize the target model's weights. If unset, they stay as stored."),
    ] = None
    draft_quantize: Annotated[
        Literal["auto", Quantization] | None,
        _doc("Quantize the draft model's weights. With none, they stay as stored."),
    ] = "auto"
    device: Annotated[str, _doc("Where the target model runs: auto, cpu, cuda:N or mps.")] = "auto"
    draft_device: Annotated[str, _doc("Where the draft model runs: auto, cpu, cuda:N or mps.")] = (
        "auto"
    )
    backend: Annotated[
        BackendName,
        _doc("The target model's back end. auto is native on a CPU and torch on a GPU."),
    ] = "auto"
    draft_backend: Annotated[
        BackendName, _doc("The draft model's back end. auto is native on a CPU and torch on a GPU.")
    ] = "auto"
    tensor_parallel: Annotated[
        RankCount, _doc("Shard the target model over this many ranks, on the torch back end.")
    ] = 1
    cuda_graphs: Annotated[bool, _doc("Replay forward passes as CUDA graphs.")] = True
    threads: Annotated[
        ThreadCount | None,
        _doc("CPU threads for the engine. If unset, all cores that no worker takes."),
    ] = None
    draft_threads: Annotated[
        ThreadCount | None,
        _doc("CPU threads for a local SSD worker. Setting this lets auto choose ssd on a CPU."),
    ] = None
    max_context: Annotated[
        Size | None, _doc("The most tokens in a sequence, including its prompt.")
    ] = None
    kv_cache_tokens: Annotated[
        Size | None, _doc("The KV cache's size in tokens. If unset, free memory decides it.")
    ] = None
    prefix_cache_tokens: Annotated[
        Count | None,
        _doc("Tokens of KV cache to keep for later requests. 0 turns prefix caching off."),
    ] = None
    draft_key: Annotated[
        str | None, _doc("The engine's key file from draft-keys, for a worker that has keys.")
    ] = None
    trace: Annotated[str | None, _doc("Write a Perfetto timeline to this file.")] = None
    kv_quantize: Annotated[
        KvQuantization | None,
        _doc("Quantize the KV cache, on the native back end. If unset, it has 16-bit floats."),
    ] = None
    weight_cache: Annotated[
        str | None, _doc("Where packed weights are kept for a quick start: auto, a folder or none.")
    ] = "auto"
    chat_template: Annotated[
        str | None,
        _doc("A Jinja chat template to use in place of the model's: a file, or its text."),
    ] = None
    special_tokens_in_messages: Annotated[
        bool, _doc("Read a special token's spelling inside a message as that token, not as text.")
    ] = False
    dtype: Annotated[
        DtypeName,
        _doc("The type that the target model computes in. Naming one selects the torch back end."),
    ] = "auto"

    def __post_init__(self) -> None:
        _validate(self)
        if self.weight_cache is not None and (
            self.weight_cache in ("", "none") or "\0" in self.weight_cache
        ):
            raise OptionError(
                f"weight_cache cannot be {reprlib.repr(self.weight_cache)}: "
                "expected auto, a folder or None"
            )
        for name in ("device", "draft_device"):
            if not re.fullmatch(
                r"auto|cpu|mps|cuda(:(0|[1-9][0-9]{0,3}))?", value := getattr(self, name)
            ):
                raise OptionError(
                    f"{name} cannot be {reprlib.repr(value)}: expected auto, cpu, cuda:N or mps"
                )


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """The options that `foredraft serve` and Ray Serve share. Each validates them as it parses."""

    api_key: Annotated[
        str | None, _doc("The key that clients must send. If unset, $FOREDRAFT_API_KEY is used.")
    ] = None
    name: Annotated[
        str | None,
        _doc("The name by which clients ask for the model. If unset, MODEL or its file's stem."),
    ] = None
    max_queue: Annotated[
        Size, _doc("The most sequences that may be running or waiting. More get status 503.")
    ] = 256
    drain_seconds: Annotated[
        Count, _doc("How long running requests have to finish after SIGTERM or Ctrl-C.")
    ] = 60
    allow_origin: Annotated[
        Sequence[str] | str,
        _doc("Let web pages from this origin, such as http://localhost:5173, use the server."),
    ] = ()
    inline_reasoning: Annotated[
        bool, _doc("Leave a thought in a chat completion's content, with its tags.")
    ] = False


def parse_option(name: str, text: str, annotation: Any) -> Any:
    """Converts an option's text from a command line to its declared type."""
    value = None if name in OPTIONS_ACCEPTING_NONE and text.lower() == "none" else text
    return checked(name, value, annotation, strict=False)


def _schema_of(model: object) -> dict[str, Any]:
    name = getattr(model, "__name__", type(model).__name__)
    if not isinstance(model, _SchemaClass):
        raise OptionError(
            f"json_schema cannot be the class {name}, which has no model_json_schema; "
            "give a pydantic model, or the schema itself"
        )
    try:
        return model.model_json_schema()
    except Exception as error:
        raise OptionError(f"the class {name} gives no JSON schema: {error}") from error


def _validate(options: Any) -> None:
    for field in fields(options):
        value = checked(field.name, getattr(options, field.name), field.type)
        object.__setattr__(options, field.name, value)
