import pytest
from support.checkpoints import random_checkpoint
from support.commands import served


@pytest.fixture(scope="session")
def server(target, draft):
    with served(target, "--draft", draft, "--speculation", "tree", "--draft-tokens", 4) as process:
        yield process
        assert "Traceback" not in process.log()


@pytest.fixture
def client(server):
    return server.client


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """A model whose context outlasts any test."""
    return random_checkpoint(tmp_path_factory.mktemp("endless"), max_position_embeddings=300_000)
