"""Runs commands one after another, so that all of them end by one deadline."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpu_results import ResultFolder

GRACE_SECONDS = 4.0  # After Ctrl-C, pytest needs a moment to print the failures that it has seen.
_POLL_SECONDS = 0.05


class Stage(NamedTuple):
    name: str
    seconds: float  # The time that earlier stages must leave for it.
    command: Sequence[str | Path]


def run_stages(
    stages: Sequence[Stage], deadline: float, results: ResultFolder, environment: Mapping[str, str]
) -> bool:
    """Returns whether every stage passed. The deadline is a value of `time.monotonic`.

    A stage may use whatever time the later ones do not need. If there is too little for all, each
    one's part shrinks in proportion.
    """
    all_passed = True
    for index, stage in enumerate(stages):
        began = time.monotonic()
        left, later = deadline - began, sum(each.seconds for each in stages[index + 1 :])
        limit = max(left - later, left * stage.seconds / (stage.seconds + later))
        log = results.path / f"{stage.name}.log"
        code = _run(stage.command, limit, log, environment)
        status = {None: "cut off", 0: "passed"}.get(code, "failed")
        seconds = time.monotonic() - began
        results.add(
            "stage",
            f"Stage {stage.name}: {status} after {seconds:.0f} s of {limit:.0f} s ({log})",
            name=stage.name,
            status=status,
            exit_code=code,
            seconds=seconds,
        )
        all_passed &= code == 0
    return all_passed


def _run(
    command: Sequence[str | Path], seconds: float, log: Path, environment: Mapping[str, str]
) -> int | None:
    """Returns the exit code, or None if the command was cut off. Its output is shown as well."""
    end, grace = time.monotonic() + seconds, min(GRACE_SECONDS, seconds / 4)
    with log.open("w") as writer, log.open(errors="replace") as reader:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=writer,
            stderr=subprocess.STDOUT,
            env=environment,
            start_new_session=True,
        )

        def follow(until: float) -> int | None:
            while True:
                code = process.poll()
                sys.stdout.write(reader.read())
                sys.stdout.flush()
                if code is not None or time.monotonic() >= until:
                    return code
                time.sleep(_POLL_SECONDS)

        try:
            if (code := follow(end - grace)) is None:
                process.send_signal(signal.SIGINT)
                follow(end)
            return code
        finally:
            # Nothing that the command started may share the GPU with the next stage.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # A GPU's driver can hold up an exit.
                process.wait(GRACE_SECONDS)
