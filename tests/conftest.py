import shutil

import hypothesis
import pytest
from support.checkpoints import random_checkpoint

from foredraft import _native

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return random_checkpoint(tmp_path_factory.mktemp("target"), dtype="bf16")


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    return random_checkpoint(tmp_path_factory.mktemp("draft"), noise=0.12)


@pytest.fixture
def copy(target, tmp_path):
    """The target, in a folder that a test may spoil."""
    return shutil.copytree(target, tmp_path / "copy")


@pytest.fixture(scope="module", params=_native.instruction_sets())
def isa(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOREDRAFT_ISA", request.param)
        yield request.param
