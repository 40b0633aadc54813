"""Suggests models on this machine, for a name that leads nowhere."""

import os
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from glob import glob
from pathlib import Path

from foredraft._checkpoint.diagnosis import gguf_models
from foredraft._types.validation import user_path

_MOST_SUGGESTIONS = 3
_LEAST_LIKENESS = 0.75
_LONGEST_NAME = 300


def did_you_mean(name: str) -> str:
    """Returns a question to end an error's message with, or "" if no name is similar."""
    if len(name) > _LONGEST_NAME or "\0" in name:
        return ""
    models = {*_cached_models(), *_neighbours(name)} - {name}
    ranked = sorted((-_likeness(name, model), model) for model in models)
    like = [model for likeness, model in ranked if -likeness >= _LEAST_LIKENESS]
    return f". Did you mean {' or '.join(like[:_MOST_SUGGESTIONS])}?" if like else ""


def _likeness(typed: str, model: str) -> float:
    """A name may be misspelt, lack its owner, or be shortened as in Ollama's smollm2:135m."""
    typed, model = (each.lower().rstrip("/").rpartition("/")[2] for each in (typed, model))
    spelling = SequenceMatcher(None, typed, model).ratio()
    words, own = (set(re.findall(r"[a-z]+|[\d.]*\d", each)) for each in (typed, model))
    words.discard("latest")
    return spelling + 1 if words and words <= own else spelling


def _cached_models() -> Iterator[str]:
    from huggingface_hub.constants import HF_HUB_CACHE

    for snapshot in _matches("models--*/snapshots/*", Path(HF_HUB_CACHE)):
        repository = Path(snapshot).parts[0].removeprefix("models--").replace("--", "/")
        files = _matches("**", Path(HF_HUB_CACHE, snapshot))
        if any(file.endswith(".safetensors") for file in files):
            yield repository
        yield from (f"{repository}:{file}" for file in gguf_models(files))


def _neighbours(name: str) -> list[str]:
    """The models in the folder that the name would be in, spelt as the name is."""
    written = os.path.dirname(name.rstrip("/"))  # noqa: PTH120
    folder = user_path(written)
    found = [str(Path(config).parent) for config in _matches("*/config.json", folder)]
    found += gguf_models(_matches("*", folder))
    return [str(Path(written, each)) for each in found]


def _matches(pattern: str, folder: Path) -> list[str]:
    # Unlike Path.glob, this function never raises for a folder that cannot be read.
    return glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207
