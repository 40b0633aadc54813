"""Checks values from users and files against types, with errors that name the cause."""

import json
import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from foredraft._types.errors import OptionError

_SCALARS = frozenset({str, int, float, bool, type(None)})


def checked(name: str, value: Any, annotation: Any, *, strict: bool = True) -> Any:
    """Returns a copy of `value` as the annotated type, or raises an error that names the option."""
    try:
        return msgspec.convert(_plain(value), annotation, strict=strict)
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        problem = str(error).replace("`", "").replace("null", "None")
        if problem.startswith("Invalid enum") and choices(annotation):
            problem = "expected one of " + ", ".join(choices(annotation))
        elif not strict and (wanted := re.match(r"Expected (int|float)\b.*got str$", problem)):
            problem = "expected a whole number" if wanted[1] == "int" else "expected a number"
        raise OptionError(
            f"{name} cannot be {reprlib.repr(value)}: {problem[0].lower()}{problem[1:]}"
        ) from None


def json_object(name: str, value: str | Mapping[str, Any]) -> dict[str, Any]:
    """Returns a JSON object, given its text or a mapping that JSON can express."""
    try:
        text = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"{name} is not a JSON object: {error}") from None


def user_path(name: str) -> Path:
    """Expands ~ as a shell does. Unlike Path.expanduser, it accepts ~name of an unknown user."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def choices(annotation: Any) -> list[str]:
    """Returns the strings that the Literals in an annotation allow."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [word for part in get_args(annotation) for word in choices(part)]


def _plain(value: Any) -> Any:
    """Turns paths and NumPy's numbers and arrays into built-in values."""
    if type(value) in _SCALARS or (type(value) is list and _SCALARS.issuperset(map(type, value))):
        return value  # The tests below would be slow for a vocabulary, or for a long prompt.
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
