"""The processes that compute grammars' masks."""

import os
from contextlib import contextmanager, suppress
from unittest import mock

import psutil

from foredraft._text.grammar import pool
from support.engines import eventually


@contextmanager
def cpu_limits(small, large):
    with mock.patch.multiple(pool, SMALL_CPU_SECONDS=small, LARGE_CPU_SECONDS=large):
        yield


def grammar_processes(service):
    """The processes that the service's fork server has forked, and that are still alive."""
    [server] = service.inputs.replies.grammars._pool._fork_servers.values()
    return psutil.Process(server._process.pid).children()


def no_limits():
    return mock.patch.multiple(
        pool, SMALL_CPU_SECONDS=600, LARGE_CPU_SECONDS=600, _SMALL_BYTES=100 << 20
    )


def hung_processes(service, count):
    """Waits for this many processes to lose priority, and stops them so that they never finish."""
    hung = set()

    def stop_slow_ones():
        with suppress(psutil.NoSuchProcess, ValueError):
            for each in grammar_processes(service):
                if each.nice() > os.nice(0) and each.status() == psutil.STATUS_RUNNING:
                    each.suspend()
                    hung.add(each)
        return len(hung) >= count

    eventually(stop_slow_ones)
    return hung


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
