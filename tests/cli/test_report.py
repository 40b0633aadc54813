"""foredraft bench --report"""

import base64
import json
import shlex
from dataclasses import replace
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler
from unittest import mock
from xml.etree import ElementTree

import pytest
from support.bench import answer, method, summary
from support.commands import assert_refused, draft_worker, http_server, invoke, served_in_thread
from support.heads import HEADS, Eagle3, make_head, make_target

from foredraft._bench import measurements, report
from foredraft._bench.advice import advise
from foredraft._bench.concurrency import LoadLevel, LoadResult
from foredraft._bench.memory import MemoryReading
from foredraft._bench.prefill import PrefillTimes
from foredraft._cli.bench_report import _serving_flags

SECTIONS = [
    *("Advice", "Whole answers", "Prefill", "Concurrency", "Memory", "Drafting"),
    *("Machine and settings", "Prompts and answers"),
]
HOSTILE = '</pre><script>alert("$\\frac$")</script><img src=x> {{ 7 * 7 }} 日本'


class Page(HTMLParser):
    """`texts` has the text that follows each kind of tag, and `words` all of it in order."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.texts, self.charts, self._all = [], [], {}, {}, []
        self.feed(html)
        self.words = " ".join("".join(self._all).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self._all.append(" " * (tag in ("td", "th")))
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "img":
            svg = ElementTree.fromstring(base64.b64decode(self.links[-1].partition(",")[2]))
            self.charts[dict(attributes)["alt"]] = "".join(svg.itertext())

    def handle_data(self, data):
        self._all.append(data)
        if self.tags and data.strip():
            self.texts.setdefault(self.tags[-1], []).append(data)


def run_report(folder, *arguments):
    """Returns the page, which also has the `data` that it was rendered from."""
    with mock.patch.object(report, "render", wraps=report.render) as render:
        done = invoke("bench", *arguments, "--report", folder / "report.html")
    assert done.returncode == 0, done.stderr
    page = Page((folder / "report.html").read_text(encoding="utf-8"))
    [page.data] = render.call_args.args
    return page


@pytest.fixture
def one_cache_size(monkeypatch):
    monkeypatch.setattr("foredraft._bench.ssd.CACHE_SIZES", [4])  # Each size starts a worker.


@pytest.fixture(scope="module")
def page(target, draft, tmp_path_factory):
    """The baseline has its own temperature, so the advice does not depend on any timing."""
    folder = tmp_path_factory.mktemp("report")
    records = [{"prompt": HOSTILE, "category": "<b>$\\frac$\0", "question_id": "<i>"}, "plain"]
    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    return run_report(
        folder,
        *(target, "--draft", draft, "--prompts", folder / "prompts.jsonl", "--max-tokens", 40),
        *("--methods", "off:temperature=0,chain:draft_tokens=2"),
    )


def made_up(page, summaries, **results):
    """Renders the page again with other results. Names that start with "peer" are peers'."""
    comparison, measured = page.data.comparison, page.data.measured
    methods = {each.name: method() for each in summaries if not each.name.startswith("peer")}
    even = LoadResult(10, 1, 2)
    defaults = {
        "advice": advise(summaries, methods),
        "prefill": [PrefillTimes(64, dict.fromkeys(methods, 1))],
        "concurrency": [LoadLevel(2, dict.fromkeys(methods, even))],
    }
    data = replace(
        page.data,
        comparison=replace(
            comparison, methods=methods, summaries=summaries, prompts=comparison.prompts[:1]
        ),
        measured=replace(measured, **defaults | results),
    )
    return Page(report.render(data))


def test_the_page_has_its_sections_and_needs_no_other_file(page):
    assert page.texts["h2"] == SECTIONS
    assert len(page.charts) == 6
    assert all(link.startswith("data:image/svg+xml;base64,") for link in page.links)


def test_a_draft_model_alone_does_not_ask_for_ssd(page):
    assert page.data.measured.ssd is None
    assert not {"SSD", "Hits", "Projection:"} & set(page.words.split())


def test_the_page_opens_with_a_command_for_a_comparable_method(page, target, draft):
    command = page.words.partition(" Advice ")[2].partition(" With ")[0]
    assert shlex.split(command) == [
        *("foredraft", "serve", str(target), "--draft", str(draft)),
        *("--speculation", "chain", "--draft-tokens", "2"),
    ]


def test_the_advice_gives_the_gain_over_a_baseline_that_is_named_once(page):
    plain = summary("off", answer(101, first=1, rest=9))
    auto = summary("auto", answer(101, first=2, rest=3), baseline=plain)
    words = made_up(page, [plain, auto]).words
    assert (
        "With auto, a whole answer took 5.00 s against the baseline's 10.00 s: 2.00\u00d7 as fast, "
        "and faster on 1 of 1 prompt. Its first token came after 2.00 s, and the baseline's after "
        "1.00 s. No other method was faster. The baseline is off,"
    ) in words
    assert words.count("The baseline is") == 1


