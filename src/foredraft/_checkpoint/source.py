"""Finds a model by its name: a folder, a GGUF file, or either on the Hugging Face Hub."""

import os
from difflib import get_close_matches
from pathlib import Path

from foredraft._checkpoint.diagnosis import gguf_models
from foredraft._checkpoint.files import CheckpointFiles, LocalFolder
from foredraft._checkpoint.gguf_file import GgufFile, parts_of
from foredraft._checkpoint.hub import HubName, Repository
from foredraft._checkpoint.weight_files import LocalFile
from foredraft._types.errors import ForedraftError
from foredraft._types.validation import user_path

CheckpointSource = CheckpointFiles | GgufFile


def is_on_disk(name: str) -> bool:
    # Path.exists would raise for a name that cannot be a path, such as one that is too long.
    return bool(name) and os.path.exists(user_path(name))  # noqa: PTH110


def absolute_name(name: str) -> str:
    """Returns a name for the model that does not depend on the working folder."""
    return str(user_path(name).resolve()) if is_on_disk(name) else name


def open_source(name: str) -> CheckpointSource:
    path = user_path(name)
    if is_on_disk(name):
        if path.is_dir():
            return LocalFolder(name, path)
        folder = path.absolute().parent
        return GgufFile(name, [LocalFile.at(folder / each) for each in parts_of(path.name)])
    repository = Repository(name)
    if tag := HubName.of(name).tag:
        return GgufFile(name, repository.gguf_parts(tag))
    # A repository's name can end in .gguf too.
    if name.lower().endswith(".gguf") and (
        is_on_disk(str(path.parent)) or not repository.filenames()
    ):
        raise _no_gguf_file(name, path)
    repository.require("config.json")
    return repository


def _no_gguf_file(name: str, path: Path) -> ForedraftError:
    neighbours = gguf_models(LocalFolder(name, path.parent).filenames())
    if closest := get_close_matches(path.name, neighbours, 1):
        remedy = f"did you mean {Path(name).parent / closest[0]}?"
    else:
        remedy = "check the path, or name a file on the hub as owner/name:file.gguf"
    return ForedraftError(f"there is no file {name}; {remedy}")
