"""A grammar that crashes, hangs or swells touches no other request, and fails under every method.

These run on the model with tag tokens, whose grammars for tools name token ids.
"""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest
from support import modern as modern_model
from support.checkpoints import ids
from support.clock import simulated_timings
from support.engines import (
    engine_of,
    essence,
    eventually,
    holds_no_pages,
    lockstep_llm,
    matcher_of,
    outcomes_of,
    scripted_llm,
)
from support.grammars import cpu_limits, grammar_processes, hung_processes, is_alive, no_limits
from support.schemas import (
    CHAINED_REFERENCES,
    ENDLESS_REGEX,
    MANY_STATES_REGEX,
    SLOW_NUMBER,
    TOOLS,
    tool,
)

from foredraft import LLM, ForedraftError, SamplingParams, Speculation
from foredraft._backends.placement import Placement
from foredraft._core.limits import CPU_LIMITS
from foredraft._core.records import Draft, allows
from foredraft._text.chat.renderer import ReplyContext
from foredraft._text.chat.tools import ToolSet
from foredraft._text.grammar import pool

ASK = [{"role": "user", "content": "Count."}]
BRIEF = SamplingParams(max_tokens=8, seed=0, ignore_eos=True)
# Its first three masks are quick, and the fourth never comes.
HANGS_LATER = SamplingParams(regex=f"[bc]-[bc]-[bc]{ENDLESS_REGEX}", seed=0)


@pytest.fixture(scope="module")
def llm(modern):
    with LLM(modern, speculation="off") as opened:
        yield opened


def test_a_tool_that_overflows_the_stack_is_refused(llm):
    with pytest.raises(ValueError, match="nested too deeply"):
        llm.chat(ASK, tools=[tool(CHAINED_REFERENCES)])
    [answer] = llm.chat(ASK, SamplingParams(seed=0), tools=TOOLS, tool_choice=TOOLS[1])
    assert answer.token_ids[0] == modern_model.ID_OF["<tool_call>"]
    assert answer.finish_reason == "tool_calls"


def test_a_slow_tool_is_loosened_and_a_strict_one_is_refused_and_remembered(llm):
    params = SamplingParams(max_tokens=40, seed=0)
    with cpu_limits(0.1, 0.2):
        [answer] = llm.chat(ASK, params, tools=[tool(SLOW_NUMBER)], tool_choice="required")
        assert answer.tool_calls[0].arguments.startswith('{"n": ')
        with pytest.raises(ValueError, match=r"over 0\.2 seconds"):
            llm.chat(ASK, tools=[tool(SLOW_NUMBER, strict=True)])
    with (
        mock.patch.object(pool.GrammarPool, "acquire", side_effect=AssertionError),
        pytest.raises(ValueError, match=r"over 0\.2 seconds"),
    ):
        llm.chat(ASK, tools=[tool(SLOW_NUMBER, strict=True)])


def test_compiling_holds_up_no_other_request_and_stops_when_abandoned(llm):
    abandoned, tool_set = threading.Event(), ToolSet.of([tool(SLOW_NUMBER, "other")], "auto")
    context = ReplyContext(tool_set=tool_set)
    with no_limits(), ThreadPoolExecutor(4) as threads, ExitStack() as leaving:
        leaving.callback(abandoned.set)
        make = llm._service.inputs.make
        slow = [threads.submit(make, [5], SamplingParams(), context, abandoned) for _ in range(4)]
        hung = hung_processes(llm._service, 4)
        assert len(llm.chat(ASK, BRIEF)[0].token_ids) == 8
        assert llm.chat(ASK, SamplingParams(regex="yes|no"))[0].text in ("yes", "no")
        assert all(map(is_alive, hung))
    assert all("abandoned" in str(each.exception()) for each in slow)
    eventually(lambda: not any(map(is_alive, hung)))


@pytest.mark.parametrize("scarce", ["pages", "places in the batch"])
def test_a_mask_that_hangs_holds_up_no_other_request_and_stops_when_cancelled(target, scarce):
    tokens, prompt, count = (256, [5] * 200, 1) if scarce == "pages" else (8192, [5], 2)
    with (
        no_limits(),
        mock.patch.object(Placement, "limits", CPU_LIMITS._replace(sequences=2)),
        LLM(target, kv_cache_tokens=tokens) as llm,
    ):
        streams = [llm.stream(prompt, HANGS_LATER) for _ in range(count)]
        for stream in streams:
            next(stream)
        hung = hung_processes(llm._service, count)
        assert len(llm.generate([[6] * 200], BRIEF)[0].token_ids) == 8
        assert engine_of(llm).scheduler.preemptions == 1
        assert all(map(is_alive, hung))
        for stream in streams:
            stream.close()
        eventually(lambda: not any(map(is_alive, hung)))
        eventually(lambda: holds_no_pages(engine_of(llm)))


