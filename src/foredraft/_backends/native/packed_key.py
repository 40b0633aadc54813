"""Names a model's packed matrices in the weight cache, and says when they are stale."""

import hashlib
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from importlib import metadata
from typing import NamedTuple

from foredraft import _native
from foredraft._checkpoint.tensors import StoredTensor, StoredTensors
from foredraft._checkpoint.weight_files import WeightFile


class PackedKey(NamedTuple):
    """The name stays the same when a file or foredraft changes, so a stale entry is replaced."""

    name: str
    contents: bytes  # A hash of all that decides the packed bytes.

    @classmethod
    def of(
        cls, tensors: StoredTensors, formats: Mapping[str, _native.Format], isa: str
    ) -> "PackedKey":
        """It downloads the weights. Instruction sets may round differently when they quantize."""
        files: dict[WeightFile, int] = {}
        views = [_describe(tensors[name], files) for name in formats]
        paths = [file.fetch().resolve() for file in files]
        # Copying a file over another can keep its size and modification time, but not its ctime.
        stamps = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in (p.stat() for p in paths)]
        choices = [(name, packed.name) for name, packed in formats.items()]
        name = _hash([str(path) for path in paths], choices, isa)[:16].hex()
        return cls(name, _hash(name, stamps, views, _native.LAYOUT_VERSION, _version()))


def _describe(value: object, files: dict[WeightFile, int]) -> object:
    """Turns a tensor and those that it is a view of into plain values, and numbers their files."""
    if isinstance(value, tuple):
        return [_describe(each, files) for each in value]
    if not isinstance(value, StoredTensor):
        return value
    others = [getattr(value, each.name) for each in fields(value) if each.name != "file"]
    file = files.setdefault(value.file, len(files))
    return type(value).__name__, file, [_describe(each, files) for each in others]


def _hash(*values: object) -> bytes:
    return hashlib.sha256(ascii(values).encode()).digest()


@cache
def _version() -> str:
    try:
        return metadata.version("foredraft")
    except metadata.PackageNotFoundError:  # The package was copied, and not installed.
        return "unknown"
