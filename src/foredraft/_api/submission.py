"""A call whose requests are in the engine."""

from collections.abc import Callable

from foredraft._api.requests import Call
from foredraft._engine.sequence import Event
from foredraft._runtime.service import Service
from foredraft._types.results import Completion, Piece

IndexedEvent = tuple[int, Event]  # The index is the prompt's.


class Submission:
    """The engine's thread passes events to `deliver`, and the caller hands each back to `read`."""

    def __init__(
        self,
        service: Service,
        call: Call,
        deliver: Callable[[IndexedEvent], None],
        *,
        streams: bool,
    ) -> None:
        def emit(index: int, event: Event) -> None:
            # Waking the caller takes a core from the kernels. So unless the caller streams, it is
            # woken only for an error or a finished answer.
            if streams or not isinstance(event, Piece) or event.completion:
                deliver((index, event))

        self._service = service
        self._call = call
        self._running = dict(enumerate(service.new_sequences(call.requests, emit)))
        self._finished: dict[int, Completion] = {}

    def __enter__(self) -> "Submission":
        try:
            self._service.submit(list(self._running.values()))
        except BaseException:  # Ctrl-C can arrive just after the engine has taken them.
            self.cancel()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    @property
    def is_running(self) -> bool:
        return bool(self._running)

    @property
    def completions(self) -> list[Completion]:
        return [completion for _, completion in sorted(self._finished.items())]

    def read(self, delivered: IndexedEvent) -> Piece:
        index, event = delivered
        if not isinstance(event, Piece):
            with self._call.errors_located(index):
                raise event
        if event.completion:
            del self._running[index]
            self._finished[index] = event.completion
        return event

    def cancel(self) -> None:
        self._service.cancel(self._running.values())
