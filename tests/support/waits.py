"""Runs an engine as on a GPU, and counts how often each round would wait for the device."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import count
from unittest import mock

from foredraft._backends.placement import Placement
from foredraft._core.limits import GPU_LIMITS
from support.engines import engine_of


def gpu_limits(**changes):
    """A context manager. An LLM that is opened within it plans as on a GPU, wherever it runs."""
    return mock.patch.object(Placement, "limits", GPU_LIMITS._replace(**changes))


class WaitCounter:
    """A device works in order. So reading a copy is a wait unless a later wait has covered it."""

    def __init__(self):
        self.rounds = []  # For each, the waits of its "draft" steps and then of its "target".
        self._phase = None
        self._order = count()
        self._arrived = -1

    @contextmanager
    def watching(self, llm):
        """On CUDA, any other wait raises."""
        import torch

        from foredraft._backends.torch.transfers import Download

        drafter, is_cuda = engine_of(llm).drafter, torch.cuda.is_available()
        propose, start, wait = drafter.propose, Download.__init__, Download.wait

        def forbid_waits(mode):
            if is_cuda:
                torch.cuda.set_sync_debug_mode(mode)

        def counted(place, function, *arguments):
            if place > self._arrived:
                self._arrived = place
                self.rounds[-1][self._phase] += 1
            forbid_waits("default")
            result = function(*arguments)
            forbid_waits("error")
            return result

        def counted_propose(requests, prices):
            self.rounds.append(Counter())
            self._phase = "draft"
            drafts = propose(requests, prices)
            self._phase = "target"
            return drafts

        def counted_start(download, tensors):
            download.place = next(self._order)
            start(download, tensors)

        with ExitStack() as stack:
            for owner, name, value in [
                (drafter, "propose", counted_propose),
                (Download, "__init__", counted_start),
                (Download, "wait", lambda download: counted(download.place, wait, download)),
            ]:
                stack.enter_context(mock.patch.object(owner, name, value))
            stack.callback(forbid_waits, "default")
            forbid_waits("error")
            yield self

    def most(self):
        """The most waits of any round for its drafts, and the most for its target."""
        return tuple(max(each[phase] for each in self.rounds) for phase in ("draft", "target"))
