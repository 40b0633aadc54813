"""Reads the header of a GGUF file, and of the other parts if it is split.

The gguf package's own reader takes many seconds over a large vocabulary, and trusts the counts of a
damaged file.
"""

import re
import struct
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from foredraft._checkpoint import encodings
from foredraft._checkpoint.tensors import StoredTensor, StoredTensors
from foredraft._checkpoint.weight_files import HeaderReader, WeightFile, damaged
from foredraft._types.errors import ForedraftError
from foredraft._types.options import Count
from foredraft._types.validation import checked

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MAX_LIST_LENGTH = 1 << 22  # Vocabularies have a few hundred thousand entries.
_MAX_STRING_BYTES = 1 << 27  # tokenizer.huggingface.json may hold a whole tokenizer.json.
_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$", re.IGNORECASE)
# Files that come with a model: a vision encoder, a multi-token prediction head, and statistics.
_COMPANION = re.compile(r"mmproj|(^|/)mtp-|(^|/)imatrix[^/]*$")


def is_gguf_model(filename: str) -> bool:
    return filename.lower().endswith(".gguf") and not _COMPANION.search(filename)


def is_mtp_file(filename: str) -> bool:
    return bool(re.search(r"(^|/)mtp-[^/]*\.gguf$", filename))


def parts_of(filename: str) -> list[str]:
    """Returns the names of all the parts of a split file, given the name of any part."""
    if not (part := _PART.search(filename)):
        return [filename]
    stem, count = filename[: part.start()], int(part[1])
    return [f"{stem}-{index:05}{part[0][6:]}" for index in range(1, max(count, 1) + 1)]


class GgufFile:
    def __init__(self, name: str, parts: Sequence[WeightFile]) -> None:
        self.name = name
        self.metadata, self.tensors = _read_header(parts[0])
        for part in parts[1:]:
            self.tensors |= _read_header(part)[1]
        if (count := self.setting("split.count", Count, 0)) > len(parts):
            raise ForedraftError(
                f"{name} is one of {count} parts; keep them together, "
                f"with names that end like -00001-of-{count:05}.gguf"
            )

    def setting(self, key: str, annotation: Any, default: Any = None) -> Any:
        return checked(f"{key} in {self.name}", self.metadata.get(key, default), annotation)

    @cached_property
    def tokens(self) -> list[str]:
        return list(self.setting("tokenizer.ggml.tokens", list[str]))


def _read_header(file: WeightFile) -> tuple[dict[str, Any], StoredTensors]:
    try:
        return _HeaderParser(file).read()
    except ValueError as error:
        raise damaged(file, error) from None


class _HeaderParser:
    def __init__(self, file: WeightFile) -> None:
        self._file = file
        self._reader = HeaderReader(file)

    def read(self) -> tuple[dict[str, Any], StoredTensors]:
        if self._file.size < 4 or self._reader.read(4) != b"GGUF":
            raise ForedraftError(
                f"{self._file.name} is not a GGUF file; for a checkpoint, give its folder"
            )
        if (version := self._number("I")) not in (2, 3):
            raise ForedraftError(
                f"{self._file.name} has GGUF version {version}; "
                "only 2 and 3, little-endian, can be read"
            )
        tensor_count, key_count = self._count(), self._count()
        metadata = {self._string(): self._value(self._number("I")) for _ in range(key_count)}
        entries = [(self._string(), *self._entry()) for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1:
            raise ValueError("general.alignment is not a positive number")
        start = self._reader.offset + -self._reader.offset % alignment
        tensors = {
            name: StoredTensor(self._file, start + offset, dtype, shape)
            for name, shape, dtype, offset in entries
        }
        end = start
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
            if tensor.offset < end or tensor.offset % alignment:
                raise ValueError(f"the tensor {name!r:.80} overlaps another or is misaligned")
            if (end := tensor.offset + tensor.size) > self._file.size:
                raise ValueError(f"the tensor {name!r:.80} runs past the end")
        return metadata, tensors

    def _entry(self) -> tuple[tuple[int, ...], str, int]:
        import gguf  # It is slow to import, and safetensors checkpoints do not need it.

        if not 1 <= (rank := self._number("I")) <= 4:
            raise ValueError(f"a tensor has {rank} dimensions")
        shape = tuple(self._numbers("Q", rank))[::-1]
        try:
            dtype = gguf.GGMLQuantizationType(code := self._number("I")).name.lower()
        except ValueError:
            raise ForedraftError(
                f"{self._file.name} has a tensor of type {code}, which the gguf package does not "
                "know; upgrade that, or choose another file"
            ) from None
        if shape[-1] % encodings.block_size(dtype)[0]:
            raise ValueError(f"a row of {shape[-1]} is not a whole number of {dtype} blocks")
        return shape, dtype, self._number("Q")

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self._list(kind, 1)[0]
        return self._list(self._number("I"), self._count())

    def _list(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind not in _SCALARS:
            raise ValueError(f"a value has the unknown type {kind}")
        return self._numbers(_SCALARS[kind], count)

    def _strings(self, count: int) -> list[str]:
        strings: list[str] = []
        while len(strings) < count:
            strings.append(self._string())  # This reads ahead, or raises.
            strings += self._reader.read_held_strings(count - len(strings))
        return strings

    def _string(self) -> str:
        return self._reader.read(self._count(_MAX_STRING_BYTES)).decode(errors="replace")

    def _count(self, most: int = _MAX_LIST_LENGTH) -> int:
        if (count := int.from_bytes(self._reader.read(8), "little")) > most:
            raise ValueError(f"a length of {count} is too large")
        return count

    def _number(self, code: str) -> int:
        return int(self._numbers(code, 1)[0])

    def _numbers(self, code: str, count: int) -> list[Any]:
        layout = f"<{count}{code}"
        return list(struct.unpack(layout, self._reader.read(struct.calcsize(layout))))
