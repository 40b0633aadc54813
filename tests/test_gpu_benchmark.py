"""`make test-gpu`, as far as it can run with no GPU."""

import json
import os
import time

import gpu
import gpu_measure
import gpu_models
import psutil
import pytest
from gpu_results import ResultFolder
from gpu_stages import Stage, run_stages


@pytest.fixture
def results(tmp_path):
    folder = ResultFolder(tmp_path / "results")
    folder.clear()
    return folder


def records(results, kind):
    every = map(json.loads, results.records.read_text().splitlines())
    return [record for record in every if record["kind"] == kind]


def statuses(results):
    return {record["name"]: record["status"] for record in records(results, "stage")}


def test_the_command_times_passes_against_the_bandwidth(results):
    options = ["--device=cpu", "--tiny", f"--results={results.path}", "--stages", "reference"]
    assert gpu.main(options) == 0
    assert statuses(results) == {"models": "passed", "reference": "passed"}
    [bandwidth] = records(results, "bandwidth")
    passes = {each["rows"]: each for each in records(results, "pass") if each["model"] == "target"}
    assert list(passes) == [1, 8, 16, 32, 64]
    # The output table, a layer's matrices, three norms, and 33 tokens' keys and values.
    numbers = 256 * (1024 + 5 * 256 + 2 * 128 + 3) + 33 * 2 * 128
    assert passes[1]["bytes"] == 2 * numbers
    speed = 2 * numbers / passes[1]["seconds"]
    assert passes[1]["share_of_measured"] == pytest.approx(speed / bandwidth["measured"])
    assert records(results, "ratio")[0]["ratio"] == passes[16]["seconds"] / passes[1]["seconds"]
    assert [each["model"] for each in records(results, "prefill")] == ["target", "draft"]


def test_the_methods_are_compared_with_plain_decoding(results, tmp_path, simulated_clock):
    gpu_models.main([str(tmp_path), "--noise=0.12", "--tiny"])
    gpu_measure.GpuBenchmark(tmp_path, results, "cpu", tiny=True).compare_methods()
    methods = {each["name"]: each for each in records(results, "method")}
    assert {name: each["tokens"] for name, each in methods.items()} == dict.fromkeys(
        ("off", "tree", "ssd"), 24
    )
    assert methods["tree"]["acceptance_rate"] > 0.5
    assert "answers have off's tokens" in results.text.read_text()


def test_transformers_is_timed_if_it_is_installed(results, tmp_path, monkeypatch):
    benchmark = gpu_measure.GpuBenchmark(tmp_path, results, "cpu", tiny=True)
    gpu_measure.run_stage("transformers", benchmark, results)
    monkeypatch.setattr(gpu_measure, "find_spec", lambda name: None)
    gpu_measure.run_stage("transformers", benchmark, results)
    assert [each["model"] for each in records(results, "pass")] == ["target", "draft"]
    assert len(records(results, "skipped")) == 1


def test_later_stages_run_after_one_that_fails_or_hangs(results):
    # It ignores Ctrl-C, and has a child that would outlive it.
    hang = "trap '' INT; sleep 600 & echo $!; wait"
    stages = [
        Stage("fails", 300, ["sh", "-c", "exit 3"]),
        Stage("hangs", 1, ["sh", "-c", hang]),
        Stage("works", 599, ["sh", "-c", "echo done"]),
    ]
    assert not run_stages(stages, time.monotonic() + 600, results, os.environ)
    assert statuses(results) == {"fails": "failed", "hangs": "cut off", "works": "passed"}
    assert (results.path / "works.log").read_text() == "done\n"
    child = int((results.path / "hangs.log").read_text())
    running = psutil.process_iter(["status"])
    assert child not in [each.pid for each in running if each.info["status"] != "zombie"]


def test_a_stage_may_use_the_time_that_later_ones_do_not_need(results):
    stages = [Stage("slow", 0.01, ["sleep", "0.2"]), Stage("last", 300, ["true"])]
    assert run_stages(stages, time.monotonic() + 600, results, os.environ)


def test_what_is_missing_is_named(results, monkeypatch):
    monkeypatch.setattr(gpu, "find_spec", lambda name: name not in ("triton", "pytest"))
    with pytest.raises(SystemExit, match="lacks triton, pytest, and this command installs nothing"):
        gpu.main([f"--results={results.path}"])
