"""The report's measurements, on engines whose times are made up."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from support.bench import answer, summary

from foredraft import SamplingParams, Stats
from foredraft._bench.concurrency import LoadResult, measure_concurrency
from foredraft._bench.memory import read_memory
from foredraft._bench.passes import ROWS, PassCosts
from foredraft._bench.prefill import measure_prefill, prompt_lengths
from foredraft._bench.ssd import CACHE_SIZES, DRAFT_TOKENS, SsdMeasurement, project


@pytest.fixture
def calls():
    return []


@pytest.fixture
def engines(calls, monkeypatch):
    """Makes engines with given prefill speeds. The rest of any batch takes one second."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("foredraft._bench.concurrency.perf_counter", lambda: clock.now)

    def engine(name, speed):
        def generate(prompts, params):
            params = params if isinstance(params, list) else [params]
            calls.append(SimpleNamespace(name=name, prompts=prompts, params=params))
            stats = Stats(prefill_seconds=sum(map(len, prompts)) / speed, decode_seconds=1)
            clock.now += stats.prefill_seconds + 1
            return [SimpleNamespace(stats=stats, token_ids=[0] * p.max_tokens) for p in params]

        return SimpleNamespace(generate=generate)

    return lambda **speeds: {name: engine(name, speed) for name, speed in speeds.items()}


@pytest.mark.parametrize(
    ("context", "lengths"),
    [(8192, [64, 256, 1024, 4096]), (512, [64, 256, 508]), (24, [20]), (2, [1])],
)
def test_prefill_leaves_room_in_the_context_for_an_answer(context, lengths):
    assert prompt_lengths(context) == lengths


def test_prefill_takes_turns_and_stops_before_a_length_that_would_take_too_long(engines, calls):
    times = measure_prefill(engines(off=128, auto=64), [5, 6, 7], [64, 256, 1024, 4096])
    assert [(each.length, each.seconds) for each in times] == [
        (64, {"off": 0.5, "auto": 1}),
        (256, {"off": 2, "auto": 4}),
        (1024, {"off": 8, "auto": 16}),
    ]
    assert [call.name for call in calls[:4]] == ["off", "auto", "auto", "off"]
    assert [len(call.prompts[0]) for call in calls] == [64] * 6 + [256] * 2 + [1024] * 2


def test_throughput_is_all_tokens_over_all_time_and_latency_is_a_requests(engines):
    baseline = [answer(10, first=1, rest=1, prompt=[1] * 20)]
    levels = measure_concurrency(engines(off=20), {"off": SamplingParams()}, baseline)
    assert {level.requests: level.results["off"] for level in levels} == {
        1: LoadResult(10 / 2, 1, 2),
        2: LoadResult(20 / 3, 2, 3),
        4: LoadResult(40 / 5, 4, 5),
        8: LoadResult(80 / 9, 8, 9),
    }


def test_every_engine_and_level_gets_the_same_mix_of_requests_in_turns(engines, calls):
    lengths = {900: 99, 30: 5, 300: 99, 10: 99, 20: 99}  # Each prompt's, and its answer's.
    baseline = [answer(n, first=1, rest=1, prompt=range(size)) for size, n in lengths.items()]
    params = {"off": SamplingParams(temperature=0), "hot": SamplingParams(temperature=1)}
    measure_concurrency(engines(off=1, hot=1), params, baseline)
    assert [call.name for call in calls[:4]] == ["off", "hot", "hot", "off"]
    for name in params:
        own = [call for call in calls if call.name == name]
        assert [len(call.prompts) for call in own] == [1, 1, 1, 1, 2, 2, 4, 8]
        prompts = [prompt for call in own for prompt in call.prompts]
        settings = [each for call in own for each in call.params]
        assert list(map(len, prompts)) == [10, 20, 30, 128] * 5
        assert (prompts[3][0], prompts[3][-1]) == (0, 299)
        assert [each.max_tokens for each in settings] == [32, 32, 5, 32] * 5
        expected = {(params[name].temperature, True)}
        assert {(each.temperature, each.ignore_eos) for each in settings} == expected


def test_a_child_process_is_counted_apart():
    script = "held = b'x' * 200_000_000; print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    before = read_memory("before")
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as child:
        child.stdout.readline()
        after = read_memory("after")
        child.communicate(b"\n")
    assert after.children - before.children > 150_000_000 > after.process - before.process


def test_every_pass_that_the_projection_needs_is_timed():
    assert {1, DRAFT_TOKENS + 1, *CACHE_SIZES} <= set(ROWS)


@pytest.mark.parametrize(("wide_step", "hit_seconds"), [(0.01, 0.125), (0.06, 0.25)])
def test_the_projection_is_theorem_7_against_the_measured_baseline(wide_step, hit_seconds):
    # The target has no one-row pass here, so that cannot serve as a second baseline.
    passes = PassCosts({5: 0.125}, {1: 0.01, 5: 0.01, 8: wide_step})
    plain = summary("off", answer(101, first=1, rest=19))
    ssd = summary("ssd", answer(31, first=2, rest=9), baseline=plain)
    projection = project(SsdMeasurement(8, 100, 0.8, 3.0, []), passes, ssd, plain)
    speed = 3 / (0.8 * hit_seconds + 0.2 * (0.125 + 4 * 0.01))
    assert projection.tokens_per_second == pytest.approx(speed)
    assert projection.answer_speed_up == pytest.approx(20 / (2 + 100 / speed))
