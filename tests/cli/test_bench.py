import json
import re
from contextlib import closing
from http.server import BaseHTTPRequestHandler
from unittest import mock

import pytest
from support.bench import answer, summary
from support.checkpoints import edit_json
from support.commands import assert_refused, foredraft, http_server, invoke

from foredraft import SamplingParams
from foredraft._api.prompt_record import PromptRecord
from foredraft._bench import clients
from foredraft._bench.compare import compare
from foredraft._bench.printing import print_table

CHUNKS = [
    {"choices": [{"delta": {"role": "assistant"}}]},
    {"choices": [{"delta": {"content": "one "}}]},
    {"choices": [{"delta": {"content": "two"}, "finish_reason": "stop"}]},
    {"choices": [], "usage": {"completion_tokens": 7}},
]


@pytest.fixture
def peer():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(json.dumps({"data": [{"id": "served"}]}))

        def do_POST(self):
            server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            chunks = server.chunks if len(server.bodies) <= server.good_replies else []
            self.reply("".join(f"data: {json.dumps(c)}\n\n" for c in chunks) + "data: [DONE]")

        def reply(self, text):
            self.send_response(200 if self.path.startswith("/v1/") else 404)
            self.end_headers()
            self.wfile.write(text.encode())

    with http_server(Handler) as server:
        server.bodies, server.chunks, server.good_replies = [], CHUNKS, 99
        yield server


def test_methods_and_a_peer_are_compared(target, draft, peer):
    methods = "off,chain:draft_tokens=1,ssd:draft_tokens=3:backup=draft:outcomes=8:threads=1"
    done = invoke(
        *("bench", target, "--draft", draft, "--max-tokens", 20, "--json", "--methods", methods),
        *("--peer", f"other={peer.url}", "--peer-body", '{"cache_prompt": false}'),
    )
    off, chain, ssd, other = map(json.loads, done.stdout.splitlines())
    assert [each["equal_texts"] for each in (off, chain, ssd, other)] == [6, 6, 6, 0]
    assert 1 == off["tokens_per_round"] < chain["tokens_per_round"] <= 2
    assert (chain["hit_rate"], ssd["hit_rate"] > 0) == (None, True)
    assert (other["name"], other["tokens"]) == ("other", 42)
    assert off["answer_speed_up"] == 1
    assert chain["equal_length_answer_seconds"] == pytest.approx(chain["answer_seconds"])
    expected = {"model": "served", "max_tokens": 20, "temperature": 0, "cache_prompt": False}
    assert peer.bodies[-1].items() >= expected.items()
    assert [body["seed"] for body in peer.bodies[1:]] == [0, 1, 2, 3, 4, 5]  # After the warm-up.


@pytest.mark.parametrize(
    ("methods", "warned"),
    [("off,lookup,auto", []), ("off,lookup", ["off", "lookup"]), ("off:draft=x,auto", ["off"])],
)
def test_a_draft_is_warned_of_only_if_it_goes_unused(target, draft, methods, warned):
    done = invoke("bench", target, "--draft", draft, "--methods", methods, "--max-tokens", 2)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"draft has no effect on this '(\w+)'", done.stderr) == warned


def test_a_method_may_have_its_own_temperature(target):
    done = invoke(
        "bench", target, "--max-tokens", 20, "--json", "--methods", "off,off:temperature=5"
    )
    assert [json.loads(line)["equal_texts"] for line in done.stdout.splitlines()] == [6, 0]


@pytest.mark.parametrize(("flags", "cached"), [([], 0), (["--prefix-cache-tokens", 256], 32)])
def test_no_prompt_gains_from_an_earlier_one_unless_asked(target, tmp_path, flags, cached):
    (tmp_path / "prompts").write_text("A question that fills a page of the cache.\n" * 2)
    with mock.patch("foredraft._bench.printing.print_table") as print_table:
        invoke("bench", target, "--prompts", tmp_path / "prompts", "--max-tokens", 1, *flags)
    [summaries] = print_table.call_args.args
    assert [each.answers[1].stats.cached_prompt_tokens for each in summaries] == [cached] * 2


def test_the_table_covers_the_chosen_questions(target):
    done = foredraft("bench", target, "--max-tokens", 4, "--question-ids", "2,5")
    assert [line.split()[-1] for line in done.stdout.splitlines() if "x " in line] == ["2/2"] * 2


