"""The rules of the package's layout that import-linter cannot check."""

import ast
import re
import tomllib
from collections import Counter
from pathlib import Path

CHECKOUT = Path(__file__).parent.parent
PACKAGE = CHECKOUT / "src" / "foredraft"


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name.lstrip("_")
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
    )
    assert "LLM" in names
    assert [name for name, count in names.items() if count > 1] == []


def test_all_private_code_is_in_a_package_of_one_of_seven_layers():
    settings = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    named = {name for layer in layers for name in layer.split() if name.startswith("_")}
    assert len(layers) == 7
    assert named == {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert list(PACKAGE.glob("_[!_]*.py")) == []


def test_the_loop_and_the_generic_drafters_name_no_model_family_or_head():
    names = re.compile(
        r"qwen|gemma|gpt.?(oss|2)|lfm|llama|mistral|granite|smollm|eagle|mtp|dflash|dspark|medusa",
        re.IGNORECASE,
    )
    naming = {
        path.parent.relative_to(PACKAGE).as_posix()
        for package in ("_core", "_engine", "_drafters")
        for path in (PACKAGE / package).rglob("*.py")
        if names.search(path.read_text())
    }
    assert naming == {"_drafters/sources/heads"}
