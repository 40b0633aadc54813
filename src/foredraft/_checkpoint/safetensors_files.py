"""Lists the tensors of a safetensors checkpoint.

The safetensors package validates a header only in a whole file on disk, so it is not used here.
"""

import math
from pathlib import PurePath

import msgspec

from foredraft._checkpoint.encodings import PLAIN_BYTES
from foredraft._checkpoint.files import CheckpointFiles
from foredraft._checkpoint.tensors import StoredTensor, StoredTensors
from foredraft._checkpoint.weight_files import HeaderReader, WeightFile, damaged
from foredraft._types.errors import ForedraftError
from foredraft._types.validation import checked

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
# A tensor of any other type is either dropped or refused later.
_ITEM_BYTES = PLAIN_BYTES | {"f8_e4m3": 1, "u8": 1, "i32": 4, "i64": 8}


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]  # From the end of the header.


def list_tensors(source: CheckpointFiles) -> StoredTensors:
    tensors: StoredTensors = {}
    for file in map(source.weight_file, _filenames(source)):
        shard = read_safetensors(file)
        if twice := shard.keys() & tensors.keys():
            raise ForedraftError(f"{source.name} has the tensor {min(twice)} in two files")
        tensors |= shard
    return tensors


def read_safetensors(file: WeightFile) -> StoredTensors:
    try:
        return _read_header(file)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise damaged(file, error) from None


def has_safetensors(source: CheckpointFiles) -> bool:
    """The cache is tried first, so that a model which is downloaded needs no network."""
    names = _SINGLE_FILE, _INDEX_FILE
    return any(source.find(name, download=False) for name in names) or any(map(source.has, names))


def _filenames(source: CheckpointFiles) -> list[str]:
    """As in transformers, a single file wins over an index."""
    is_known_sharded = source.find(_INDEX_FILE, download=False) is not None
    is_single = (
        source.find(_SINGLE_FILE, download=False) if is_known_sharded else source.has(_SINGLE_FILE)
    )
    if is_single or not source.find(_INDEX_FILE):
        return [_SINGLE_FILE]
    index = source.read_json(_INDEX_FILE)
    where = f"weight_map in {_INDEX_FILE} of {source.name}"
    filenames = sorted(set(checked(where, index.get("weight_map"), dict[str, str]).values()))
    if any(PurePath(filename).name != filename for filename in filenames):
        raise ForedraftError(f"{where} names a file outside the checkpoint")
    return filenames


def _read_header(file: WeightFile) -> StoredTensors:
    reader = HeaderReader(file)
    if (length := int.from_bytes(reader.read(8), "little")) > _MAX_HEADER_BYTES:
        raise ValueError("the header is too large")
    header = msgspec.json.decode(reader.read(length), type=dict[str, object])
    header.pop("__metadata__", None)
    entries = msgspec.convert(header, dict[str, _Entry])

    tensors, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        dtype, (start, stop) = entry.dtype.lower(), entry.data_offsets
        if start != end or stop < start:
            raise ValueError(f"the tensor {name!r:.80} does not start where the last one ends")
        if dtype in _ITEM_BYTES and stop - start != math.prod(entry.shape) * _ITEM_BYTES[dtype]:
            raise ValueError(f"the size of the tensor {name!r:.80} does not fit its shape")
        tensors[name], end = StoredTensor(file, reader.offset + start, dtype, entry.shape), stop
    if (size := reader.offset + end) != file.size:
        raise ValueError(f"it has {file.size} bytes, and its header implies {size}")
    return tensors
