"""The files of a checkpoint in Hugging Face's layout."""

import json
import os
from abc import ABC, abstractmethod
from glob import glob
from pathlib import Path
from typing import Any

from foredraft._checkpoint.diagnosis import explain_absence
from foredraft._checkpoint.weight_files import LocalFile, WeightFile
from foredraft._types.errors import ForedraftError


class CheckpointFiles(ABC):
    _GGUF_SEPARATOR = "/"  # What comes between this name and a GGUF file's, to name that file.

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def location(self) -> Path:
        """The local folder that holds the files which have been downloaded."""
        return self.require("config.json").parent

    @abstractmethod
    def find(self, filename: str, *, download: bool = True) -> Path | None:
        """Returns the file's local path, after any download, or None if there is no such file."""

    @abstractmethod
    def filenames(self) -> list[str]:
        """Lists the files, for explaining an error. The list is empty if it cannot be had."""

    def has(self, filename: str) -> bool:
        """Says whether there is such a file, without downloading it."""
        return self.find(filename) is not None

    def weight_file(self, filename: str) -> WeightFile:
        return LocalFile.at(self.require(filename))

    def require(self, filename: str) -> Path:
        if path := self.find(filename):
            return path
        raise self._absent(filename)

    def read_text(self, filename: str) -> str | None:
        path = self.find(filename)
        try:
            return path.read_text(encoding="utf-8-sig") if path else None
        except (OSError, UnicodeError) as error:
            raise ForedraftError(f"cannot read {path}: {error}") from None

    def read_json(self, filename: str) -> dict[str, Any]:
        """Returns the file's JSON object, or an empty one if the checkpoint lacks the file."""
        text = self.read_text(filename)
        try:
            content = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ForedraftError(f"{filename} of {self.name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ForedraftError(f"{filename} of {self.name} does not hold a JSON object")
        return content

    def _absent(self, filename: str) -> ForedraftError:
        return ForedraftError(
            explain_absence(self.name, filename, self.filenames(), self._GGUF_SEPARATOR)
        )


class LocalFolder(CheckpointFiles):
    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(name)
        self._folder = folder.absolute()

    def find(self, filename: str, *, download: bool = True) -> Path | None:
        path = self._folder / filename
        return path if os.path.isfile(path) else None  # noqa: PTH113

    def filenames(self) -> list[str]:
        # Unlike Path.glob, this function never raises for a folder that cannot be read.
        return [*glob("*", root_dir=self._folder), *glob("*/*", root_dir=self._folder)]  # noqa: PTH207
