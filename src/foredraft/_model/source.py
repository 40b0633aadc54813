"""Finds a model by its name: a folder, a GGUF file, or either on the Hugging Face Hub."""

import os

from foredraft._checking import user_path
from foredraft._model.files import Files, Folder
from foredraft._model.gguf_file import GgufFile
from foredraft._model.hub import HubName, Repository

Source = Files | GgufFile


def is_on_disk(name: str) -> bool:
    # Unlike Path's methods, this says no to a name that cannot be a path at all.
    return bool(name) and os.path.exists(user_path(name))  # noqa: PTH110


def open_source(name: str) -> Source:
    if is_on_disk(name):
        path = user_path(name)
        return Folder(name, path) if path.is_dir() else GgufFile(name, path)
    repository = Repository(name)
    if tag := HubName.of(name).tag:
        return GgufFile(name, repository.fetch_gguf(tag))
    repository.require("config.json")
    return repository
