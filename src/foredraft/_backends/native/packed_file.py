"""The format of a file in the weight cache, which holds one model's packed matrices.

    header     the magic, the format's version as a uint32, and the key
    matrices   each one's packed bytes
    checksums  the XXH3-64 of each matrix with its padding

The header and each matrix are padded with zeros to a multiple of 4,096 bytes. The file has no
index, because a reader with the same key knows the matrices' sizes.
"""

import mmap
import os
import struct
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from io import FileIO
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

FORMAT_VERSION = 1

Bytes = NDArray[np.uint8]

_MAGIC = b"foredraft weights\n"
_ALIGNMENT = 4096
_HUGE_PAGE = 2 << 20
_CHECKSUM_BYTES = 8
# A file gets this modification time once it is known to be intact on the disk. Any write ends that.
_SYNCED_MTIME_NS = 10**18


class Checksummed(NamedTuple):
    data: Bytes
    checksum: bytes

    @classmethod
    def of(cls, data: Bytes) -> "Checksummed":
        return cls(data, _checksum(data, _padding(len(data))))


class PackedFile:
    """The layout of the file for one key, and for matrices of these sizes."""

    def __init__(self, key: bytes, sizes: Sequence[int]) -> None:
        self._header = (_MAGIC + struct.pack("<I", FORMAT_VERSION) + key).ljust(_ALIGNMENT, b"\0")
        self._sizes = sizes
        padded = (size + -size % _ALIGNMENT for size in sizes)
        self._starts = list(accumulate(padded, initial=_ALIGNMENT))
        self.size = self._starts[-1] + _CHECKSUM_BYTES * len(sizes)

    def write(self, file: FileIO, matrices: Iterable[Checksummed]) -> None:
        writer, checksums = _AlignedWriter(file), bytearray()
        writer.write(memoryview(self._header))
        for data, checksum in matrices:
            writer.write(data.data)
            writer.write(_padding(len(data)).data)
            checksums += checksum
        writer.write(memoryview(checksums))
        writer.flush()

    def map(self, file: FileIO, *, huge_pages: bool) -> Bytes | None:
        """Returns None if the file has another size or header. The mapping outlives `file`."""
        if os.fstat(file.fileno()).st_size != self.size:
            return None
        # Linux aligns the mapping to a huge page on the file systems that can cache those.
        mapping = mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_READ)
        # This comes before any read, which would put small pages in the page cache.
        if huge_pages and (advice := getattr(mmap, "MADV_HUGEPAGE", None)):
            with suppress(OSError):  # The kernel may have been built without huge pages.
                mapping.madvise(advice)
        return np.frombuffer(mapping, np.uint8) if mapping[:_ALIGNMENT] == self._header else None

    def matrix(self, mapped: Bytes, index: int) -> Bytes:
        return mapped[self._starts[index] :][: self._sizes[index]]

    def is_intact(self, mapped: Bytes, indices: Iterable[int], pool: Executor) -> bool:
        """Checks these matrices. That reads them, and so also fills the page tables."""
        checksums = mapped[self._starts[-1] :].reshape(-1, _CHECKSUM_BYTES)

        def matches(index: int) -> bool:
            padded = mapped[self._starts[index] : self._starts[index + 1]]
            return _checksum(padded) == bytes(checksums[index])

        return all(pool.map(matches, indices))


def populate(mapped: Bytes) -> None:
    """Reads a byte of each page, so that the first pass takes no page faults."""
    mapped[:: mmap.PAGESIZE].max()


def mark_synced(file: FileIO) -> None:
    """Waits until a file that is known to be intact is on the disk, and records that."""
    os.fsync(file.fileno())
    with suppress(OSError):  # The file may be read-only.
        os.utime(file.fileno(), ns=(os.fstat(file.fileno()).st_atime_ns, _SYNCED_MTIME_NS))


def is_marked_synced(file: FileIO) -> bool:
    return os.fstat(file.fileno()).st_mtime_ns == _SYNCED_MTIME_NS


class _AlignedWriter:
    """Writes whole huge pages at a time, since only then does Linux cache them as huge pages."""

    def __init__(self, file: FileIO) -> None:
        self._file = file
        self._held = bytearray()  # The start of the next huge page.

    def write(self, data: memoryview) -> None:
        missing = -len(self._held) % _HUGE_PAGE
        self._held += data[:missing]
        if len(self._held) == _HUGE_PAGE:
            self.flush()
        rest = data[missing:]
        whole = len(rest) - len(rest) % _HUGE_PAGE
        self._write_all(rest[:whole])
        self._held += rest[whole:]

    def flush(self) -> None:
        held, self._held = self._held, bytearray()
        self._write_all(memoryview(held))

    def _write_all(self, data: memoryview) -> None:
        while data:  # One call may write less, and macOS refuses more than 2 GB.
            data = data[os.write(self._file.fileno(), data[: 32 * _HUGE_PAGE]) :]


def _padding(size: int) -> Bytes:
    return np.zeros(-size % _ALIGNMENT, np.uint8)


def _checksum(*parts: Bytes) -> bytes:
    state = xxhash.xxh3_64()
    for part in parts:
        state.update(part.data)  # It releases the GIL.
    return state.digest()
