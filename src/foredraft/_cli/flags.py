"""Derives command-line flags from the declarations in _types/options.py."""

import inspect
import logging
from collections.abc import Callable, Collection
from dataclasses import Field, fields
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from msgspec import inspect as types

from foredraft._api.prompt_files import read_text
from foredraft._types.errors import OptionError
from foredraft._types.options import (
    OPTIONS_ACCEPTING_NONE,
    EngineOptions,
    SamplingParams,
    ServerOptions,
    Speculation,
    parse_option,
)
from foredraft._types.validation import choices, json_object, user_path

if TYPE_CHECKING:
    from foredraft._api.llm import LLM

ModelArgument = Annotated[
    str, typer.Argument(help="A hub name, a checkpoint folder or a GGUF file.")
]
SystemOption = Annotated[str | None, typer.Option(help="A system message.")]
RawOption = Annotated[bool, typer.Option("--raw", help="Leave out the chat template.")]
OptionValues = dict[str, Any]  # The keys are the options' names in the library.

_Command = TypeVar("_Command", bound=Callable[..., None])
_FIELDS = {
    field.name: field
    for options in (EngineOptions, Speculation, SamplingParams, ServerOptions)
    for field in fields(options)
}
_SCALARS = {types.IntType: int, types.FloatType: float, types.BoolType: bool}


def _log_details(is_asked: bool) -> None:
    if is_asked:
        logging.getLogger("foredraft").setLevel(logging.DEBUG)


_VERBOSE = inspect.Parameter(
    "verbose",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[
        bool,
        typer.Option(
            "--verbose",
            help="Also log the details of each choice, such as the memory budget.",
            callback=_log_details,
        ),
    ],
)


def names_of(*declarations: type) -> list[str]:
    return [field.name for declaration in declarations for field in fields(declaration)]


def help_of(name: str) -> str:
    """Returns the description with which an option is declared."""
    return str(_FIELDS[name].type.__metadata__[-1].description)  # type: ignore[union-attr]


def metavar_of(name: str) -> str | None:
    """Returns what the help shows as an option's value, or None if its type says enough."""
    if name == "logit_bias":
        return "ID=BIAS"
    words = choices(_FIELDS[name].type)
    if words and name in OPTIONS_ACCEPTING_NONE:
        words.append("none")
    return "|".join(words) or None


def with_flags(names: Collection[str]) -> Callable[[_Command], _Command]:
    """Decorates a command that ends in **kwargs, to give it a flag for each named option."""

    def decorate(command: _Command) -> _Command:
        signature = inspect.signature(command)
        *own, _ = signature.parameters.values()
        parameters = own + [_parameter(_FIELDS[name]) for name in names] + [_VERBOSE]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def given(flags: dict[str, Any]) -> OptionValues:
    """Returns the options whose flags were on the command line."""
    return {
        name: _value(name, flag)
        for name, flag in flags.items()
        if name in _FIELDS and flag not in (None, [])
    }


def parse_setting(text: str, names: Collection[str]) -> OptionValues:
    """Parses name=value, where the name must be one of `names`."""
    name, _, value = text.partition("=")
    name = name.replace("-", "_")
    if name not in names or not value:
        raise OptionError(f"{text!r} is not name=value with one of {', '.join(names)}")
    return {name: parse_option(name, value, _FIELDS[name].type)}


def pick(options: OptionValues, declaration: type) -> OptionValues:
    return {name: options[name] for name in names_of(declaration) if name in options}


def split_options(options: OptionValues) -> tuple[Speculation, EngineOptions]:
    return Speculation(**pick(options, Speculation)), EngineOptions(**pick(options, EngineOptions))


def without_draft_model(options: OptionValues) -> OptionValues:
    """Leaves out the draft model's options. `draft_tokens` stays, because lookup uses it too."""
    return {
        name: value
        for name, value in options.items()
        if not name.startswith("draft") or name == "draft_tokens"
    }


def open_llm(model: str, options: OptionValues) -> "LLM":
    from foredraft._api.llm import LLM

    speculation, engine_options = split_options(options)
    return LLM(model, speculation=speculation, **vars(engine_options))


def command_line(options: OptionValues) -> list[str]:
    """Returns the command-line words that would set these options."""
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(flag_of(name if value else f"no_{name}"))
        else:
            words += [flag_of(name), "none" if value is None else str(value)]
    return words


def flag_of(name: str) -> str:
    return "--speculation" if name == "method" else "--" + name.replace("_", "-")


@cache
def _parameter(field: Field[Any]) -> inspect.Parameter:
    flag = flag_of(field.name)
    if field.default is True or field.name == "strict_schema":
        flag += f"/--no-{flag[2:]}"
    description = help_of(field.name)
    if field.default:
        description += f" [default: {field.default}]"
    metavar = metavar_of(field.name)
    kind = _flag_type(types.type_info(field.type))
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, typer.Option(flag, help=description, metavar=metavar)],
    )


def _flag_type(declared: types.Type) -> Any:
    match declared:
        case types.Metadata(type=inner) | types.UnionType(types=[inner, *_]):
            return _flag_type(inner)
        case types.ListType(item_type=item):
            return list[int] if _flag_type(item) is int else list[str]
        case types.DictType():
            return list[str]
    return _SCALARS.get(type(declared), str)


def _value(name: str, flag: Any) -> Any:
    if name in OPTIONS_ACCEPTING_NONE and flag.lower() == "none":
        return None
    if name == "json_schema" and not flag.lstrip().startswith("{"):
        return _schema_file(flag)
    if name != "logit_bias":
        return flag
    try:
        return {int(token): float(bias) for token, bias in (pair.split("=") for pair in flag)}
    except ValueError:
        raise OptionError("--logit-bias takes a token id and a number, as in 42=-1.5") from None


def _schema_file(name: str) -> dict[str, Any]:
    try:
        text = read_text(user_path(name))
    except OptionError as error:
        raise OptionError(f"--json-schema takes a JSON object or a file, but {error}") from None
    return json_object(f"the schema in {name}", text)
