"""The package works away from the checkout, with its declared dependencies alone."""

import json
import shlex
import subprocess
import sys
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import commands
from support.commands import assert_refused, draft_worker, foredraft, served
from support.engines import eventually
from support.gguf_files import convert

pytestmark = pytest.mark.packaging

CHECKOUT = Path(__file__).parent.parent
SETTINGS = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
PROJECT = SETTINGS["project"]


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The source distribution, and a wheel that was built from it."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, CHECKOUT], check=True)
    return {"sdist": next(folder.glob("*.tar.gz")), "wheel": next(folder.glob("*.whl"))}


def new_environment(folder):
    venv.create(folder, symlinks=True)
    return folder


@pytest.fixture(scope="module")
def shared_environment(tmp_path_factory):
    """Starts empty. The routes share it, so their common dependencies are installed only once."""
    return new_environment(tmp_path_factory.mktemp("venv"))


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a fresh copy in an environment, whose command the helpers then run."""

    def install(environment, *requirements):
        pip = [sys.executable, "-m", "pip", "--python", environment]
        command = environment / "bin" / "foredraft"
        if command.exists():
            subprocess.run([*pip, "uninstall", "--quiet", "--yes", "foredraft"], check=True)
        subprocess.run([*pip, "install", "--quiet", "--no-compile", *requirements], check=True)
        assert b"torch" not in subprocess.check_output([*pip, "list"])
        monkeypatch.setattr(commands, "COMMAND", [command])

    # Only the modules that a command imports are byte-compiled, and later commands reuse them.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.chdir(tmp_path)
    return install


def assert_every_command_runs(target, draft):
    assert foredraft("--version").stdout == f"foredraft {PROJECT['version']}\n"
    brief = ["--draft", draft, "--regex", "[a-z]{9}"]
    text = foredraft("generate", target, "Hi", *brief).stdout
    assert len(text) == len("abcdefghi\n")
    assert foredraft("chat", target, *brief, stdin=b"Hi\n").stdout == text
    assert f"The draft {draft} is in " in foredraft("pull", target, "--draft", draft).stdout
    assert foredraft("draft-keys", "keys").returncode == 0
    assert {each.name for each in Path("keys").iterdir()} == {"engine.key", "worker.key"}
    with draft_worker(draft) as worker, served(target, "--draft", worker.address) as server:

        def answers_with_drafts():
            reply = server.client.chat.completions.create(
                model="tiny",
                messages=[{"role": "user", "content": "Hi"}],
                temperature=0,
                extra_body={"regex": "[a-z]{9}"},
            )
            assert reply.choices[0].message.content + "\n" == text
            return commands.metric(server, "drafted_total") > 0

        eventually(answers_with_drafts)  # The worker's grammar processes take a moment to start.
        options = ["--methods", "off,chain,ssd", "--peer", f"own={server.url}", "--json"]
        done = foredraft("bench", target, "--draft", draft, "--max-tokens", 9, *options)
    assert [json.loads(line)["equal_texts"] for line in done.stdout.splitlines()] == [6] * 4


def test_the_distributions_hold_everything(dist):
    listed = subprocess.check_output(["git", "ls-files"], cwd=CHECKOUT, text=True).split()
    with tarfile.open(dist["sdist"]) as archive:
        assert {name.partition("/")[2] for name in archive.getnames()} == {*listed, "PKG-INFO"}
    with zipfile.ZipFile(dist["wheel"]) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    sources = {name.removeprefix("src/") for name in listed if name.startswith("src/")}
    assert sources >= {"foredraft/py.typed", "foredraft/_native.pyi"}
    [compiled] = names ^ sources
    assert compiled.startswith("foredraft/_native.")


@pytest.mark.parametrize("route", ["wheel", "sdist", "git"])
def test_an_installed_copy_runs_and_names_the_extras_that_it_lacks(
    route, dist, install, shared_environment, target, draft
):
    install(shared_environment, dist.get(route, f"git+{CHECKOUT.as_uri()}"))
    assert_every_command_runs(target, draft)
    assert_refused(foredraft("generate", target, "Hi", "--device", "cuda"), "foredraft[torch]")
    assert_refused(foredraft("distill", target, "--prompts", "p", "--out", "o"), "foredraft[torch]")
    assert_refused(foredraft("bench", target, "--report", "report.html"), "foredraft[report]")
    script = "from foredraft.ray import application; application({})"
    python = shared_environment / "bin" / "python"
    done = subprocess.run([python, "-c", script], capture_output=True, text=True)
    assert "foredraft[ray]" in done.stderr


def test_a_wheel_passes_the_tests_that_cibuildwheel_runs(dist, install, tmp_path):
    settings = SETTINGS["tool"]["cibuildwheel"]
    environment = new_environment(tmp_path / "venv")
    install(environment, dist["wheel"], *settings["test-requires"])
    subprocess.run(["cp", "-R", *settings["test-sources"], tmp_path], cwd=CHECKOUT, check=True)
    program, *arguments = shlex.split(settings["test-command"])
    subprocess.run([environment / "bin" / program, *arguments], check=True)


def test_the_oldest_dependencies_that_are_allowed_work(dist, install, tmp_path, target, draft):
    declared = map(
        Requirement, PROJECT["dependencies"] + PROJECT["optional-dependencies"]["report"]
    )
    oldest = [
        f"{each.name}=={next(bound.version for bound in each.specifier if bound.operator == '>=')}"
        for each in declared
    ]
    install(new_environment(tmp_path / "venv"), dist["wheel"], *oldest)
    assert_every_command_runs(target, draft)
    for done in (
        foredraft("bench", target, "--draft", draft, "--max-tokens", 9, "--report", "report.html"),
        foredraft("generate", convert(draft, Path("draft.gguf")), "Hi", "--max-tokens", 3),
        foredraft("generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "Hi", "--max-tokens", 3),
    ):
        assert done.returncode == 0, done.stderr
