import errno
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from support.checkpoints import BOS, EOS, ids, reciting_checkpoint
from support.commands import COMMAND, answer_that_needs_each, assert_refused, foredraft, invoke
from support.dialects import PROSE, THOUGHT, write_agent

from foredraft import LLM
from foredraft._api.prompt_record import PromptRecord
from foredraft._cli import display
from foredraft._cli.batch.tally import Tally


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    return reciting_checkpoint(tmp_path_factory.mktemp("reciter"), [*ids(">[b]é😀!"), EOS])


def test_text_goes_to_stdout_and_statistics_to_stderr(reciter):
    done = foredraft("generate", reciter, "hello", "--draft", reciter, "--draft-tokens", 4)
    assert (done.returncode, done.stdout) == (0, "[b]é😀!\n")
    starts = [line.split()[0] for line in done.stderr.splitlines()]
    assert starts == ["Loading", "Ready:", "11"]
    assert "11 tokens, first in" in done.stderr
    assert "100% accepted" in done.stderr


def test_a_prediction_is_drafted_from_and_counted(reciter):
    done = invoke("generate", reciter, "hello", "--prediction", "[b]é😀?")
    assert (done.returncode, done.stdout) == (0, "[b]é😀!\n")
    assert "% accepted, 9 of 10 predicted tokens used" in done.stderr


def test_the_prompt_may_come_raw_from_standard_input(reciter):
    done = invoke("generate", reciter, "--raw", "--json", stdin=b"\xef\xbb\xbfab\r\n")
    completion = json.loads(done.stdout)
    assert (completion["prompt_token_ids"], completion["text"]) == ([BOS, *ids("ab")], "]é😀!")


def test_piped_text_follows_the_prompt_and_the_system_message_leads(reciter):
    done = invoke("generate", reciter, "Sum up", "--system", "Obey", "--json", stdin=b"a\r\nb\n")
    expected = "system: Obey\nuser: Sum up\n\na\nb\n>"
    assert json.loads(done.stdout)["prompt_token_ids"] == [BOS, *ids(expected)]


def test_a_pipe_that_stays_silent_is_explained_and_still_read(reciter):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "generate", reciter, "a", "--raw", "--json"], **pipes) as run:
        assert b"add </dev/null" in run.stderr.readline()
        output, _ = run.communicate(b"b")
    assert json.loads(output)["prompt_token_ids"] == [BOS, *ids("a\n\nb")]


def test_piped_text_that_fails_to_arrive_is_not_dropped_in_silence(reciter):
    failure = OSError(errno.EIO, "Input/output error")
    with mock.patch.object(
        sys.modules["foredraft._cli.generate"], "read_lines", side_effect=failure
    ):
        done = invoke("generate", reciter, "Sum up", stdin=b"a")
    assert_refused(done, "cannot read standard input: Input/output error")


def test_a_standard_input_that_cannot_be_read_adds_nothing(reciter):
    with open(os.devnull, "wb") as as_nohup_leaves_it:  # noqa: PTH123
        output = subprocess.check_output(
            [*COMMAND, "generate", reciter, "hi"], stdin=as_nohup_leaves_it
        )
    assert output.decode() == "[b]é😀!\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_schema_may_be_a_file_and_json_that_is_cut_short_gets_a_notice(
    target, tmp_path, encoding
):
    (tmp_path / "schema.json").write_text('{"const": {"answer": 42}}', encoding)
    command = "generate", target, "hi", "--json-schema", tmp_path / "schema.json"
    whole, cut = invoke(*command), invoke(*command, "--max-tokens", 4)
    assert json.loads(whole.stdout) == {"answer": 42}
    assert ["answer is incomplete" in each.stderr for each in (whole, cut)] == [False, True]


def test_flags_mean_what_the_options_do(target, draft):
    settings = {"temperature": 0.9, "top_k": 4, "logit_bias": {EOS: 6.5}, "ignore_eos": True}
    with LLM(target, quantize="int8") as llm:
        hello = [{"role": "user", "content": "hello"}]
        seed, expected = answer_that_needs_each(llm, hello, settings, max_tokens=30, logprobs=0)
    done = invoke(
        *("generate", target, "hello", "--json", "--draft", draft, "--draft-quantize", "none"),
        *("--speculation", "ssd", "--draft-tokens", 3, "--backup", "draft", "--quantize", "int8"),
        *("--temperature", 0.9, "--seed", seed, "--top-k", 4, "--logit-bias", f"{EOS}=6.5"),
        *("--max-tokens", 30, "--ignore-eos", "--stop", "never", "--logprobs", 0),
    )
    completion = json.loads(done.stdout)
    assert completion["token_ids"] == expected.token_ids
    logprobs = [each["logprob"] for each in completion["logprobs"]]
    assert len(logprobs) == 30
    assert logprobs == [each.logprob for each in expected.logprobs]  # These show the weight format.
    assert completion["stats"]["hit_rate"] is not None


@pytest.mark.parametrize("stops", [("é", "!"), ("!", "é")])
def test_a_flag_for_a_list_may_be_repeated(reciter, stops):
    done = invoke("generate", reciter, "hello", "--stop", stops[0], "--stop", stops[1])
    assert done.stdout == "[b]\n"


