"""Finds drafts without the network: beside a model on disk, and in the hub's cache."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path

from foredraft._checkpoint.checkpoint import Checkpoint, read_checkpoint
from foredraft._checkpoint.gguf_file import GgufFile, parts_of
from foredraft._checkpoint.heads import read_head
from foredraft._checkpoint.hub import Repository
from foredraft._checkpoint.source import CheckpointSource, is_on_disk, open_source
from foredraft._types.errors import ForedraftError
from foredraft._types.validation import user_path

# The words by which heads are named, with the kinds that usually draft better first.
_HEAD_WORDS = ("dflash", "dspark", "assistant", "mtp", "eagle", "medusa")
_HEAD_WORD = re.compile(rf"({'|'.join(_HEAD_WORDS)}|speculator)[-_]?(\d(?![\d.b]))?")
# What a file's name says of its format, and not of its model.
_FORMAT = re.compile(
    r"-\d{5}-of-\d{5}|[-_.](gguf|ud|[it]?q\d(_[a-z0-9]{1,3})*|bf16|fp?(8|16|32)|mxfp4)(?![a-z0-9])"
)
_OWNER = re.compile(r"^[a-z-]+_(?=[a-z])")


def _model_name(path: Path) -> str:
    """Returns a folder's or a file's name. One in the hub's cache takes its repository's."""
    is_snapshot = path.parent.name == "snapshots" and path.parent.parent.name.startswith("models--")
    return path.parent.parent.name.rpartition("--")[2] if is_snapshot else path.name


class LocalDrafts:
    """The drafts that are on this machine, for a target that is too.

    Only an entry whose name fits is opened, because the target's folder can hold anything.
    """

    def __init__(self, source: CheckpointSource, target: Checkpoint) -> None:
        self._source, self._target = source, target
        self._path = Path(os.path.abspath(user_path(target.name)))  # noqa: PTH100

    @cached_property
    def target_names(self) -> list[str]:
        """What the target is called on disk, and then in its own settings."""
        if isinstance(self._source, GgufFile):
            stated = self._source.metadata.get("general.name")
        else:
            stated = self._source.read_json("config.json").get("_name_or_path")
        names = [_model_name(self._path)]
        if isinstance(stated, str) and (own := stated.rstrip("/").rpartition("/")[2]):
            names.append(own.replace(" ", "-"))
        return names

    def heads(self) -> Iterator[str]:
        """Yields the heads that are named for the target, and fit it."""
        for word in _HEAD_WORDS:
            for path in self._neighbours:
                name = path.name.lower()
                if word in name and self._is_named_for_target(name) and self._is_head(path):
                    yield str(path)

    def copy_of(self, repositories: list[str]) -> str | None:
        """Returns the path of a whole copy of a draft, given the names under which the hub has it.

        A path is returned for a cached one too, so that opening it cannot ask the hub for anything.
        """
        wanted = _words(repositories[0].rpartition("/")[2])
        beside = [path for path in self._neighbours if wanted in _spellings(path.name)]
        paths = chain(beside, _cached_folders(repositories))
        return next(map(str, filter(self._is_head_or_whole_model, paths)), None)

    @cached_property
    def _neighbours(self) -> list[Path]:
        """The folders and GGUF files beside the target. Publishers may put heads in MTP/."""
        paths: list[Path] = []
        for folder in (self._path.parent, self._path.parent / "MTP"):
            with suppress(OSError):
                paths += folder.iterdir()
        own = parts_of(self._path.name)
        found = [p for p in paths if p.name not in own and p.name == parts_of(p.name)[0]]
        # A folder comes first, since an assistant's GGUF file has lost its centroids.
        return sorted(found, key=lambda path: (path.suffix.lower() == ".gguf", path.name))

    def _is_named_for_target(self, head: str) -> bool:
        """A head's name has the target's words in any order, or all but a few, such as Meta."""
        words = set(_words(_HEAD_WORD.sub("", head)))
        targets = [set(each) for name in self.target_names for each in _spellings(name) if each]
        return any(each <= words or (len(words) >= 3 and words <= each) for each in targets)

    def _is_head(self, path: Path) -> bool:
        with suppress(ForedraftError):
            return read_head(_open(path), self._target) is not None
        return False

    def _is_head_or_whole_model(self, path: Path) -> bool:
        with suppress(ForedraftError):
            if read_head(source := _open(path), self._target):
                return True
            read_checkpoint(source)
            return isinstance(source, GgufFile) or source.has("tokenizer.json")
        return False


def _cached_folders(repositories: list[str]) -> Iterator[Path]:
    """It is lazy, because the hub's client is slow to import."""
    for repository in repositories:
        with suppress(ForedraftError):
            if config := Repository(repository).find("config.json", download=False):
                yield config.parent


def _open(path: Path) -> CheckpointSource:
    if not is_on_disk(str(path)):  # open_source would take a broken link for a name on the hub.
        raise ForedraftError(f"there is no file {path}")
    return open_source(str(path))


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+(?:\.\d+)?", _FORMAT.sub("", name.lower()))


def _spellings(name: str) -> list[list[str]]:
    """Some conversions begin with the model's owner."""
    return [_words(name), _words(_OWNER.sub("", name.lower()))]
