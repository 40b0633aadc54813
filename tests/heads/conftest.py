from functools import cache

import pytest
from support.heads import HEADS, make_head, make_target


@pytest.fixture(scope="session")
def tiny_target(tmp_path_factory):
    """Maps a family to the folder of its target."""
    root = tmp_path_factory.mktemp("head_targets")
    return cache(lambda family: make_target(root / family, family))


@pytest.fixture(scope="session")
def tiny_head(tmp_path_factory, tiny_target):
    """Maps a name in HEADS to the folder of that head, with random weights."""
    root = tmp_path_factory.mktemp("heads")
    return cache(lambda name: make_head(root / name, HEADS[name], tiny_target(HEADS[name].target)))