def test_the_advice_says_when_the_baseline_is_best(page):
    plain = summary("off", answer(11, first=1, rest=1))
    auto = summary("auto", answer(11, first=2, rest=0.5), baseline=plain)
    words = made_up(page, [plain, auto]).words
    assert "With off, a whole answer took 2.00 s. No other method was faster." in words


def test_the_advice_does_not_call_auto_the_fastest_when_it_only_ties(page):
    plain = summary("off", answer(11, first=1, rest=9))
    auto = summary("auto", answer(11, first=1, rest=9.1), baseline=plain)
    words = made_up(page, [plain, auto]).words
    assert "That is within 3% of the fastest method, off," in words


def test_the_advice_says_where_its_method_lost(page):
    plain = summary("off", answer(101, first=1, rest=9))
    auto = summary("auto", answer(51, first=2, rest=1.5), baseline=plain)
    peer = summary("peer", answer(101, first=1, rest=1), baseline=plain)
    words = made_up(
        page,
        [plain, auto, peer],
        prefill=[PrefillTimes(1024, {"off": 10, "auto": 18})],
        concurrency=[LoadLevel(8, {"off": LoadResult(50, 1, 2), "auto": LoadResult(40, 3, 4)})],
    ).words
    advice, _, rest = words.partition("Whole answers")
    assert "Its text differed from the baseline's on 1 of 1 prompt" in advice
    assert "On one of 1,024 tokens, its first token came 8.00 s later" in advice
    assert "With 8 at once, the baseline gave more tokens a second" in advice
    assert "The peer peer was faster still, at 2.00 s" in advice
    assert "off 1,024 10.00 s 102 auto 1,024 18.00 s 57" in rest
    assert "off 8 50.0 1.00\u00d7 1.00 s 2.00 s auto 8 40.0 0.80\u00d7 3.00 s 4.00 s" in rest


def test_prompts_answers_and_names_stay_text(page):
    plain = summary("off", answer(11, first=1, rest=9))
    named = summary(HOSTILE, answer(11, first=1, rest=1, text=f"{HOSTILE}!"), baseline=plain)
    renamed = made_up(page, [plain, named], subject=HOSTILE)
    assert not {"script", "b", "i"} & {*page.tags, *renamed.tags}
    assert HOSTILE in page.texts["pre"]
    assert f"{HOSTILE}!" in renamed.texts["pre"]
    assert HOSTILE in renamed.texts["strong"]
    assert "<b>$\\frac$" in page.charts["The speed-up of a whole answer by task"]


def test_the_baseline_and_the_recommended_method_are_measured(page):
    measured, names = page.data.measured, ["off:temperature=0", "chain:draft_tokens=2"]
    assert [each.length for each in measured.prefill] == [64, 256, 1020]
    assert [each.requests for each in measured.concurrency] == [1, 2, 4, 8]
    assert list(measured.prefill[0].seconds) == list(measured.concurrency[0].results) == names


def test_memory_has_shared_weights_once_and_the_recommended_methods_budget(page, target, draft):
    memory = page.data.measured.memory
    both = "off:temperature=0, chain:draft_tokens=2"
    assert f"Target: {target} on cpu (native), as stored {both} " in page.words
    assert f"Draft: {draft} on cpu (native), int8 chain:draft_tokens=2 " in page.words
    assert memory.readings[0].moment == "With chain:draft_tokens=2 loaded"
    assert f"holds {memory.budget.cache_tokens:,} tokens, and a sequence up to 1,024" in page.words
    assert {"KV cache", "grammars"} <= set(page.texts["td"])


def test_a_workers_memory_is_shown_apart(page):
    readings = [MemoryReading("At last", 700_000_000, 200_000_000)]
    memory = replace(page.data.measured.memory, readings=readings)
    words = made_up(page, [summary("off", answer(2, first=1, rest=1))], memory=memory).words
    assert "Process Child processes At last 700 MB 200 MB" in words


@pytest.mark.parametrize("methods", ["off,ssd", "off,auto:draft_threads=1"])
def test_ssd_is_shown_if_a_method_ran_it(target, draft, tmp_path, one_cache_size, methods):
    page = run_report(tmp_path, target, "--draft", draft, "--methods", methods, "--max-tokens", 40)
    assert page.texts["h2"] == [*SECTIONS[:-2], "SSD", *SECTIONS[-2:]]
    assert "This is a projection, and not a measurement." in page.texts["strong"]
    assert "verify" in page.charts["The verifier's and the drafter's work over a few rounds"]
    [projection] = page.data.measured.ssd.projections
    baseline_seconds = page.data.comparison.baseline.answer_seconds
    assert projection.answer_speed_up == baseline_seconds / projection.answer_seconds


