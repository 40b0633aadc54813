"""The package works away from the checkout, with its declared dependencies alone."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.packaging

CHECKOUT = Path(__file__).parent.parent


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_without_torch(route, target, draft, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout

    programs = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", programs.parent)
    package = f"git+{CHECKOUT.as_uri()}"
    if route == "wheel":
        build_dir = f"--config-settings=build-dir={tmp_path / 'build'}"
        run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", build_dir, CHECKOUT)
        [package] = tmp_path.glob("foredraft-*.whl")
    run(programs / "pip", "install", "--quiet", package)

    assert b"torch" not in run(programs / "pip", "list")
    command = [programs / "foredraft", "bench", target, "--draft", draft, "--max-tokens", "9"]
    assert run(*command, "--methods", "off,chain,ssd").count(b"6/6") == 3
