"""Reads safetensors files in pieces.

The safetensors library checks each file. It is not used for the data, because it maps the file, and
mapped pages would count as resident memory beside the packed weights.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path, PurePath

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from foredraft._errors import ForedraftError
from foredraft._model.source import Source
from foredraft._options import checked

ELEMENT_BYTES = {"f32": 4, "f16": 2, "bf16": 2}

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    modified: int  # Tells a rewritten file from the one that was loaded before.
    offset: int
    dtype: str
    shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * ELEMENT_BYTES[self.dtype]

    def read_rows(self, first: int, count: int) -> NDArray[np.uint8]:
        size = count * self.row_bytes
        try:
            offset = self.offset + first * self.row_bytes
            data = np.fromfile(self.path, np.uint8, size, offset=offset)
        except OSError as error:
            raise ForedraftError(f"cannot read {self.path}: {error}") from None
        if len(data) < size:
            raise ForedraftError(f"{self.path} was truncated while it was being read")
        return data

    def read_floats(self) -> NDArray[np.float32]:
        data = self.read_rows(0, self.shape[0])
        if self.dtype == "bf16":
            return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
        return data.view("<f2" if self.dtype == "f16" else "<f4").astype(np.float32)


def list_tensors(source: Source) -> dict[str, StoredTensor]:
    filenames = [_SINGLE_FILE]
    is_known_sharded = source.find(_INDEX_FILE, download=False) is not None
    is_single = source.find(_SINGLE_FILE, download=not is_known_sharded)
    if not is_single and source.find(_INDEX_FILE):
        index = source.read_json(_INDEX_FILE)
        where = f"weight_map in {_INDEX_FILE} of {source.name}"
        filenames = sorted(set(checked(where, index.get("weight_map"), dict[str, str]).values()))
        if any(PurePath(filename).name != filename for filename in filenames):
            raise ForedraftError(f"{where} names a file outside the checkpoint")
    return {
        name: tensor
        for filename in filenames
        for name, tensor in _read_header(source.require(filename)).items()
    }


def _read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start, modified = file.tell(), path.stat().st_mtime_ns
    except (SafetensorError, OSError) as error:
        raise ForedraftError(
            f"{path} is truncated or damaged ({error}); delete it and download it again"
        ) from None
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(
            path,
            modified,
            start + entry["data_offsets"][0],
            entry["dtype"].lower(),
            tuple(entry["shape"]),
        )
        for name, entry in header.items()
    }
