import gc
import os
import shutil
import signal
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import hypothesis
import pytest
from support import engines
from support.checkpoints import random_checkpoint
from support.clock import simulated_timings
from support.families import write_small
from support.modern import modern_checkpoint

from foredraft import _native
from foredraft._checkpoint.source import open_source
from foredraft._runtime import config as runtime_config
from foredraft._runtime import drafts
from foredraft._text.tokenizer import Tokenizer

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="Run the tests that need a CUDA device.")
    parser.addoption("--answers", type=int, help="Compare this many answers in test_mixtures.py.")


def pytest_configure(config):
    # A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if not config.getoption("--gpu"):  # Or device="auto" would take it, here and in commands.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.
    move_the_weight_cache(config)


def move_the_weight_cache(config):
    """It goes to a temporary folder, for commands too. The caches of other programs stay."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(home / "huggingface"))
    folder = tempfile.TemporaryDirectory(prefix="foredraft-cache-", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    for name in ("ccache", "matplotlib", "pip"):
        if (home / name).is_dir():
            Path(folder.name, name).symlink_to(home / name)
    os.environ["XDG_CACHE_HOME"] = folder.name


def pytest_collection_finish():
    if "torch" in sys.modules:  # References need it as much as the back end does.
        from foredraft._backends.torch.arithmetic import warm_up_vector_math

        warm_up_vector_math()
    # Otherwise every full garbage collection scans all the objects of torch, transformers and Ray.
    gc.freeze()
    gc.set_threshold(50_000)  # At the default of 700, collecting takes a tenth of the tests' time.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not item.config.getoption("--gpu"):
        pytest.skip("needs a CUDA device: make test-gpu")


@pytest.fixture
def simulated_clock():
    """For tests that need planned drafts to be made, and to be the same in every run."""
    with simulated_timings():
        yield


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return random_checkpoint(tmp_path_factory.mktemp("target"), dtype="bf16")


@pytest.fixture(scope="session")
def draft(tmp_path_factory):
    return random_checkpoint(tmp_path_factory.mktemp("draft"), noise=0.12)


@pytest.fixture(scope="session")
def modern(tmp_path_factory):
    """Its tokenizer takes seconds to load, so the LLMs of this process share one."""
    base = tmp_path_factory.mktemp("modern")
    folder = modern_checkpoint(base / "target")
    shared = cache(lambda: Tokenizer(open_source(str(folder))))

    def load(source, chat_template=None):
        is_shared = Path(source.name).parent == base and not chat_template
        return shared() if is_shared else Tokenizer(source, chat_template)

    with (
        mock.patch.object(runtime_config, "Tokenizer", load),
        mock.patch.object(drafts, "Tokenizer", load),
        mock.patch.object(engines, "Tokenizer", load),
    ):
        yield folder


@pytest.fixture(scope="session")
def modern_draft(modern):
    return modern_checkpoint(modern.with_name("draft"), noise=0.06)


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    """A folder for each, with transformers' logits. Another build's tests are given them."""
    given = os.environ.get("FOREDRAFT_TEST_FAMILIES")
    return Path(given) if given else write_small(tmp_path_factory.mktemp("families"))


@pytest.fixture
def copy(target, tmp_path):
    """The target, in a folder that a test may spoil."""
    return shutil.copytree(target, tmp_path / "copy")


@pytest.fixture(scope="module", params=_native.instruction_sets())
def isa(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOREDRAFT_ISA", request.param)
        yield request.param
