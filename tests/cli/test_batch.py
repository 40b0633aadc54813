"""Files of prompts: what their records may say, and jobs that resume."""

import fcntl
import json
import os
import random
import resource
import signal
import subprocess
from pathlib import Path

import pytest
from openai.types import Completion as TextCompletion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from support.checkpoints import EOS, ids, reciting_checkpoint
from support.commands import COMMAND, assert_refused, invoke, served_in_thread, terminal
from support.engines import eventually

from foredraft import LLM, SamplingParams
from foredraft._cli.batch import tally

OUT = Path("out.jsonl")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    """It answers a with b, and z without end."""
    script = [*ids("ab"), EOS, *ids("zz")]
    folder = tmp_path_factory.mktemp("reciter")
    return reciting_checkpoint(folder, script, max_position_embeddings=10**6)


def write(records, path="p.jsonl"):
    Path(path).write_text("".join(json.dumps(each) + "\n" for each in records))


def read(path=OUT):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def by_id(lines):
    assert len({line["id"] for line in lines}) == len(lines)
    return {line["id"]: line for line in lines}


def job(model, *flags):
    return ["generate", model, "--prompts", "p.jsonl", "--output", OUT, *flags]


def lines_written():
    return OUT.read_bytes().count(b"\n") if OUT.exists() else 0


@pytest.mark.long
def test_a_job_that_is_killed_three_times_ends_as_an_unbroken_one(target, draft):
    chance = random.Random(0)
    write(
        {"id": f"q{n}", "prompt": f"Count to {n}", "seed": n, "max_tokens": chance.randint(4, 24)}
        for n in range(1000)
    )
    flags = "--temperature", 1, "--ignore-eos", "--draft", draft
    assert invoke(*job(target, *flags, "--speculation", "off")).returncode == 0
    unbroken = by_id(read(OUT.rename("unbroken.jsonl")))

    for point in sorted(chance.sample(range(1, 700), 3)):
        enough = max(point, lines_written() + 1)
        # The last prompts are held back, so that the job cannot end before the signal arrives.
        piped = [*COMMAND, *map(str, job(target, *flags, "--prompts", "-"))]
        with subprocess.Popen(piped, stdin=subprocess.PIPE) as process:
            process.stdin.write(
                b"".join(Path("p.jsonl").read_bytes().splitlines(True)[: enough + 150])
            )
            process.stdin.flush()
            eventually(lambda enough=enough: lines_written() >= enough)
            process.kill()
    kept = OUT.read_bytes().rpartition(b"\n")[0]
    done = invoke(*job(target, *flags))

    assert (done.returncode, done.stdout) == (0, "")
    earlier = kept.count(b"\n") + 1
    assert f"Answered 1000 of 1000 ({earlier} earlier, {1000 - earlier} now)" in done.stderr
    assert OUT.read_bytes().startswith(kept)
    resumed = by_id(read())
    assert len({line["text"] for line in resumed.values()}) > 900
    for answers in (resumed, unbroken):
        for line in answers.values():
            del line["stats"]
    assert resumed == unbroken


def test_a_line_that_is_cut_anywhere_is_answered_again(reciter):
    write([{"prompt": "a", "note": "é"}] * 2)
    invoke(*job(reciter, "--raw"))
    first, second = OUT.read_bytes().splitlines(keepends=True)
    inside_a_letter = second.index("é".encode()) + 1
    tails = [second[:length] for length in (1, 12, inside_a_letter, len(second) - 2)]
    for start in (first[:5], first[:-1], *(first + tail for tail in tails), first + b"\0" * 9):
        OUT.write_bytes(start)
        assert invoke(*job(reciter, "--raw")).returncode == 0
        assert {id_: line["text"] for id_, line in by_id(read()).items()} == {0: "b", 1: "b"}


