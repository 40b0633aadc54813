"""Threads for one kind of work that must not run on the event loop."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from foredraft._server.errors import overloaded

_ResultT = TypeVar("_ResultT")


class ThreadPool:
    def __init__(self, work: str, threads: int, max_jobs: float = math.inf) -> None:
        self._work = work
        self._executor = ThreadPoolExecutor(threads, f"foredraft {work}")
        self._max_jobs = max_jobs
        self._num_jobs = 0

    async def run(self, job: Callable[[], _ResultT]) -> _ResultT:
        """If the caller is cancelled, a job that has not begun is dropped."""
        if self._num_jobs >= self._max_jobs:
            raise overloaded(f"{self._num_jobs} {self._work} are being prepared")
        self._num_jobs += 1
        # The executor keeps a cancelled job until its turn comes. The job holds a request's body,
        # so the executor gets only a list from which the job can be taken back.
        jobs = [job]
        try:
            return await asyncio.wrap_future(self._executor.submit(lambda: jobs.pop()()))
        finally:
            jobs.clear()
            self._num_jobs -= 1
