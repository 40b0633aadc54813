"""Shares a slow test's cases between `make test` and `make test-long`."""

import pytest


def long_except(cases, *quick):
    """The cases for `parametrize`, with all but the `quick` ones marked long."""
    assert all(each in cases for each in quick)
    return [pytest.param(each, marks=[] if each in quick else pytest.mark.long) for each in cases]
