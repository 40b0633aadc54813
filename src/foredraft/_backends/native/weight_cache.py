"""Keeps a model's packed matrices on disk, and maps them."""

import logging
import os
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from io import FileIO
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from foredraft import _native
from foredraft._backends.native import packed_file
from foredraft._backends.native.packed_file import Bytes, Checksummed, PackedFile
from foredraft._backends.native.packed_key import PackedKey
from foredraft._backends.native.packing import pack, sides
from foredraft._checkpoint.checkpoint import Checkpoint
from foredraft._system import machine, progress
from foredraft._system.cache_folder import CacheFolder
from foredraft._types.validation import checked

_log = logging.getLogger("foredraft")

LIMIT_VARIABLE = "FOREDRAFT_WEIGHT_CACHE_GB"
_SUFFIX = ".foredraft-weights"
_Gigabytes = Annotated[float, Meta(ge=0, le=1e9)]
_PACKING_SHARE = 1 / 8  # The share of memory for matrices that are packed but not yet written.


class CachedMatrices:
    """One model's entry in the weight cache."""

    def __init__(
        self,
        folder: str,
        checkpoint: Checkpoint,
        formats: Mapping[str, _native.Format],
        sizes: Mapping[str, int],
        isa: str,
    ) -> None:
        self._folder = CacheFolder(Path(folder), _SUFFIX, _limit())
        self._checkpoint, self._formats, self._isa = checkpoint, formats, isa
        self._sizes = sizes

    def can_be_mapped(self) -> bool:
        """Says whether `load` is likely to succeed, without downloading or writing anything."""
        size = PackedFile(b"", list(self._sizes.values())).size
        with suppress(OSError):
            self._folder.check_room(size)
            return True
        with suppress(OSError):  # The entry's name is not known until the weights are downloaded.
            return self._folder.has_entry_of(size)
        return False

    def load(self, device: _native.Device, threads: int) -> dict[str, _native.Matrix]:
        """Raises OSError if the entry can be neither read nor written."""
        pool = ThreadPoolExecutor(threads)
        try:
            mapped = self._read(pool)
            if mapped is None:
                mapped = self._write(device, pool, threads)
        finally:
            pool.shutdown(cancel_futures=True)
        self._folder.remove_leftovers()
        matrices, tensors = {}, self._checkpoint.tensors
        for index, (name, packed) in enumerate(self._formats.items()):
            data = self._layout.matrix(mapped, index)
            matrices[name] = _native.Matrix(packed, *sides(tensors[name]), data)
        return matrices

    @cached_property
    def _key(self) -> PackedKey:
        return PackedKey.of(self._checkpoint.tensors, self._formats, self._isa)

    @cached_property
    def _entry(self) -> Path:
        return self._folder.entry(self._key.name)

    @cached_property
    def _layout(self) -> PackedFile:
        return PackedFile(self._key.contents, list(self._sizes.values()))

    @cached_property
    def _fits_in_memory(self) -> bool:
        return self._layout.size <= machine.available_memory()

    def _read(self, pool: Executor) -> Bytes | None:
        """Returns None if the entry is missing, stale or damaged."""
        try:
            file = self._folder.open(self._entry)
        except OSError:
            return None
        with file:
            # Without room for all the experts, huge pages would read far more than a token needs.
            mapped = self._layout.map(file, huge_pages=self._fits_in_memory)
            if mapped is not None and self._is_intact(file, mapped, pool):
                return mapped
            self._folder.release(file)  # The pool's threads may hold the mapping a little longer.
            return None

    def _is_intact(self, file: FileIO, mapped: Bytes, pool: Executor) -> bool:
        """Checking a model that is larger than memory would read it from disk at every start.

        So its experts are checked only if the file was not synced, or has been written since.
        """
        skips_experts = not self._fits_in_memory and packed_file.is_marked_synced(file)
        specs = self._checkpoint.config.tensors
        indices = [
            index
            for index, name in enumerate(self._formats)
            if not (skips_experts and specs[name].top_k)
        ]
        if not self._layout.is_intact(mapped, indices, pool):
            return False
        if not (self._fits_in_memory or skips_experts):
            packed_file.mark_synced(file)
        return True

    def _write(self, device: _native.Device, pool: Executor, threads: int) -> Bytes:
        """A file that fits in memory is not synced, since checksums show what a crash has lost."""
        layout, entry = self._layout, self._entry
        self._folder.check_room(layout.size)
        with self._folder.claim(entry) as file:
            if (mapped := self._read(pool)) is not None:  # Another engine has just written it.
                return mapped
            if entry.exists():
                _log.info("The cached weights of %s are stale or damaged", self._checkpoint.name)
            self._folder.reserve(entry, file, layout.size)
            packed = self._pack_in_order(device, pool, threads)
            note = "packing, for this start and later ones"
            layout.write(file, progress.track(packed, self._sizes.values(), note))
            if not self._fits_in_memory:
                packed_file.mark_synced(file)
            mapped = layout.map(file, huge_pages=self._fits_in_memory)
            if mapped is None:
                raise OSError(f"{entry.name} changed while it was being written")
            self._folder.publish(entry, file)
        if self._fits_in_memory:
            packed_file.populate(mapped)
        return mapped

    def _pack_in_order(
        self, device: _native.Device, pool: Executor, threads: int
    ) -> Iterator[Checksummed]:
        """Packs only a few matrices ahead of the writer, so the model need not fit in memory."""

        def pack_named(name: str) -> Checksummed:
            matrix = pack(device, self._checkpoint.tensors[name], self._formats[name])
            return Checksummed.of(matrix.packed)

        room = int(_PACKING_SHARE * machine.available_memory())
        pending: deque[tuple[Future[Checksummed], int]] = deque()
        for name, size in self._sizes.items():
            while pending and (size > room or len(pending) >= 4 * threads):
                room += pending[0][1]
                yield pending.popleft()[0].result()
            pending.append((pool.submit(pack_named, name), size))
            room -= size
        while pending:
            yield pending.popleft()[0].result()


def _limit() -> int | None:
    if not (text := os.environ.get(LIMIT_VARIABLE)):
        return None
    return int(1e9 * checked(LIMIT_VARIABLE, text, _Gigabytes, strict=False))