@pytest.mark.usefixtures("simulated_clock")
def test_a_mask_that_hangs_fails_at_the_same_token_under_every_method(target, draft):
    outcomes = []
    for method in ("off", "auto", "ssd"):
        with cpu_limits(0.1, 0.2), lockstep_llm(target, draft=draft, speculation=method) as llm:
            outcomes += outcomes_of(llm, [llm._service.inputs.make([5], HANGS_LATER)])
    assert outcomes[0] == outcomes[1] == outcomes[2]
    assert len(outcomes[0].token_ids) == 5
    assert "over 0.2 seconds" in outcomes[0].ending


@pytest.mark.usefixtures("simulated_clock")
def test_a_branch_that_is_only_drafted_may_hang(target):
    params = SamplingParams(
        regex=f"[bc]([bc]{{20}}|z{ENDLESS_REGEX})", logit_bias={ids("z")[0]: -99}
    )
    drafted = []

    def into_the_slow_branch(request):
        drafted.append(request.budget)
        return Draft.chain(ids("z"))

    with cpu_limits(0.1, 0.2), scripted_llm(target, into_the_slow_branch) as llm:
        [answer] = llm.generate("x", params)
    with LLM(target, speculation="off") as plain:
        assert essence(answer) == essence(plain.generate("x", params)[0])
    assert len(answer.text) == 21
    assert drafted[1] > 0


def test_drafts_that_fill_the_lexer_do_not_fail_the_request(llm, modern, modern_draft):
    params = SamplingParams(
        regex=MANY_STATES_REGEX, seed=1, temperature=1, min_tokens=80, max_tokens=80
    )
    [expected] = llm.generate("Write.", params)
    speculation = Speculation("tree", draft_tokens=24)
    with (
        simulated_timings(),
        LLM(modern, draft=modern_draft, speculation=speculation) as drafting,
        mock.patch.object(
            pool.GrammarPool, "replace", autospec=True, side_effect=pool.GrammarPool.replace
        ) as replace,
    ):
        [answer] = drafting.generate("Write.", params)
    assert essence(answer) == essence(expected)
    assert len(answer.token_ids) == 80
    assert answer.stats.accepted > 0
    assert replace.called


def test_a_grammar_that_needs_too_much_memory_is_refused(target):
    with no_limits(), LLM(target) as llm:
        llm._service.inputs.replies.grammars._pool._shares[True] = pool._MemoryShare(30 << 20)
        with pytest.raises(ValueError, match="more than 30 MiB"):
            llm.generate("x", SamplingParams(regex=ENDLESS_REGEX))


@pytest.mark.parametrize("victim", ["process", "fork server"])
def test_a_process_that_is_killed_is_replaced(target, victim):
    with LLM(target) as llm, matcher_of(llm, SamplingParams(regex="a[bc][de]f")) as matcher:
        matcher.commit(ids("a"))
        assert allows(matcher.allowed(()), ids("b")[0])
        [process] = grammar_processes(llm._service)
        if victim == "fork server":
            parent = process.parent()
            parent.kill()
            eventually(lambda: not is_alive(parent))
        process.kill()
        matcher.commit(ids("b"))
        assert allows(matcher.allowed(()), ids("d")[0])
        assert allows(matcher.allowed(ids("e")), ids("f")[0])


def test_closing_ends_a_compilation_that_another_thread_waits_for(target):
    with no_limits(), ThreadPoolExecutor(1) as threads:
        with LLM(target) as llm:
            waiting = threads.submit(llm.generate, "x", SamplingParams(json_schema=SLOW_NUMBER))
            hung_processes(llm._service, 1)
        with pytest.raises(ForedraftError, match="closed"):
            waiting.result(60)


def test_a_program_with_a_default_socket_timeout_gets_its_masks(target):
    socket.setdefaulttimeout(30)
    try:
        with LLM(target, speculation="off") as llm:
            assert len(llm.generate("x", SamplingParams(regex="[a-z]{60}"))[0].text) == 60
    finally:
        socket.setdefaulttimeout(None)


def test_a_call_with_thousands_of_grammars_hides_no_other_request(target):
    with no_limits(), LLM(target) as llm:
        service = llm._service
        service.inputs.replies.grammars._pool._shares[False] = pool._MemoryShare(250 << 20)
        requests = service.inputs.make([5], HANGS_LATER).choices(2000)
        service.submit(service.new_sequences(requests, lambda *_: None))
        hung = hung_processes(service, 2)  # The share holds no more.
        assert len(llm.generate("plain", BRIEF)[0].token_ids) == 8
        assert set(grammar_processes(service)) == hung
        assert len(service.inputs.replies.grammars._pool._shares[False].queue) == 4
    eventually(lambda: not any(map(is_alive, hung)))