def test_ctrl_c_gives_a_count_and_says_how_to_resume(reciter):
    write(["a", "z", "a"])
    with subprocess.Popen(
        [*COMMAND, *map(str, job(reciter, "--raw"))],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        eventually(lambda: lines_written() == 2)
        process.send_signal(signal.SIGINT)
        last = process.stderr.read().decode().splitlines()[-1]
    assert process.returncode == 130
    assert last.startswith("Interrupted. Answered 2 of 3; 4 tokens in ")
    assert last.endswith("Run the same command to resume")


@pytest.mark.parametrize("first", ["a\n", '{"prompt": "a"}\n', '[\n"a"\n', "id;prompt\n1;a\n"])
def test_the_first_answer_does_not_wait_for_the_rest_of_the_input(reciter, first):
    command = [*COMMAND, "generate", reciter, "--raw", "--json", "--prompts", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        os.write(process.stdin.fileno(), first.encode())
        assert json.loads(process.stdout.readline())["text"] == "b"
        process.kill()


def test_a_records_own_keys_come_before_the_flags_and_the_rest_pass_through(target):
    odd = "\u2028\ud800"
    hello = [{"role": "system", "content": "Own"}, {"role": "user", "content": "Hello"}]
    write(
        [
            {"prompt": "Hello", "id": {"n": 1}, "tags": [odd], "text": 1, "input_text": 2},
            {"prompt": "Hello", "system": "Own", "temperature": 2, "max_tokens": 9, "seed": None},
            {"messages": hello, "json_schema": {"const": 7}, "origin": "web"},
        ]
    )
    flags = "--system", "Shared", "--max-tokens", 20, "--seed", 4, "--regex", "[a-z]{30}"
    done = invoke(*job(target, *flags))
    shared = {"max_tokens": 20, "seed": 4, "regex": "[a-z]{30}"}
    with LLM(target) as llm:
        expected = llm.chat(
            [[{"role": "system", "content": "Shared"}, hello[1]], hello, hello],
            [
                SamplingParams(**shared),
                SamplingParams(**shared | {"temperature": 2, "max_tokens": 9}),
                SamplingParams(json_schema={"const": 7}),
            ],
        )
    lines = sorted(read(), key=lambda line: line["index"])
    for line, answer in zip(lines, expected, strict=True):
        assert (line["prompt_token_ids"], line["text"]) == (answer.prompt_token_ids, answer.text)
    assert [line["id"] for line in lines] == [{"n": 1}, 1, 2]
    assert [lines[0][key] for key in ("tags", "input_input_text", "input_text")] == [[odd], 1, 2]
    assert lines[2]["input_origin"] == "web"
    assert 'do not affect its answer: "tags", "text", "input_text"' in done.stderr
    assert 'line 3 do not affect its answer: "origin"' in done.stderr
    assert "Answered 3 of 3; 2 cut off at the length limit; 31 tokens in" in done.stderr
    assert "Nothing is left to do" in invoke(*job(target, *flags)).stderr


def test_a_table_gives_the_answers_of_its_json(target):
    write([{"id": "x", "prompt": "a, b", "temperature": 1.5}, {"id": "y", "prompt": "c"}])
    Path("p.csv").write_text('Monday\nID;Prompt;Temperature\nx;"a, b";1,5\n;;\ny;c;\n', "utf-16")
    flags = "--json", "--seed", 1, "--max-tokens", 12, "--ignore-eos"
    runs = [invoke("generate", target, *flags, "--prompts", name) for name in ("p.jsonl", "p.csv")]
    answers = [by_id([*map(json.loads, run.stdout.splitlines())]) for run in runs]
    clean, saved = ({id_: line["token_ids"] for id_, line in each.items()} for each in answers)
    assert (clean, list(map(len, saved.values()))) == (saved, [12, 12])


def test_a_bad_record_fails_alone_and_is_answered_once_it_is_mended(reciter):
    good = [{"id": name, "prompt": "a"} for name in "uvwxyz"]
    bad = [{"prompt": ""}, {"top_p": 3}, {"system": "s"}, {"regex": "("}, {"id": "u"}]
    write([good[0], *(each | fault for each, fault in zip(good[1:], bad, strict=True))])
    for _ in range(2):
        done = invoke(*job(reciter, "--raw"))
        assert (done.returncode, list(by_id(read()))) == (2, ["u"])
        for words in (
            "line 2: the prompt is empty",
            "line 3: top_p cannot be 3",
            "line 4: system acts through the chat template",
            "line 5: the ",
            'line 6: the id "u" is already that of line 1',
            "5 of the 6 prompts failed; run the same command",
        ):
            assert words in done.stderr
    write([{"id": "new", "prompt": "a"}, *reversed(good)])
    assert invoke(*job(reciter, "--raw")).returncode == 0
    assert by_id(read()).keys() == {"new", *"uvwxyz"}


def test_dtype_auto_resumes_a_job_that_had_no_dtype(reciter):
    write(["a"])
    invoke(*job(reciter, "--raw"))
    write(["a", "b"])
    assert invoke(*job(reciter, "--raw", "--dtype", "auto")).returncode == 0
    assert len(read()) == 2


def test_a_mistake_in_the_flags_is_one_error(reciter):
    write(["a"] * 3)
    done = invoke(*job(reciter, "--raw", "--regex", "("))
    assert_refused(done, "unclosed")
    assert done.stderr.count("unclosed") == 1


@pytest.mark.parametrize(
    ("records", "flags", "words"),
    [
        (["aa", {"id": "x", "prompt": "a"}], [], "line 1 is not the record that line"),
        (["a", {"id": "x", "prompt": "a", "seed": 1}], [], "line 2 is not the record"),
        (["a", {"id": "x", "prompt": "a", "note": 1}], [], "line 2 is not the record"),
        (["a", {"id": "y", "prompt": "a"}], [], 'the id "x", which the prompts do not have'),
        (None, ["--temperature", 1], "with no --temperature, and this run has --temperature 1.0"),
        (None, ["--max-tokens", 9], "with --max-tokens 8, and this run has --max-tokens 9"),
        (None, ["--quantize", "int8"], "this run has --quantize 'int8'"),
        (None, ["--dtype", "float16"], "with no --dtype, and this run has --dtype 'float16'"),
        (None, ["--logit-bias", "5=-inf"], "this run has --logit-bias"),
    ],
)
def test_a_changed_job_is_noticed_before_anything_is_written(reciter, records, flags, words):
    write(["a", {"id": "x", "prompt": "a"}])
    invoke(*job(reciter, "--raw", "--max-tokens", 8))
    OUT.write_bytes(before := OUT.read_bytes() + b'{"fore')
    if records:
        write([*records, "a"])
    assert_refused(invoke(*job(reciter, "--raw", "--max-tokens", 8, *flags)), words, "--output")
    assert OUT.read_bytes() == before


def test_files_count_by_their_content_and_options_of_speed_may_change(reciter, target):
    write(["a"])
    Path("schema").write_text('{"const": 1}')
    invoke(*job(reciter, "--json-schema", "schema"))
    write(["a", "a"])
    other_way = "--json-schema", '{"const":1}', "--threads", 1, "--speculation", "off"
    assert invoke(*job(os.path.relpath(reciter), *other_way)).returncode == 0
    assert [line["text"] for line in read()] == ["1", "1"]
    assert_refused(invoke(*job(target, "--json-schema", "schema")), f"this run has MODEL {target}")
    Path("schema").write_text('{"const": 2}')
    assert_refused(invoke(*job(reciter, "--json-schema", "schema")), "{'const': 2}")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"My thesis", "line 1 is not an answer"),
        (b'{"id": 0, "text": "from another tool"}\n', "line 1 is not an answer"),
        (b'{"foredraft": 1, "id": 0}', "line 1 is not an answer"),
        (b"null\n", "line 1 is not an answer"),
        (b"\0\0\0", "line 1 is not an answer"),
        (b"\xff\xfe\xfd", "line 1 is not an answer"),
        (b"LINEMy notes", "line 2 is not an answer"),
        (b'{"foredraft": 1, "id": \nLINE', "line 1 is not an answer"),
        (b"LINELINE", "line 2 is a second answer with the id 0"),
        (b'{"foredraft": 2}\n', "from a newer foredraft"),
    ],
)
def test_a_file_that_holds_something_else_is_left_as_it_is(reciter, content, words):
    write(["a"])
    invoke(*job(reciter, "--raw"))
    OUT.write_bytes(content := content.replace(b"LINE", OUT.read_bytes()))
    write(["a", "a"])
    assert_refused(invoke(*job(reciter, "--raw")), words)
    assert OUT.read_bytes() == content


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ("p.jsonl", "is not an answer"),
        (".", "not a file"),
        ("missing/out.jsonl", "No such file"),
        ("out.csv", "JSON Lines"),
        (OUT, "another run is writing"),
    ],
)
def test_an_output_that_cannot_be_used_is_refused_before_the_model_loads(output, words):
    write(["a"])
    with OUT.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        done = invoke(*job("never-opened", "--output", output))
    assert_refused(done, words)
    assert ("Loading" in done.stderr, read("p.jsonl")) == (False, ["a"])


