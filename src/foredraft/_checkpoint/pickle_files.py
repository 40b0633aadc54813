"""Lists the tensors in a file that torch.save wrote, without running anything that it names.

The file is an uncompressed zip archive. It has an entry for each storage, and a pickle that says
how tensors lie in them. Here the few names that such a pickle needs stand for functions that only
collect their arguments, and any other name is refused.
"""

import io
import math
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from typing import Any, NamedTuple

import msgspec

from foredraft._checkpoint.tensors import StoredTensor, StoredTensors
from foredraft._checkpoint.weight_files import WeightFile
from foredraft._types.errors import ForedraftError
from foredraft._types.options import Count

_MAX_PICKLE_BYTES = 1 << 24
_DTYPES = {
    "FloatStorage": "f32",
    "HalfStorage": "f16",
    "BFloat16Storage": "bf16",
    "LongStorage": "i64",
    "IntStorage": "i32",
    "BoolStorage": "bool",
}
_ITEM_BYTES = {"f32": 4, "f16": 2, "bf16": 2, "i64": 8, "i32": 4, "bool": 1}


class _PickledTensor(NamedTuple):
    storage: tuple[str, str]  # Its dtype, and its entry's name.
    first: Count
    shape: tuple[Count, ...]
    strides: tuple[Count, ...]


class _TensorUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _DTYPES:
            return _DTYPES[name]
        match module, name:
            case "collections", "OrderedDict":
                return lambda: OrderedDict()
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda *arguments: arguments[:4]
            case "torch._utils", "_rebuild_parameter":
                return lambda *arguments: arguments[0]
        raise ValueError(f"it names {module}.{name}, which is never run")

    def persistent_load(self, pid: Any) -> Any:
        return pid[1:3]


class _PeekedFile(io.RawIOBase):
    """Lets zipfile read a few parts of a file that may not have been downloaded."""

    def __init__(self, file: WeightFile) -> None:
        self._file, self._position = file, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(offset + (0, self._position, self._file.size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = self._file.size - self._position
        count = left if size < 0 else min(size, left)
        data = self._file.peek(self._position, count) if count > 0 else b""
        self._position += len(data)
        return data


def list_pickled_tensors(file: WeightFile) -> StoredTensors:
    try:
        with zipfile.ZipFile(_PeekedFile(file)) as archive:
            entries = {each.filename.partition("/")[2]: each for each in archive.infolist()}
            if "byteorder" in entries and archive.open(entries["byteorder"]).read(6) != b"little":
                raise ValueError("it is big-endian")
            data = archive.open(entries["data.pkl"]).read(_MAX_PICKLE_BYTES)
        # The unpickler would allocate a table as long as the largest of these indices.
        operations = pickletools.genops(data)
        if any(op.name.endswith("PUT") and (index or 0) > len(data) for op, index, _ in operations):
            raise ValueError("its pickle is damaged")
        tensors = msgspec.convert(
            _TensorUnpickler(io.BytesIO(data)).load(), dict[str, _PickledTensor]
        )
        return {name: _locate(file, entries, tensor) for name, tensor in tensors.items()}
    except ForedraftError:
        raise
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise ForedraftError(
            f"cannot read {file.name} as a plain dictionary of tensors ({error!s:.200}); load it "
            "with torch.load(weights_only=True), and save it with safetensors' save_file()"
        ) from None


def _locate(
    file: WeightFile, entries: dict[str, zipfile.ZipInfo], tensor: _PickledTensor
) -> StoredTensor:
    (dtype, key), first, shape, strides = tensor
    entry, item = entries[f"data/{key}"], _ITEM_BYTES[dtype]
    for axis, (size, stride) in enumerate(zip(shape, strides, strict=True)):
        if size > 1 and stride != math.prod(shape[axis + 1 :]):
            raise ValueError("a tensor is not contiguous")
    # An entry's header has 30 bytes, the last of which give the lengths of two more fields.
    lengths = struct.unpack("<HH", file.peek(entry.header_offset + 26, 4))
    start, end = entry.header_offset + 30 + sum(lengths), (first + math.prod(shape)) * item
    if entry.compress_type != zipfile.ZIP_STORED or end > min(entry.file_size, file.size - start):
        raise ValueError("a tensor is compressed, or runs past the end of its storage")
    return StoredTensor(file, start + first * item, dtype, shape)
