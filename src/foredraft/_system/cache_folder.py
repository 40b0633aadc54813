"""A folder of large files that several processes share, and that can all be made again.

An entry is written under another name and then renamed. Locks say what is in use, since the system
releases them even when a process is killed. A writer holds an exclusive lock on its unfinished
file, and a reader holds a shared lock on its entry.
"""

import errno
import fcntl
import logging
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from foredraft._system.atomic import UNFINISHED
from foredraft._types.validation import user_path

_log = logging.getLogger("foredraft")

_LARGEST_DEFAULT_LIMIT = 100 * 10**9
_SPARE_DISK_BYTES = 10**9  # Other programs need some of the disk, whatever the limit is.
_POLL_SECONDS = 0.02
_STALL_SECONDS = 30  # A writer that writes nothing for this long may have been suspended.


def user_cache_folder() -> Path | None:
    """Returns foredraft's folder in the user's cache, or None if the user has no home.

    Like Hugging Face's cache, it follows the XDG convention on macOS too.
    """
    folders = (user_path(name) for name in (os.environ.get("XDG_CACHE_HOME", ""), "~/.cache"))
    return next((folder / "foredraft" for folder in folders if folder.is_absolute()), None)


class CacheFolder:
    """Writes, opens and evicts a folder's entries. Every method may raise OSError.

    An entry's name is 32 hexadecimal digits and `suffix`. Other files are never touched.
    """

    def __init__(self, path: Path, suffix: str, limit: int | None) -> None:
        self.path = path
        self._suffix, self._limit = suffix, limit
        self._names = re.compile(rf"[0-9a-f]{{32}}{re.escape(suffix)}({re.escape(UNFINISHED)})?")

    def entry(self, digest: str) -> Path:
        return self.path / (digest + self._suffix)

    def open(self, entry: Path) -> FileIO:
        """The entry is not evicted while the file, or a mapping of it, is open."""
        file = FileIO(entry)
        try:
            fcntl.flock(file, fcntl.LOCK_SH)
        except BaseException:
            file.close()
            raise
        _mark_used(file)
        return file

    def release(self, file: FileIO) -> None:
        """Lets an open entry be evicted, even while it is mapped."""
        fcntl.flock(file, fcntl.LOCK_UN)

    def has_entry_of(self, size: int) -> bool:
        return any(each.st_size == size for each in self._files().values())

    def check_room(self, size: int) -> int:
        """Raises unless an entry of this size could be written. Returns the bytes allowed in all.

        It changes nothing, and counts on every other entry being evicted.
        """
        existing = next(each for each in (self.path, *self.path.parents) if each.exists())
        if not existing.is_dir():
            raise OSError(errno.ENOTDIR, f"{existing} is not a folder")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise OSError(errno.EROFS, "it is read-only")
        # An unfinished file has its full length from the start, but takes blocks as it is written.
        taken = sum(min(each.st_size, 512 * each.st_blocks) for each in self._files().values())
        space = shutil.disk_usage(existing).free + taken
        limit = min(space // 2, _LARGEST_DEFAULT_LIMIT) if self._limit is None else self._limit
        if size > space - _SPARE_DISK_BYTES:
            raise OSError(errno.ENOSPC, f"the disk has no room for {size / 1e9:.2f} GB")
        if size > limit:
            problem = f"{size / 1e9:.2f} GB would exceed its limit of {limit / 1e9:.2f} GB"
            raise OSError(errno.EDQUOT, problem)
        return min(limit, space - _SPARE_DISK_BYTES)

    @contextmanager
    def claim(self, entry: Path) -> Iterator[FileIO]:
        """Yields an unfinished file for the entry, after any other writer of it has ended.

        The file is removed unless it is published.
        """
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _wait_for_lock(_unfinished(entry)) as file:
            try:
                yield file
            finally:
                if _is_named(file, _unfinished(entry)):
                    _unfinished(entry).unlink()

    def reserve(self, entry: Path, file: FileIO, size: int) -> None:
        """Evicts entries until a claimed file fits, and gives it its size for others to count."""
        self.remove_leftovers()
        allowed, files = self.check_room(size), self._files()
        files.pop(_unfinished(entry), None)
        excess = size + sum(each.st_size for each in files.values()) - allowed
        # The entry that is being replaced goes first, and then the least recently used.
        order = sorted(files, key=lambda path: (path != entry, files[path].st_atime_ns))
        unused = [path for path in order if _is_unused(path)] if excess > 0 else []
        if sum(files[path].st_size for path in unused) < excess:
            raise OSError(errno.EDQUOT, "it is full of files that are in use")
        for path in unused:
            if excess > 0 and _remove_if_unused(path):
                excess -= files[path].st_size
        file.truncate(size)

    def publish(self, entry: Path, file: FileIO) -> None:
        """Makes a claimed file the entry, and leaves it as `open` would."""
        _mark_used(file)
        _unfinished(entry).replace(entry)
        fcntl.flock(file, fcntl.LOCK_SH)

    def remove_leftovers(self) -> None:
        """Removes the unfinished files of writers that were killed."""
        for path in self._paths():
            if path.endswith(UNFINISHED):
                _remove_if_unused(Path(path))

    def _paths(self) -> list[str]:
        try:
            with os.scandir(self.path) as listing:
                ours = [each for each in listing if self._names.fullmatch(each.name)]
                return [each.path for each in ours if each.is_file(follow_symlinks=False)]
        except FileNotFoundError:
            return []

    def _files(self) -> dict[Path, os.stat_result]:
        files = {}
        for path in map(Path, self._paths()):
            with suppress(FileNotFoundError):  # Another process may have removed it.
                files[path] = path.stat()
        return files


def _unfinished(entry: Path) -> Path:
    return entry.with_name(entry.name + UNFINISHED)


def _mark_used(file: FileIO) -> None:
    """Sets the access time, which most file systems update seldom or never."""
    with suppress(OSError):  # A read-only folder can still be read.
        os.utime(file.fileno(), ns=(time.time_ns(), os.fstat(file.fileno()).st_mtime_ns))


def _wait_for_lock(path: Path) -> FileIO:
    """Opens or creates the file, and locks it. It waits for as long as the holder keeps writing."""
    last_write, deadline = None, 0.0
    while True:
        file = FileIO(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "r+")
        try:
            if _try_lock(file, path):
                return file
            written = os.fstat(file.fileno()).st_mtime_ns
        except BaseException:
            file.close()
            raise
        file.close()
        if last_write is None:
            _log.info("Waiting for another engine that is writing %s", path)
        if written != last_write:
            last_write, deadline = written, time.monotonic() + _STALL_SECONDS
        elif time.monotonic() > deadline:
            raise OSError(errno.EBUSY, f"another process has stopped while writing {path.name}")
        time.sleep(_POLL_SECONDS)


def _try_lock(file: FileIO, path: Path) -> bool:
    """Whether the file is now locked and still at `path`, which its last holder may have moved."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return _is_named(file, path)


def _is_named(file: FileIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _is_unused(path: Path) -> bool:
    # NFS grants an exclusive lock only on a file that is open for writing.
    with suppress(OSError), FileIO(path, "r+") as file:
        return _try_lock(file, path)
    return False


def _remove_if_unused(path: Path) -> bool:
    with suppress(OSError), FileIO(path, "r+") as file:
        if _try_lock(file, path):
            path.unlink()
            return True
    return False
