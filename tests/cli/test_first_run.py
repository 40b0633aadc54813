"""What a new user sees: the help, the progress of loading, and the line that says what runs."""

import re
import shlex

import pytest
from support.commands import invoke, terminal
from typer.main import get_command

from foredraft._backends.native.model import instruction_set
from foredraft._cli import app

COMMANDS = get_command(app).commands


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_every_flag_once_and_examples_that_parse(name):
    command, done = COMMANDS[name], invoke(name, "-h")
    assert (done.returncode, done.stdout) == (0, invoke(name, "--help").stdout)
    listed = re.findall(r"^  (--[\w-]+)", done.stdout, re.M)
    flags = [each.opts[0] for each in command.params if each.param_type_name == "option"]
    assert sorted(listed) == sorted(flags)
    examples = re.findall(rf"^  .*foredraft {name} (.+)", done.stdout, re.M)
    assert examples
    for example in examples:
        command.make_context(name, shlex.split(example))


def test_common_options_come_before_those_of_speculation():
    text = invoke("generate", "-h").stdout
    marks = ["Examples:", "  --system", "  --quantize", "Sampling:", "  --temperature"]
    marks += ["Hardware:", "Speculation", "  --speculation", "  --downweight"]
    assert sorted(marks, key=text.index) == marks
    assert "foredraft chat " in invoke("-h").stdout


def ready_line(*arguments):
    done = invoke("generate", *arguments, "hi", "--max-tokens", 1, "--threads", 1)
    assert "Memory budget" not in done.stderr
    assert "\x1b" not in done.stderr
    [line] = re.findall("^Ready: .*", done.stderr, re.M)
    return line


def test_one_line_says_what_was_chosen(target, draft):
    flags = "--draft", draft, "--speculation", "tree", "--quantize", "int8", "--max-context", 99
    line = ready_line(target, *flags)
    assert re.fullmatch(
        rf"Ready: int8 weights on cpu \(native kernels for {instruction_set()}, 1 thread\); "
        rf"drafting with {re.escape(str(draft))}; a context of 99 tokens; "
        r"up to [\d.]+ GB of memory under full load, 0\.0 GB of it weights\.",
        line,
    )
    done = invoke("generate", target, "hi", "--max-tokens", 1, "--verbose")
    assert "Memory budget: " in done.stderr


@pytest.mark.parametrize(
    ("flags", "chosen", "faster"),
    [
        ([], "bf16 weights", "--quantize int8"),
        (["--speculation", "off"], "no drafting", "--quantize int8"),
        (["--backend", "torch"], "PyTorch", "--backend native."),
    ],
)
def test_the_line_says_what_would_be_faster(target, flags, chosen, faster):
    line, _, advice = ready_line(target, *flags).partition(" Faster: ")
    assert chosen in line
    assert advice.startswith(faster)


@pytest.mark.parametrize("cache", ["none", "folder"])
def test_a_terminal_shows_the_progress_of_loading(target, draft, tmp_path, cache):
    flags = "--draft", draft, "--weight-cache", cache if cache == "none" else tmp_path
    with terminal("chat", target, *flags, term="xterm") as (_, type_until):
        type_until(b"", rb"Loading .*The draft.*100%.*packing.*The model.*100%.*Ready: ")
