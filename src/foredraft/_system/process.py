"""Python processes that the engine starts for itself, and that never outlive it."""

import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import Any

import msgspec

# A child's log is hidden, except for what it writes to this logger. Its parent logs that again.
relayed_log = logging.getLogger("foredraft.relayed")
_RELAYED = "foredraft warning: "


def to_argument(value: object) -> str:
    """Encodes a record for a child's command line.

    msgspec's own JSON would refuse a path that is not UTF-8.
    """
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":"))


def from_argument(argument: str, kind: Any) -> Any:
    return msgspec.convert(json.loads(argument), kind)


class Child:
    """Runs `python ARGUMENTS PARENT_PID`. The child inherits the open file `descriptors`."""

    def __init__(self, arguments: Sequence[str], *descriptors: int) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            # With -P and PYTHONPATH, the child imports the same modules as this process, and none
            # from the current folder.
            [sys.executable, "-P", *arguments, str(os.getpid())],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=self._errors,
            pass_fds=descriptors,
            process_group=0,  # In its own group it gets no Ctrl-C, which the parent handles.
        )

    def exit_reason(self) -> str:
        """Says why the child ended: a signal, its last line of stderr, or its exit status."""
        if self.process.returncode < 0:
            return f"killed by signal {-self.process.returncode}"
        lines = self._error_lines()
        return lines[-1] if lines else f"status {self.process.returncode}"

    def warnings(self) -> list[str]:
        """What the child has written to `relayed_log` so far."""
        lines = self._error_lines()
        return [line.removeprefix(_RELAYED) for line in lines if line.startswith(_RELAYED)]

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._errors.close()

    def _error_lines(self) -> list[str]:
        descriptor = self._errors.fileno()  # Seeking would move the place where the child writes.
        text = os.pread(descriptor, os.fstat(descriptor).st_size, 0).decode(errors="replace")
        return text.strip().splitlines()


def relay_warnings() -> None:
    """Lets the calling child's parent read `relayed_log`, through `Child.warnings`."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{_RELAYED}%(message)s"))
    relayed_log.addHandler(handler)


def exit_with_parent(parent: int, folder: str | os.PathLike[str]) -> None:
    """Makes the calling child process exit once its parent is gone.

    It also removes their shared `folder`, which a parent that was killed leaves behind.
    """

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()
