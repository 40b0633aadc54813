import re
import signal
from contextlib import contextmanager

import pytest
from support.checkpoints import EOS, ids, random_checkpoint, reciting_checkpoint
from support.commands import assert_refused, invoke, terminal

from foredraft import LLM, SamplingParams

LETTERS = SamplingParams(regex="[a-z]{20}")


def answers(target, questions, opening=()):
    messages, texts = list(opening), []
    with LLM(target) as llm:
        for question in questions:
            messages.append({"role": "user", "content": question})
            texts.append(llm.chat(messages, LETTERS)[0].text)
            messages.append({"role": "assistant", "content": texts[-1]})
    return texts


def test_a_conversation_keeps_its_history_until_cleared(target):
    typed = b"one\n\ntwo \\\nlines\n/clear\none\n/exit\nnever\n"
    system = "Fill the first page."
    done = invoke("chat", target, "--system", system, "--regex", LETTERS.regex, stdin=typed)
    first, second = answers(target, ["one", "two \nlines"], [{"role": "system", "content": system}])
    assert (done.returncode, done.stdout.split()) == (0, [first, second, first])
    assert done.stderr.count("21 tokens, first in") == 3
    assert "32 prompt tokens were cached" in done.stderr


def test_commands_are_obeyed_and_other_slashes_go_to_the_model(target):
    typed = b"/help\n/system Be  terse.\n/system\n/no_think\n/clear\n/system none\none\n/bye\ntwo"
    typed = b"/system " + b"x" * 2000 + b"\n/system\n" + typed
    done = invoke("chat", target, "--regex", LETTERS.regex, stdin=typed)
    expected = answers(target, ["/no_think"], [{"role": "system", "content": "Be  terse."}])
    assert expected != answers(target, ["/no_think"])
    assert done.stdout.split() == expected + answers(target, ["one"])
    for words in ("Error: the prompt has", "no system message", "/system TEXT", "\nBe  terse.\n"):
        assert words in done.stderr


def test_a_full_context_forgets_the_start_and_bad_input_loses_nothing(target):
    typed = b"one\n" + b"x" * 200 + b"\ntwo\nsix\n"
    done = invoke("chat", target, "--max-context", 84, "--regex", LETTERS.regex, stdin=typed)
    early = answers(target, ["one", "two"])
    kept = [{"role": "user", "content": "two"}, {"role": "assistant", "content": early[1]}]
    assert done.stdout.split() == early + answers(target, ["six"], kept)
    assert "Error: the prompt has" in done.stderr
    assert "2 messages are forgotten" in done.stderr


def test_what_can_never_work_is_refused_at_the_start(target):
    assert_refused(invoke("chat", target, "--regex", "("), "unclosed")
    assert_refused(invoke("generate", target, "a", "--json", "--show-drafts"), "--json")


@contextmanager
def chat_on_terminal(*arguments):
    with terminal("chat", *arguments) as (process, type_until):
        type_until(b"", b"> $")
        yield process, type_until


def test_lines_can_be_edited_and_recalled(target):
    pytest.importorskip("readline")
    expected = answers(target, ["one", "one"])
    with chat_on_terminal(target, "--regex", LETTERS.regex) as (process, type_until):
        assert expected[0].encode() in type_until(b"ne\x01o\n", b"first in.*> $")
        assert expected[1].encode() in type_until(b"\x10\n", b"first in.*> $")
        type_until(b"\x04", b"")
        assert process.wait(60) == 0


def test_ctrl_c_stops_an_answer_and_not_the_chat(tmp_path):
    endless = random_checkpoint(tmp_path, max_position_embeddings=300_000)
    with chat_on_terminal(endless, "--regex", "z+", "--min-tokens", 200_000) as (
        process,
        type_until,
    ):
        for _ in range(2):
            type_until(b"go\n", b"zz")
            process.send_signal(signal.SIGINT)
            type_until(b"", rb"Stopped: \d+ tokens.*> $")
        type_until(b"/exit\n", b"")
        assert process.wait(60) == 0


@pytest.mark.parametrize("command", ["chat", "generate"])
@pytest.mark.parametrize(("method", "colour"), [("chain", "32"), ("ssd", "32"), ("lookup", "36")])
def test_tokens_are_coloured_by_who_proposed_them(tmp_path, command, method, colour):
    reciter = reciting_checkpoint(tmp_path, [*ids(">ABC\x1bEF"), EOS])
    flags = ["--speculation", method, "--draft-tokens", 3, "--draft", reciter, "--show-drafts"]
    flags += ["--backup", "draft"] * (method == "ssd")
    done = invoke(command, reciter, *flags, stdin=b">ABC\x1bEF\n")
    shown = re.findall(r"\x1b\[(\d+)m(.)\x1b\[0m", done.stdout)
    colours = ["33", colour, colour, colour, "33", colour]
    assert shown == list(zip(colours, "ABC\ufffdEF", strict=True))


def test_a_continued_line_is_sent_when_the_input_ends(target):
    done = invoke("chat", target, "--regex", LETTERS.regex, stdin=b"one\\\n")
    assert done.stdout.split() == answers(target, ["one"])
