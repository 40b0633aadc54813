"""The manual's examples run, its links lead somewhere, and its reference is whole."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path

import pytest
import typer
from support.commands import draft_worker, invoke, served, served_in_thread

from foredraft import Completion, Piece, SamplingParams, Speculation, Stats
from foredraft._cli import app
from foredraft._server.ray.config import RayConfig
from foredraft._types.options import EngineOptions

CHECKOUT = Path(__file__).parent.parent
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
MANUAL = [page for page in PAGES if page.name != "performance.md"]  # Its commands take hours.
TARGET, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def commands(page, program):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    last_stages = [shlex.split(line.rpartition(" | ")[2], comments=True) for line in lines]
    return [words[1:] for words in last_stages if words[:1] == [program]]


@pytest.fixture
def stand_ins(target, draft, tmp_path, monkeypatch):
    """A folder in which the examples' names lead to tiny models."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(target, TARGET)
    shutil.copytree(draft, DRAFT)
    Path("prompts.jsonl").write_text("".join(json.dumps(f"Count to {n}") + "\n" for n in range(20)))
    Path("schema.json").write_text('{"type": "object"}')
    for page in MANUAL:
        for name, text in re.findall(
            r"For this `(\S+)`:\n\n```\w+\n(.*?)```", page.read_text(), re.S
        ):
            Path(name).write_text(text)


def test_the_python_examples_run(stand_ins):
    """Later pages' examples use the `llm` and `question` that the README's define."""
    examples = [block for page in MANUAL for block in blocks(page, "python")]
    assert len(examples) >= 4
    [job, *_] = commands(CHECKOUT / "docs/batches.md", "foredraft")
    assert invoke(*job).returncode == 0  # An example reads its answers.
    names = {}
    with served_in_thread(TARGET, name=TARGET) as server, ExitStack() as stack:
        for example in examples:
            exec(example.replace("http://127.0.0.1:8000", server.url), names)
            if "with LLM" in example:
                names["llm"] = stack.enter_context(names["LLM"](TARGET))
    assert names["reply"]


@pytest.mark.parametrize(
    "page", [p for p in MANUAL if commands(p, "foredraft")], ids=lambda p: p.name
)
def test_the_commands_run(stand_ins, page):
    with ExitStack() as stack:
        worker = None
        addresses = {}  # Every address becomes a free one on loopback.
        for command, *words in commands(page, "foredraft"):
            if any("127.0.0.1:8080" in word for word in words):
                addresses["http://127.0.0.1:8080"] = stack.enter_context(
                    served_in_thread(TARGET)
                ).url
            words = [word.replace("tcp://0.0.0.0:7070", "tcp://127.0.0.1:0") for word in words]
            for written, real in addresses.items():
                words = [word.replace(written, real) for word in words]
            if command == "serve":
                assert stack.enter_context(served(*words)).http.get("/health").is_success
            elif command == "draft-worker":
                worker = stack.enter_context(draft_worker(*words))
                addresses["tcp://WORKER_HOST:7070"] = worker.address
            else:
                # A model on disk has no sibling, and a random one no reason to stop.
                extra = ["--draft", DRAFT] * ("--draft" not in words) + ["--max-tokens", 12]
                # On a busy machine, PyTorch's threads would spend the test waiting for each other.
                if command == "distill":
                    extra += ["--threads", 1]
                if command in ("draft-keys", "pull"):
                    extra = []
                done = invoke(command, *words, *extra, stdin=b"Hi\n")
                written = done.stdout
                if "--output" in words:
                    written = Path(words[words.index("--output") + 1]).read_text()
                assert (done.returncode, bool(written)) == (0, True), done.stderr
        if worker:  # An engine that could not reach it would have answered all the same.
            worker.kill()
            assert "An engine has connected" in worker.stderr.read()


def test_the_ray_example_has_valid_arguments():
    [(_, application, *arguments)] = commands(CHECKOUT / "docs/hardware.md", "serve")
    assert application == "foredraft.ray:application"
    assert RayConfig.of(dict(each.split("=") for each in arguments)).deployment.replicas == 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / file if file else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", h).replace(" ", "-")
            for h in re.findall(r"^#+ (.+)", text.lower(), re.M)
        ]
        assert not anchor or anchor in headings, f"{file}#{anchor}"


def test_every_option_field_and_flag_is_documented():
    reference = (CHECKOUT / "docs/reference.md").read_text()
    kinds = EngineOptions, SamplingParams, Speculation, Completion, Piece, Stats
    names = {field.name for kind in kinds for field in fields(kind)} - {"method"}
    assert {name for name in names if f"`{name}`" not in reference} == set()
    manual = "".join(page.read_text() for page in MANUAL)
    derived = {"--" + name.replace("_", "-") for name in (*names, "speculation")}
    flags = {
        p.opts[0]
        for command in typer.main.get_command(app).commands.values()
        for p in command.params
    }
    documented = set(re.findall(r"--[\w-]+", manual))
    assert {flag for flag in flags - derived - documented if flag.startswith("--")} == set()


def test_the_flags_offered_to_users_of_other_engines_exist():
    page = (CHECKOUT / "docs/switching.md").read_text()
    tables = re.findall(r"\| foredraft \|\n((?:\|.*\n)+)", page)
    ours = [row.split("|")[-2] for table in tables for row in table.splitlines()]
    named = set(re.findall(r"--\w[\w-]*", " ".join(ours)))
    flags = {
        flag
        for command in typer.main.get_command(app).commands.values()
        for p in command.params
        for flag in (*p.opts, *p.secondary_opts)
    }
    assert {"--draft", "--no-cuda-graphs", "--max-reasoning-tokens"} <= named
    assert named - flags == set()


def test_importing_and_asking_for_help_leave_the_engine_unloaded():
    script = (
        "import sys, foredraft._cli\n"
        "foredraft._cli.app(['generate', '--help'], standalone_mode=False)\n"
        "print({'numpy', 'tokenizers', 'torch', 'zmq', 'fastapi', 'httpx'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).endswith("set()\n")
