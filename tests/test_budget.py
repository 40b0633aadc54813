"""The memory budget: what it counts, what gives way, and that an engine keeps to it."""

import logging
import re
from dataclasses import replace

import msgspec
import pytest
from support.commands import draft_worker
from support.engines import draft_model_of, engine_of, lockstep_llm

from foredraft import LLM, ForedraftError
from foredraft._backends.backend import Placement
from foredraft._backends.footprint import Footprint, GroupBytes
from foredraft._core.cache_groups import TOKENS_PER_STATE
from foredraft._drafters.sources.lookup import INDEX_POOL
from foredraft._drafters.ssd.listener import Listener
from foredraft._runtime import resources
from foredraft._runtime.budget import MemoryBudget, Workload, plan_memory
from foredraft._runtime.worker import build_worker
from foredraft._system import machine

MB, GB = 10**6, 10**9
# The shapes of Llama 3.1 8B and Llama 3.2 1B.
LLAMA = Footprint("8B", 16 * GB, 131_072, working_bytes=92 * MB, bytes_per_row=873_000)
SMALL = Footprint("1B", 1300 * MB, 32_768, working_bytes=50 * MB, bytes_per_row=710_000)
# The caches of Mistral 7B, Gemma 3 4B and Qwen3.5-35B-A3B.
GROUPED = [
    replace(LLAMA, bytes_per_token=0, group_bytes=GroupBytes(4096, 131_072)),
    replace(LLAMA, bytes_per_token=20_480, group_bytes=GroupBytes(1024, 118_784)),
    replace(LLAMA, bytes_per_token=20_480, group_bytes=GroupBytes(state=66 * MB, log_row=2 * MB)),
]
WORKLOAD = Workload([LLAMA], 128_256, 131_072, uses_lookup=True)


@pytest.fixture
def set_free(monkeypatch):
    """Sets the free bytes of the host and of a GPU, beside 200 MB that are resident."""
    monkeypatch.setattr(machine, "resident_memory", lambda: 200 * MB)
    monkeypatch.setattr(INDEX_POOL, "capacity", INDEX_POOL.capacity)

    def set_free(host, gpu=0):
        monkeypatch.setattr(machine, "available_memory", lambda: host)
        monkeypatch.setattr(resources, "free_memory", {"cpu": host, "cuda:0": gpu}.__getitem__)

    return set_free


@pytest.mark.parametrize("spare", [2 * GB, 8 * GB, 17 * GB, 200 * GB])
def test_a_long_context_leaves_headroom_and_few_idle_pages(set_free, spare):
    set_free(LLAMA.weight_bytes + spare)
    budget = plan_memory(WORKLOAD)
    assert budget.limit == 200 * MB + LLAMA.weight_bytes + spare
    assert budget.limit - budget.total >= spare // 10
    assert budget.parts["KV cache"] == budget.cache_tokens * LLAMA.bytes_per_token > 0.3 * spare
    assert spare / 9 < budget.prefix_cache_tokens * LLAMA.bytes_per_token <= spare / 4
    assert budget.parts["passes"] >= budget.logit_rows * LLAMA.bytes_per_row
    assert budget.parts["lookup"] >= budget.lookup_tokens * 426 > 0
    assert budget.parts["grammars"] > budget.grammar_bytes
    assert budget.parts["requests"] == budget.request_bytes


@pytest.mark.parametrize("model", GROUPED)
@pytest.mark.parametrize("spare", [3 * GB, 17 * GB, 200 * GB])
def test_windows_and_states_are_counted_in_use_and_when_idle(set_free, model, spare):
    set_free(model.weight_bytes + spare)
    budget, sizes = plan_memory(replace(WORKLOAD, models=[model])), model.group_bytes
    assert budget.limit - budget.total >= spare // 10
    assert budget.parts["KV cache"] == model.cache_bytes(budget.cache_tokens) > 0.1 * spare
    assert 4096 <= budget.cache_tokens <= 64 * WORKLOAD.context
    per_token = model.bytes_per_token + sizes.window_token + sizes.state / TOKENS_PER_STATE
    assert spare / 12 < budget.prefix_cache_tokens * per_token <= spare / 4


def test_a_windowed_model_keeps_a_context_that_full_attention_could_not(set_free):
    set_free(LLAMA.weight_bytes + 12 * GB)
    windowed = plan_memory(replace(WORKLOAD, models=[GROUPED[1]]))
    assert plan_memory(WORKLOAD).cache_tokens < WORKLOAD.context <= windowed.cache_tokens


def test_the_reserves_grow_from_their_floors_to_their_ceilings(set_free):
    def reserves(spare):
        set_free(LLAMA.weight_bytes + spare)
        budget = plan_memory(WORKLOAD)
        return budget.logit_rows, budget.grammar_bytes >> 20, budget.request_bytes >> 20

    floors, ceilings = reserves(900 * MB), reserves(100 * GB)
    assert (floors, ceilings) == ((72, 96, 64), (1024, 1536, 512))
    assert all(a < b < c for a, b, c in zip(floors, reserves(6 * GB), ceilings, strict=True))


