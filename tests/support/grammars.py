"""The processes that compute grammars' masks."""

import os
from contextlib import contextmanager, suppress
from unittest import mock

import psutil

from foredraft._text.grammar import pool


@contextmanager
def cpu_limits(small, large):
    with mock.patch.multiple(pool, SMALL_CPU_SECONDS=small, LARGE_CPU_SECONDS=large):
        yield


def grammar_processes(service):
    """The processes that the service's fork server has forked, and that are still alive."""
    [server] = service.inputs.grammars._pool._fork_servers.values()
    return psutil.Process(server._process.pid).children()


def slow_processes(service):
    """Those whose priority has been lowered, and that are at work."""
    with suppress(psutil.NoSuchProcess, ValueError):
        return [
            each
            for each in grammar_processes(service)
            if each.nice() > os.nice(0) and each.status() == psutil.STATUS_RUNNING
        ]
    return []
