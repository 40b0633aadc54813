"""Keeps track of a drafter's outages, and warns once of each."""

import logging
from collections import deque
from time import monotonic

from foredraft._core.records import DrafterStatus

_log = logging.getLogger("foredraft")

# A drafter that fails now and then gets most rounds right, so a few good ones prove nothing.
RECOVERY_ROUNDS = 64
# An outage that would be one warning too many for this period is only counted.
MAX_WARNINGS = 5
_WARNING_SECONDS = 600.0


class OutageTracker:
    """An outage begins with a failure, and ends after enough good rounds with no further one."""

    def __init__(self) -> None:
        self._outages = 0
        self._is_halted = False
        self._rounds_to_recover = 0
        self._warned_at: deque[float] = deque(maxlen=MAX_WARNINGS)

    def status(self) -> DrafterStatus:
        return DrafterStatus(is_up=not self._rounds_to_recover, outages=self._outages)

    def halt(self) -> None:
        """Ignores every later failure, because the engine is closing."""
        self._is_halted = True

    def count_failure(self, message: str, recovery_rounds: int = RECOVERY_ROUNDS) -> None:
        if self._is_halted:
            return
        is_new = not self._rounds_to_recover
        self._outages += is_new
        self._rounds_to_recover = recovery_rounds
        recent = sum(monotonic() - at < _WARNING_SECONDS for at in self._warned_at)
        if is_new and recent < MAX_WARNINGS:
            self._warned_at.append(monotonic())
            _log.warning("%s", message)
        else:
            _log.debug("%s", message)

    def count_good_round(self) -> None:
        self._rounds_to_recover = max(0, self._rounds_to_recover - 1)
