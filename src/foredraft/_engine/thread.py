"""Runs the engine on a thread of its own.

Requests then share passes whichever threads they come from. Ctrl-C interrupts only the caller's
thread, so it can never leave the engine in the middle of a step.

No failure may leave a caller waiting. The engine handles those of one sequence itself. Any other
Exception in a step fails the sequences that were in it, and the engine lives on. Anything else,
such as a Rust panic or a failure to clean up, stops the engine for good: every caller then gets an
error, and `status` gives the fault.
"""

import logging
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple
from weakref import WeakSet

from foredraft._core.records import DrafterStatus
from foredraft._core.tracebacks import describe
from foredraft._engine.loop import Engine
from foredraft._engine.sequence import SequenceState
from foredraft._types.errors import ClosedError, ForedraftError, ForkedError

_log = logging.getLogger("foredraft")


class EngineStatus(NamedTuple):
    running: int
    waiting: int
    preemptions: int
    pages: int
    held_pages: int
    idle_pages: int  # Pages that only the prefix cache holds.
    drafter: DrafterStatus
    fault: str | None  # Why no request can ever succeed again.


class EngineThread:
    def __init__(self, engine: Engine, on_exit: Callable[[], None]) -> None:
        self._engine = engine
        self._on_exit = on_exit
        self._commands: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock = threading.RLock()  # Garbage collection can call close() on any thread.
        self._closed = False
        self._final_status: EngineStatus | None = None  # It is set once the engine has stopped.
        # A failure can strike while a sequence is in neither of the scheduler's queues.
        self._sequences: WeakSet[SequenceState] = WeakSet()
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="foredraft-engine", daemon=True)
        self._thread.start()

    def submit(self, sequences: Sequence[SequenceState]) -> None:
        if os.getpid() != self._process:
            raise ForkedError
        with self._lock:
            if self._closed:
                raise ClosedError
            if self._final_status:
                raise ForedraftError(self._final_status.fault)
            self._commands.put(lambda: self._enqueue(sequences))

    def cancel(self, sequence: SequenceState) -> None:
        if not self._final_status:
            self._commands.put(lambda: self._remove(sequence))

    def status(self) -> EngineStatus:
        with self._lock:
            if self._closed:
                raise ClosedError
            return self._final_status or self._current_status()

    def close(self) -> None:
        if os.getpid() != self._process:
            return  # After a fork, the threads and the worker still belong to the parent.
        with self._lock:
            if not (self._closed or self._final_status):
                self._engine.halt()
            self._closed = True
            self._commands.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _current_status(self) -> EngineStatus:
        scheduler, pool = self._engine.scheduler, self._engine.pools.pages
        return EngineStatus(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            preemptions=scheduler.preemptions,
            pages=pool.page_count,
            held_pages=pool.page_count - pool.free_pages,
            idle_pages=pool.idle_pages,
            drafter=self._engine.drafter.status(),
            fault=self._engine.model.fault,
        )

    def _serve(self) -> None:
        fault = None
        try:
            self._run_until_closed()
        except BaseException as error:
            fault = f"the engine has stopped after {describe(error)}; load the model again"
            _log.error("No request can be answered: %s", fault)
        try:
            self._stop(fault)
        finally:
            del self._engine  # A closed LLM must not keep the weights in memory.
            self._on_exit()

    def _run_until_closed(self) -> None:
        scheduler = self._engine.scheduler
        while not self._closed:
            if not (scheduler.running or scheduler.waiting):
                self._commands.get()()
            with suppress(Empty):
                while True:
                    self._commands.get_nowait()()
            if scheduler.running or scheduler.waiting:
                self._step()

    def _step(self) -> None:
        try:
            self._engine.step()
        except Exception as error:
            waiting = self._engine.scheduler.waiting
            in_step = {each for each in self._sequences if not each.has_ended}.difference(waiting)
            # If none had been admitted, the first in the queue would fail the next step too.
            for sequence in in_step or list(waiting)[:1]:
                self._engine.scheduler.remove(sequence)
                sequence.drop_cache()
                self._fail(sequence, error)

    def _stop(self, fault: str | None) -> None:
        """Refuses new sequences, and fails all that have not ended."""
        with self._lock:
            self._final_status = self._current_status()._replace(
                running=0, waiting=0, held_pages=0, idle_pages=0, fault=fault
            )
        while not self._commands.empty():  # These may hold more sequences.
            with suppress(BaseException):
                self._commands.get()()
        for sequence in list(self._sequences):
            if not sequence.has_ended:
                self._fail(sequence, ForedraftError(fault))

    def _enqueue(self, sequences: Sequence[SequenceState]) -> None:
        self._sequences.update(sequences)
        self._engine.scheduler.waiting.extend(sequences)

    def _remove(self, sequence: SequenceState) -> None:
        self._engine.scheduler.remove(sequence)
        self._sequences.discard(sequence)

    def _fail(self, sequence: SequenceState, error: Exception) -> None:
        self._sequences.discard(sequence)
        with suppress(BaseException):  # One caller's broken callback must not strand the others.
            sequence.emit(ClosedError() if self._closed else error)