def test_the_projection_gives_the_target_the_workers_cores(
    target, draft, tmp_path, one_cache_size, monkeypatch
):
    monkeypatch.setattr("foredraft._system.machine.usable_cores", lambda: 2)
    timed = mock.Mock(wraps=measurements.measure_passes)
    monkeypatch.setattr(measurements, "measure_passes", timed)
    run_report(tmp_path, target, "--draft", draft, "--methods", "ssd", "--max-tokens", 40)
    assert [call.args[0].threads for call in timed.call_args_list] == [1, 2]


def test_a_remote_worker_has_hit_rates_but_no_projection(target, draft, tmp_path, one_cache_size):
    with draft_worker(draft) as worker:
        methods = f"off,ssd:draft={worker.address}"
        page = run_report(tmp_path, target, "--methods", methods, "--max-tokens", 40)
    assert "Hit rate by cache size" in page.texts["h3"]
    assert "This is a projection" not in page.words


def test_a_heads_weights_are_listed(tmp_path):
    head = next(each for each in HEADS.values() if isinstance(each, Eagle3))
    target = make_target(tmp_path / "target", head.target)
    folder = make_head(tmp_path / "head", head, target)
    options = "--draft", folder, "--methods", "tree", "--question-ids", 2, "--max-tokens", 8
    page = run_report(tmp_path, target, *options, "--raw")
    assert f"Draft: {folder} on cpu" in page.words


def test_a_small_context_and_answers_of_one_token_are_enough(target, tmp_path):
    (tmp_path / "prompts").write_text("Hi")
    options = "--prompts", tmp_path / "prompts", "--raw", "--max-context", 24, "--max-tokens", 1
    page = run_report(tmp_path, target, *options)
    assert [each.length for each in page.data.measured.prefill] == [20]
    assert page.data.measured.advice.candidates == 2
    assert "No drafted token was accepted." in page.words


def test_the_report_neither_uses_the_prefix_cache_nor_overwrites_the_trace(target, tmp_path):
    methods, trace = f"off:trace={tmp_path / 'trace.json'}", tmp_path / "trace.json"
    options = "--prefix-cache-tokens", 512, "--question-ids", 2, "--max-tokens", 1
    page = run_report(tmp_path, target, "--methods", methods, *options)
    assert page.data.measured.memory.budget.prefix_cache_tokens == 0
    assert page.data.serve_command[3:] == ["--prefix-cache-tokens", "512", "--speculation", "off"]
    passes = [event for event in json.loads(trace.read_text()) if event["ph"] == "X"]
    assert 0 < len(passes) < 20  # The report's own requests take more passes than this.


def test_the_page_says_when_there_is_nothing_to_recommend(target, tmp_path):
    page = run_report(tmp_path, target, "--methods", "off:temperature=1", "--max-tokens", 2)
    assert "no method to recommend" in page.words
    assert "foredraft serve" not in page.words


def test_the_command_leaves_out_a_draft_model_that_its_method_would_not_use():
    options = {"draft": "small", "draft_threads": 1, "method": "lookup", "draft_tokens": 4}
    assert _serving_flags(options) == ["--speculation", "lookup", "--draft-tokens", "4"]


def test_a_report_that_could_not_be_written_is_refused_before_the_benchmark(target, tmp_path):
    assert_refused(
        invoke("bench", target, "--report", tmp_path / "absent" / "r.html"), "cannot write"
    )
    assert_refused(invoke("bench", target, "--report", tmp_path), "not a file")
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("Hi")
    done = invoke("bench", target, "--prompts", prompts, "--report", prompts)
    assert_refused(done, "would overwrite the prompts")
    with http_server(BaseHTTPRequestHandler) as peer:
        peer_alone = "--methods", "", "--peer", f"a={peer.url}"
        done = invoke("bench", target, *peer_alone, "--report", tmp_path / "r.html")
    assert_refused(done, "at least one method")


def test_the_page_describes_every_method_and_holds_no_password(target, draft, tmp_path):
    methods = f"off,chain:quantize=int8:draft={draft}"
    with served_in_thread(target) as server:
        peer = "own=" + server.url.replace("://", "://me:hunter2@")
        page = run_report(tmp_path, target, "--methods", methods, "--peer", peer, "--max-tokens", 2)
    assert {
        f"Target: {target} on cpu (native), as stored",
        f"Target: {target} on cpu (native), int8",
        f"Draft: {draft} on cpu (native), int8",
    } <= set(page.texts["td"])
    assert f"own={server.url}" in page.words
    assert "hunter2" not in (tmp_path / "report.html").read_text()