def test_a_full_disk_ends_the_run_and_the_next_one_resumes(reciter):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    write(["a"] * 300)
    command = job(reciter, "--raw", "--weight-cache", "none")
    done = subprocess.run(
        [*COMMAND, *map(str, command)], capture_output=True, preexec_fn=limit_files
    )
    assert (done.returncode, OUT.stat().st_size) == (2, 5000)
    assert done.stderr.endswith(b"cannot write out.jsonl: File too large\n")
    assert invoke(*command).returncode == 0
    assert len(by_id(read())) == 300


def test_openais_batch_form_gets_the_servers_answers_in_openais_form(target):
    shared = {"model": "gpt-4o", "seed": 5, "ignore_eos": True}
    hello = [{"role": "user", "content": "Hello"}]
    bodies = {
        "/v1/chat/completions": {"messages": hello, "n": 2, "logprobs": True, "max_tokens": 7},
        "/v1/completions": {"prompt": ["a", "b"], "temperature": 2},
        "/v1/responses": {"input": hello},
        "/v1/embeddings": {"input": "a"},
    }
    records = [
        {"custom_id": url, "method": "POST", "url": url, "body": shared | body}
        for url, body in bodies.items()
    ]
    write([*records, {"custom_id": "odd", "body": {"messages": hello, "audio": {}}}])
    done = invoke(*job(target, "--max-tokens", 11, "--temperature", 1.5))
    assert "line 4: url must be one of" in done.stderr
    assert "line 5: audio is not supported" in done.stderr

    def texts(url, body):
        if url == "/v1/responses":
            return [Response.model_validate(body).output_text]
        if url == "/v1/completions":
            return [each.text for each in TextCompletion.model_validate(body).choices]
        return [
            (c.message.content, c.logprobs) for c in ChatCompletion.model_validate(body).choices
        ]

    lines = by_id(read())
    assert lines.keys() == bodies.keys() - {"/v1/embeddings"}
    with served_in_thread(target, name="gpt-4o") as server:
        for url, line in lines.items():
            flags = {
                "max_output_tokens" if "responses" in url else "max_tokens": 11,
                "temperature": 1.5,
            }
            expected = server.http.post(url, json=flags | shared | bodies[url]).json()
            assert texts(url, line["response"]["body"]) == texts(url, expected)
            assert (line["custom_id"], line["response"]["status_code"], line["error"]) == (
                url,
                200,
                None,
            )


