"""What an engine may take of the host's memory, and what this process has taken."""

from contextlib import suppress
from dataclasses import dataclass

import psutil

from foredraft._runtime.budget import MemoryBudget
from foredraft._system import machine


@dataclass(frozen=True)
class MemoryReading:
    """Resident bytes at one moment. They cannot be divided among the engines that were open."""

    moment: str
    process: int
    children: int  # Local SSD workers and tensor-parallel ranks are child processes.


@dataclass(frozen=True)
class MemoryUse:
    budget: MemoryBudget
    max_context: int
    readings: list[MemoryReading]


def read_memory(moment: str) -> MemoryReading:
    children = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):  # It may have ended since it was listed.
            children += child.memory_info().rss
    return MemoryReading(moment, machine.resident_memory(), children)
