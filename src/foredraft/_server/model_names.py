"""The names by which clients may ask for the model."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from foredraft._checkpoint.source import is_on_disk
from foredraft._server.errors import ApiError
from foredraft._types.validation import user_path

_GGUF_SUFFIX = re.compile(r"(?<=.)\.gguf$", re.IGNORECASE)
_PART_SUFFIX = re.compile(r"(?<=.)-\d{5}-of-\d{5}$")


@dataclass(frozen=True)
class ModelNames:
    given: str  # The value of --name, or else MODEL as it was typed.
    short: str
    unlisted: tuple[str, ...] = ()  # They would only crowd a client's menu of models.

    @classmethod
    def of(cls, model: str, name: str | None) -> "ModelNames":
        """Without a `name`, a model on disk also has the name of its folder or its file."""
        if name or not is_on_disk(model):
            return cls(name or model, name or model)
        # Path.resolve would follow links, and a file in the hub's cache is a link to a hash.
        path = Path(os.path.abspath(user_path(model)))  # noqa: PTH100
        if path.is_dir():
            return cls(model, path.name or model)
        stem = _GGUF_SUFFIX.sub("", path.name)
        return cls(model, _PART_SUFFIX.sub("", stem), (stem, path.name))

    @property
    def listed(self) -> list[str]:
        return list(dict.fromkeys([self.given, self.short]))

    @property
    def accepted(self) -> list[str]:
        return list(dict.fromkeys([*self.listed, *self.unlisted]))

    def check(self, name: str | None) -> None:
        if name is not None and name not in self.accepted:
            message = f"this server has the model {self.short}, and not {name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    def for_response(self, requested: object) -> str:
        """A response repeats the name in its request, which may have left the name out."""
        return str(requested) if requested in self.accepted else self.given