@pytest.mark.parametrize(("url", "key"), [("chat/completions", "messages"), ("responses", "input")])
def test_the_flags_reach_a_request_in_openais_form(target, url, key):
    hello = [{"role": "user", "content": "Hello"}]
    write([{"custom_id": "a", "url": f"/v1/{url}", "body": {key: hello, "seed": 1}}])
    schema = {"type": "string", "pattern": "^[a-z]{24}$"}
    invoke(*job(target, "--system", "Obey", "--json-schema", json.dumps(schema)))
    params = SamplingParams(json_schema=schema, temperature=1, seed=1)
    with LLM(target) as llm:
        told, untold = llm.chat([[{"role": "system", "content": "Obey"}, *hello], hello], params)
    assert read()[0]["text"] == told.text != untold.text


def test_no_setting_is_dropped_between_a_record_and_its_body(target):
    body = {"messages": [{"role": "user", "content": "Hello"}]}
    seven = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 7}}}
    write([{"body": body | {"response_format": seven}}, {"body": body, "system": "Obey"}])
    done = invoke(*job(target, "--regex", "a", "--logprobs", 2))
    assert "line 2: system belongs in the request's body" in done.stderr
    [choice] = read()[0]["response"]["body"]["choices"]
    [token] = choice["logprobs"]["content"]
    assert (token["token"], len(token["top_logprobs"])) == ("7", 2)
    write([{"prompt": "a", "logprobs": 1}])
    assert_refused(invoke("generate", target, "--prompts", "p.jsonl"), "line 1: log-probabilities")


def test_a_file_that_is_misread_from_its_start_gets_no_answer(reciter):
    assert_refused(invoke(*job(reciter)), "cannot read p.jsonl")
    assert not OUT.exists()
    Path("p.csv").write_text("Prompt,\na,\nid,prompt\n1,a")
    assert_refused(invoke(*job(reciter, "--raw", "--prompts", "p.csv")), "both look like a header")
    assert read() == []


def test_a_terminal_gets_a_bar_with_the_time_left(reciter):
    write(["a", "z", "a"])
    with terminal(*job(reciter, "--raw"), term="xterm") as (_, type_until):
        type_until(b"", rb"Answering.*2/3.*about [\d.]+ s left")


def test_a_log_gets_a_line_now_and_then(reciter, monkeypatch):
    monkeypatch.setattr(tally, "_LOG_SECONDS", 0)
    write(["a"] * 2)
    done = invoke(*job(reciter, "--raw"))
    assert "2 of 2 done, about 0.0 s left\n" in done.stderr
    assert "\x1b" not in done.stderr


def test_a_file_of_format_1_resumes(reciter):
    """This line must stay as it is."""
    line = (
        '{"foredraft": 1, "id": "a", "index": 0, "question_id": null, "Topic": "é", '
        '"text": "kept", '
        '"origin": {"record": "f99ca3349011c717", "settings": {"MODEL": "PATH", "--raw": true, '
        '"--max-tokens": 8, "--stop": "sha256:4bea428154f2f507"}}}\n'
    )
    OUT.write_text(line.replace("PATH", str(reciter.resolve())), "utf-8")
    Path("p.csv").write_text("id,prompt,seed,Topic\na,a,1,é\nb,a,,\n", "utf-8")
    flags = "--prompts", "p.csv", "--raw", "--max-tokens", 8, "--stop", "x" * 300
    assert invoke(*job(reciter, *flags)).returncode == 0
    assert [line["text"] for line in read()] == ["kept", "b"]