@pytest.mark.parametrize(
    ("spare", "options", "tokens"),
    [
        ((128 << 20) + 256 * LLAMA.bytes_per_token, {}, 256),
        ((128 << 20) + 65_536 * LLAMA.bytes_per_token, {"kv_cache_tokens": 65_536}, 65_536),
        ((128 << 20) + 131_072 * LLAMA.bytes_per_token, {"keeps_context": True}, 131_072),
    ],
)
def test_what_barely_fits_runs_with_a_warning(set_free, caplog, spare, options, tokens):
    set_free(LLAMA.weight_bytes + spare)
    budget = plan_memory(WORKLOAD, **options)
    assert tokens <= budget.cache_tokens < 1.2 * tokens
    assert (budget.logit_rows, budget.grammar_bytes) == (72, 96 << 20)
    budget.log()
    assert "Memory may run out" in caplog.text


def test_what_does_not_fit_is_refused(set_free):
    set_free(LLAMA.weight_bytes + GB)
    with pytest.raises(ForedraftError, match="lower kv_cache_tokens"):
        plan_memory(WORKLOAD, 8192)


def test_a_gpu_holds_the_logits_and_the_host_the_other_reserves(set_free):
    workload = replace(WORKLOAD, models=[replace(LLAMA, device="cuda:0")])
    set_free(host=300 * MB, gpu=80 * GB)
    on_a_small_host = plan_memory(workload)
    assert (on_a_small_host.logit_rows, on_a_small_host.request_bytes) == (1024, 64 << 20)
    assert on_a_small_host.prefix_cache_tokens == on_a_small_host.cache_tokens > 131_072
    set_free(host=64 * GB, gpu=17 * GB)
    on_a_small_gpu = plan_memory(workload)
    assert (on_a_small_gpu.logit_rows, on_a_small_gpu.request_bytes) == (72, 512 << 20)
    assert on_a_small_gpu.total < LLAMA.weight_bytes / 4


def test_a_local_worker_is_counted_as_a_second_process(set_free):
    set_free(200 * GB)
    workload = replace(WORKLOAD, drafts=[SMALL])
    alone = plan_memory(workload, 8192).parts
    both = plan_memory(replace(workload, worker_tokens=1000), 8192).parts
    assert both["weights"] == LLAMA.weight_bytes + SMALL.weight_bytes
    assert both["KV cache"] - alone["KV cache"] == 1000 * SMALL.bytes_per_token
    assert (both["grammars"], both["lookup"]) == (2 * alone["grammars"], 2 * alone["lookup"])
    assert both["other"] > alone["other"] + 100 * MB


def test_the_modern_model_keeps_most_of_its_context_in_900_megabytes(modern, set_free, caplog):
    caplog.set_level(logging.DEBUG, "foredraft")
    set_free(900 * MB)
    with LLM(modern) as llm:
        budget, pool = llm._service.budget, engine_of(llm).pools.pages
    [(total, limit)] = re.findall(r"Memory budget: (\d+) MB of (\d+) MB", caplog.text)
    assert 200 < int(total) == -(-budget.total // MB) < int(limit) - 80
    assert budget.cache_tokens >= 100_000
    assert pool._max_idle / pool.page_count * budget.parts["KV cache"] < 900 * MB / 8
    assert 65 < budget.logit_rows < 100
    assert budget.parts["passes"] > budget.logit_rows * 150_000 * 4
    assert INDEX_POOL.capacity == budget.lookup_tokens


def test_the_draft_model_gets_the_budgets_rows(target, draft, set_free):
    set_free(100 * MB)
    with LLM(target, draft=draft, speculation="tree") as llm:
        assert draft_model_of(llm).logit_rows == llm._service.budget.logit_rows == 72


def test_a_local_worker_keeps_to_its_engines_budget(target, draft, set_free):
    set_free(100 * MB)
    with lockstep_llm(target, draft=draft, speculation="ssd") as llm:
        budget = llm._service.budget
    sent = msgspec.json.decode(msgspec.json.encode(budget), type=MemoryBudget)
    set_free(100 * GB)
    INDEX_POOL.capacity = 0
    with Listener("tcp://127.0.0.1:0", keys=None) as listener:
        server, own = build_worker(listener, str(draft), Placement(), 1, 4096, 0, sent)
    assert (own.grammar_bytes, server.model.logit_rows) == (96 << 20, 72)
    assert INDEX_POOL.capacity == budget.lookup_tokens > 0


def test_a_worker_logs_its_budget_after_its_address(draft):
    with draft_worker(draft) as worker:
        assert re.match(r"Memory budget: \d+ MB", worker.stderr.readline())
        assert re.match(
            r"Ready: int8 weights on cpu \(native.*1 thread\)", worker.stderr.readline()
        )


def test_what_a_worker_logs_as_it_loads_follows_its_address(draft, tmp_path):
    (tmp_path / "file").touch()
    with draft_worker(draft, "--weight-cache", tmp_path / "file" / "weights") as worker:
        assert "Not using the weight cache" in worker.stderr.readline()