def test_each_answer_to_a_file_is_headed_by_its_line(reciter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p").write_text(">\nb\n\né\n", "utf-8")
    done = invoke("generate", reciter, "--raw", "--prompts", "p")
    assert sorted(done.stdout.split("==> p, line ")) == [
        "",
        "1 <==\n[b]é😀!\n",
        "2 <==\n]é😀!\n",
        "4 <==\n😀!\n",
    ]


def test_an_answer_is_written_while_an_earlier_one_still_runs(tmp_path):
    script = [*ids("ab"), EOS, *ids("zz")]
    model = reciting_checkpoint(tmp_path, script, max_position_embeddings=10**6)
    (tmp_path / "p").write_text('{"prompt": "z"}\n{"prompt": "a", "question_id": 7}')
    command = [*COMMAND, "generate", model, "--raw", "--json", "--prompts", tmp_path / "p"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        first = json.loads(process.stdout.readline())
        process.kill()
    assert (first["index"], first["question_id"], first["text"]) == (1, "7", "b")


def test_one_failure_loses_no_other_answer(target, tmp_path):
    (tmp_path / "p").write_text("a\n" + "a" * 1021)
    flags = "--raw", "--json", "--regex", "bcde", "--logit-bias", f"{ids('e')[0]}=-inf"
    done = invoke("generate", target, *flags, "--prompts", tmp_path / "p")
    assert (done.returncode, json.loads(done.stdout)["text"]) == (2, "bc")
    assert "line 1: logit_bias" in done.stderr


def test_a_long_file_is_read_no_faster_than_it_is_answered(reciter, tmp_path, monkeypatch):
    def interrupt_the_tenth(text):
        lines.append(text)
        if len(lines) == 10:
            raise KeyboardInterrupt

    (tmp_path / "p").write_text("!\n" * 50_000)
    lines, made, make = [], [], PromptRecord.__init__
    monkeypatch.setattr(PromptRecord, "__init__", lambda *a, **k: made.append(0) or make(*a, **k))
    monkeypatch.setattr(Tally, "count_in_background", lambda *_: None)  # It keeps no record.
    monkeypatch.setattr(display, "write", interrupt_the_tenth)
    done = invoke("generate", reciter, "--raw", "--json", "--prompts", tmp_path / "p")
    assert (done.returncode, len(lines)) == (130, 10)
    assert len(made) < 200


def test_late_bad_records_are_named_and_lose_no_earlier_answer(reciter, tmp_path):
    lines = ['"!"'] * 300
    lines[200], lines[290] = json.dumps("x" * 2000), '{"prompt": '
    (tmp_path / "p.jsonl").write_text("\n".join(lines))
    done = invoke("generate", reciter, "--raw", "--json", "--prompts", tmp_path / "p.jsonl")
    answered = sorted(json.loads(line)["index"] for line in done.stdout.splitlines())
    assert (done.returncode, answered) == (2, [*range(200), *range(201, 290)])
    assert "line 201: the prompt has" in done.stderr
    assert "line 291: not valid JSON" in done.stderr.splitlines()[-1]


def test_a_bad_record_near_the_start_is_named_before_any_is_answered(reciter, tmp_path):
    (tmp_path / "prompts.txt").write_text("fine\n" + "x" * 2000)
    assert_refused(invoke("generate", reciter, "--prompts", tmp_path / "prompts.txt"), "line 2")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([""], "empty"),
        ([], "empty"),
        (["x" * 2000], "no room"),
        (["hi", "--temperature", "-1"], "temperature"),
        (["hi", "--threads", "many"], "--threads"),
        (["hi", "--quantize", "int3"], "int8, int4"),
        (["hi", "--quantize", "\udcff"], "quantize"),
        (["hi", "--logit-bias", "7"], "42=-1.5"),
        (["hi", "--logprobs", "2"], "--json"),
        (["hi", "--outcomes", "4"], "'ssd'"),
        (["hi", "--prompts", "file"], "not both"),
        (["--prompts", "no-such-file"], "cannot read"),
        (["hi", "--raw", "--system", "Be brief."], "--system acts through the chat template"),
        (["hi", "--json-schema", "no-such-file"], "a JSON object or a file, but cannot read"),
        (["hi", "--json-schema", "{oops"], "not a JSON object"),
        (["--prompts", "-"], "standard input holds no prompts"),
        (["hi", "--colour"], "--colour"),
    ],
)
def test_bad_input_gets_one_message(target, arguments, words):
    assert_refused(invoke("generate", target, *arguments), words)


def test_a_closed_pipe_is_no_traceback(target):
    command = [*COMMAND, "generate", target, "hi", "--ignore-eos"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        errors = process.stderr.read()
    assert (process.returncode, b"Error" in errors) == (1, False)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_one_message(reciter):
    with Path("/dev/full").open("wb") as full:
        done = subprocess.run(
            [*COMMAND, "generate", reciter, "hi"], stdout=full, stderr=subprocess.PIPE
        )
    assert done.returncode == 2
    assert done.stderr.endswith(b"No space left on device\n")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("tokens", [1, 200])  # A short trace is first written when it is closed.
def test_a_trace_on_a_full_disk_is_one_warning(target, tokens):
    flags = "--json", "--ignore-eos", "--max-tokens", tokens, "--speculation", "off"
    done = invoke("generate", target, "hi", *flags, "--trace", "/dev/full")
    assert (done.returncode, len(json.loads(done.stdout)["token_ids"])) == (0, tokens)
    assert done.stderr.count("/dev/full is incomplete: No space left on device") == 1


def test_a_thought_is_part_of_the_text_unless_only_the_answer_is_wanted(tmp_path):
    def run(*flags):
        done = invoke("generate", write_agent(tmp_path), "Rain?", "--stop", "<tool_call>", *flags)
        return done.stdout, THOUGHT in done.stderr

    assert run() == (f"<think>{THOUGHT}</think>\n{PROSE}\n", False)
    assert run("--answer-only") == run("--regex", r"Looking\.") == (f"{PROSE}\n", True)
    assert run("--answer-only", "--reasoning-effort", "none") == (f"{PROSE}\n", False)
    record = json.loads(run("--json", "--max-reasoning-tokens", 1)[0])
    assert (record["reasoning"], record["content"]) == ("I should", PROSE)
