"""Writes a timeline in the Trace Event format, which Perfetto opens."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import perf_counter

from foredraft._types.errors import ForedraftError
from foredraft._types.validation import user_path

_log = logging.getLogger("foredraft")

_TRACKS = {"verifier": 1, "drafter": 2}


class TraceFile:
    """Writes each event as it comes.

    Perfetto does not need the closing bracket, so the trace of a run that died still opens.
    """

    def __init__(self, path: str) -> None:
        try:
            self._file = user_path(path).open("w", encoding="utf-8")
        except OSError as error:
            raise ForedraftError(f"cannot write the trace {path}: {error.strerror}") from None
        self._origin = perf_counter()
        self._separator = "[\n"
        for track in _TRACKS:
            self._write(track, ph="M", name="thread_name", args={"name": track})

    def add(self, track: str, name: str, start: float, end: float, **details: object) -> None:
        microseconds = {"ts": (start - self._origin) * 1e6, "dur": (end - start) * 1e6}
        self._write(track, ph="X", name=name, args=details, **microseconds)

    def close(self) -> None:
        if not self._file.closed:
            with self._ending_on_error(), self._file:
                self._file.write("\n]\n")

    def _write(self, track: str, **event: object) -> None:
        if not self._file.closed:
            text = json.dumps({"pid": 1, "tid": _TRACKS[track]} | event)
            with self._ending_on_error():
                self._file.write(self._separator + text)
            self._separator = ",\n"

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """A full disk ends the trace, but must not fail a request."""
        try:
            yield
        except OSError as error:
            _log.warning("The trace %s is incomplete: %s", self._file.name, error.strerror)
            with suppress(OSError):  # Closing tries again to write what is buffered.
                self._file.close()