def test_the_table_has_the_whole_answer_and_fits_80_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    plain = summary("off", answer(101, first=2, rest=20))
    print_table([plain, summary("auto", answer(51, first=6, rest=2.5), baseline=plain)])
    *headings, _, _, auto = capsys.readouterr().out.splitlines()
    assert " ".join(auto.split()) == "auto 20.0 4.00x 6.00 s 11.00 s 2.00x - - 0/1"
    assert headings[0].split() == ["first", "whole", "answer", "tokens", "same"]
    assert "hits" not in headings[1]


def test_a_whole_answer_is_timed_as_it_was_and_at_the_baselines_lengths():
    plain = summary("off", answer(11, first=1, rest=1), answer(31, first=3, rest=3))
    short = summary("b", answer(6, first=1, rest=1), answer(6, first=1, rest=1), baseline=plain)
    assert (plain.answer_seconds, plain.equal_length_answer_seconds) == (4, 4)
    assert (short.answer_seconds, short.equal_length_answer_seconds) == (2, 1 + 20 / 5)
    assert short.answer_speed_up == 4 / 5


def test_speed_is_tokens_after_the_first_over_time_after_the_first():
    class Fixed:
        def __init__(self, *answers):
            self.answers = iter([None, *answers])

        def answer(self, messages, params):
            turns.append(self)
            return next(self.answers)

    turns = []
    slow = Fixed(answer(11, first=50, rest=1, text="a"), answer(21, first=50, rest=5, text="b"))
    fast = Fixed(answer(11, first=50, rest=1, text="a"), answer(21, first=50, rest=1, text="c"))
    prompts = [PromptRecord("", "hi", category=category) for category in "xy"]
    *_, (first, second) = compare({"slow": slow, "fast": fast}, prompts, SamplingParams())
    assert (first.tokens_per_second, second.speed_up, second.equal_texts) == (5, 3, 1)
    assert first.tokens_per_second_by_category == {"x": 10, "y": 4}
    assert turns[2:] == [slow, fast, fast, slow]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--methods", "off,fast"], "'fast'"),
        (["--methods", "off,off"], "twice"),
        (["--methods", "chain:colour=red"], "colour"),
        (["--methods", "chain:draft_tokens=many"], "number"),
        (["--peer", "nameless"], "NAME=URL"),
        (["--peer-body", "{"], "JSON"),
        (["--question-ids", "99"], "99"),
    ],
)
def test_bad_input_gets_one_message(target, arguments, words):
    assert_refused(invoke("bench", target, *arguments), words)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_a_peers_first_token_may_be_a_thoughts(peer, field):
    """Its usage counts the thought's tokens, so their time must count as decoding."""
    peer.chunks = [CHUNKS[0], *[{"choices": [{"delta": {field: "hm "}}]}] * 5, *CHUNKS[1:]]
    with (
        closing(clients.PeerClient(peer.url, "served", {}, raw=False)) as client,
        mock.patch.object(clients, "perf_counter", side_effect=range(99)),  # A second a chunk.
    ):
        timed = client.answer(PromptRecord("", "Hi"), SamplingParams())
    assert (timed.stats.prefill_seconds, timed.stats.decode_seconds) == (2, 6)
    assert (timed.text, timed.tokens) == ("one two", 7)


def test_a_peer_that_fails_is_named(target, peer):
    command = ["bench", target, "--methods", "", "--peer", f"other={peer.url}/v1"]
    peer.chunks = CHUNKS[:-1]
    assert_refused(invoke(*command), peer.url, "no usage")
    peer.stop()
    assert_refused(invoke(*command), peer.url)


def test_a_benchmark_that_is_cut_short_reports_the_finished_prompts(target, peer):
    peer.good_replies = 3  # The warm-up, and two prompts.
    done = invoke("bench", target, "--methods", "", "--peer", f"other={peer.url}", "--json")
    assert (done.returncode, json.loads(done.stdout)["prompts"]) == (2, 2)


def test_a_model_without_a_template_runs_raw(copy, peer):
    edit_json(copy / "tokenizer_config.json", chat_template=None)
    command = ["bench", copy, "--max-tokens", 4, "--peer", f"other={peer.url}"]
    assert_refused(invoke(*command), "line 1", "--raw")
    assert not peer.bodies
    assert invoke(*command, "--raw").returncode == 0
    assert peer.bodies[-1]["prompt"].startswith("Summarise")
