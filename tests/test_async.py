import asyncio
import gc
import inspect
import subprocess
import sys
import threading
from contextlib import aclosing

import pytest
from support.checkpoints import ids, reciting_checkpoint
from support.dialects import write_agent
from support.engines import engine_of, essence, eventually, holds_no_pages

from foredraft import LLM, AsyncLLM, ForedraftError, SamplingParams
from foredraft._api import async_llm
from foredraft._runtime.service import Service

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    folder = tmp_path_factory.mktemp("endless")
    return reciting_checkpoint(folder, ids("zz"), max_position_embeddings=10**6)


class SteppedEngine:
    """Holds the engine before each pass until the test allows it, and notes each pass's size."""

    def __init__(self, llm):
        self.engine = engine_of(llm._llm.result())
        self.passes, self.is_free = [], False
        self._arrived, self._allowed = threading.Semaphore(0), threading.Semaphore(0)
        run = self.engine.model.run

        def held(segments):
            self.passes.append(len(segments))
            if not self.is_free:
                self._arrived.release()
                assert self._allowed.acquire(timeout=60)
            return run(segments)

        self.engine.model.run = held

    async def next_pass(self):
        assert await asyncio.to_thread(self._arrived.acquire, timeout=60)

    def allow(self, *, all_others=False):
        self.is_free = all_others
        self._allowed.release()


def test_it_has_the_options_and_methods_of_llm():
    names = {name for name in vars(LLM) if not name.startswith("_")}
    assert names == {name for name in vars(AsyncLLM) if not name.startswith("_")}
    for name in [*names - {"max_context"}, "__init__"]:
        ours, theirs = (inspect.signature(getattr(kind, name)) for kind in (AsyncLLM, LLM))
        assert ours.parameters == theirs.parameters
    with pytest.raises(TypeError, match="quantise"):
        AsyncLLM("model", quantise="int8")


@pytest.mark.parametrize("method", ["off", "auto", "ssd"])
def test_its_answers_are_those_of_llm(target, draft, method):
    params = SamplingParams(temperature=1, seed=3, max_tokens=24, ignore_eos=True, logprobs=1)
    with LLM(target, speculation="off") as llm:
        expected = [*llm.generate(["a", [5, 6]], params), *llm.chat(HELLO, params)]
        tokens = llm.tokenize("Hello")

    async def main():
        async with AsyncLLM(target, draft=draft, speculation=method) as llm:
            whole = [*await llm.generate(["a", [5, 6]], params), *await llm.chat(HELLO, params)]
            assert list(map(essence, whole)) == list(map(essence, expected))
            streams = llm.stream("a", params), llm.stream_chat(HELLO, params)
            for stream, answer in zip(streams, expected[::2], strict=True):
                pieces = [piece async for piece in stream]
                assert "".join(piece.text for piece in pieces) == answer.text
                assert essence(pieces[-1].completion) == essence(answer)
            assert await llm.tokenize("Hello") == tokens
            assert await llm.detokenize(tokens[1:]) == "Hello"
            assert llm.max_context == 1024

    asyncio.run(main())


def test_the_keywords_of_chat_are_passed_on(tmp_path):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    keywords = {"tools": tools, "tool_choice": "required", "reasoning_effort": "none"}
    model, params = write_agent(tmp_path), SamplingParams(max_tokens=60)
    with LLM(model) as llm:
        [expected], [plain] = llm.chat(HELLO, params, **keywords), llm.chat(HELLO, params)
    assert expected.token_ids != plain.token_ids

    async def main():
        async with AsyncLLM(model) as llm:
            *_, last = [piece async for piece in llm.stream_chat(HELLO, params, **keywords)]
            return [*await llm.chat(HELLO, params, **keywords), last.completion]

    assert list(map(essence, asyncio.run(main()))) == [essence(expected)] * 2


def test_64_tasks_share_passes(target):
    params = SamplingParams(max_tokens=40, ignore_eos=True)
    prompts = [str(number) for number in range(64)]
    with LLM(target, speculation="off") as llm:
        expected = llm.generate(prompts, params)

    async def main():
        async with AsyncLLM(target, speculation="off") as llm:
            stepped, service = SteppedEngine(llm), llm._llm.result()._service
            submitted, submit = [], service.submit
            service.submit = lambda sequences: (submit(sequences), submitted.append(1))
            answers = asyncio.gather(*(llm.generate(prompt, params) for prompt in prompts))
            await asyncio.to_thread(eventually, lambda: len(submitted) == 64)
            stepped.allow(all_others=True)
            return [answer for [answer] in await answers], stepped.passes

    answers, passes = asyncio.run(main())
    assert list(map(essence, answers)) == list(map(essence, expected))
    assert max(passes) == 64
    assert len(passes) < 50  # One at a time, they would take 2,560.


async def wait_for_answer(llm, kept):
    await llm.generate("z")


async def wait_for_pieces(llm, kept):
    async for _ in llm.stream("z"):
        pass


async def sleep_between_pieces(llm, kept):
    kept.append(llm.stream("z"))  # This reference keeps asyncio from closing the stream.
    async for _ in kept[0]:
        await asyncio.Event().wait()


@pytest.mark.parametrize("use", [wait_for_answer, wait_for_pieces, sleep_between_pieces])
def test_cancelling_a_task_frees_its_request_within_one_round(endless, use):
    async def main():
        async with AsyncLLM(endless, prefix_cache_tokens=0) as llm:
            stepped, kept = SteppedEngine(llm), []
            task = asyncio.create_task(use(llm, kept))
            for _ in range(3):
                await stepped.next_pass()
                stepped.allow()
            await stepped.next_pass()
            task.cancel()
            await asyncio.wait([task])
            stepped.allow(all_others=True)
            await asyncio.to_thread(eventually, lambda: not stepped.engine.scheduler.running)
            assert len(stepped.passes) == 4  # Only the pass that had begun was run.
            await asyncio.to_thread(eventually, lambda: holds_no_pages(stepped.engine))
            for stream in kept:
                with pytest.raises(ForedraftError, match="was cancelled"):
                    _ = [piece async for piece in stream]
            [answer] = await llm.generate("z", SamplingParams(max_tokens=3))
            assert answer.text == "zzz"

    asyncio.run(main())


def test_a_stream_ends_when_it_is_closed_and_outlives_a_task_that_only_finished(endless):
    async def main():
        async with AsyncLLM(endless) as llm:
            scheduler = engine_of(llm._llm.result()).scheduler
            async with aclosing(llm.stream("z")) as stream:
                for _ in range(3):
                    assert (await asyncio.ensure_future(anext(stream))).text
                assert scheduler.running
            await asyncio.to_thread(eventually, lambda: not scheduler.running)

    asyncio.run(main())


def test_a_slow_preparation_stalls_nobody_and_is_abandoned_with_its_task(target, monkeypatch):
    waiting, ended, encode = threading.Semaphore(0), [], Service.encode

    def slow(service, text, abandoned):
        if text == "slow":
            waiting.release()
            ended.append(abandoned.wait(60))
        return encode(service, text, abandoned)

    async def main():
        async with AsyncLLM(target) as llm:
            tasks = [asyncio.create_task(llm.generate("slow")) for _ in range(40)]
            for _ in tasks:
                assert await asyncio.to_thread(waiting.acquire, timeout=60)
            assert await llm.generate("quick", SamplingParams(max_tokens=2))
            assert not ended
            for task in tasks:
                task.cancel()
            await asyncio.to_thread(eventually, lambda: ended == [True] * 40)

    monkeypatch.setattr(Service, "encode", slow)
    asyncio.run(main())


def test_loading_leaves_the_loop_free_and_a_cancelled_one_is_closed(target, monkeypatch):
    may_load, loaded = threading.Event(), []

    def held(*arguments, **options):
        assert may_load.wait(60)
        loaded.append(LLM(*arguments, **options))
        return loaded[0]

    async def main():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01), AsyncLLM(target):
                pass

    monkeypatch.setattr(async_llm, "LLM", held)
    asyncio.run(main())
    may_load.set()
    eventually(lambda: loaded and not loaded[0]._close.alive)


def test_a_waiter_that_gives_up_leaves_the_model_to_the_others(target, monkeypatch):
    may_load = threading.Event()
    monkeypatch.setattr(async_llm, "LLM", lambda model: may_load.wait(60) and LLM(model))

    async def main():
        llm = AsyncLLM(target)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(llm, 0.01)
        may_load.set()
        async with llm:
            assert await llm.generate("a", SamplingParams(max_tokens=1))

    asyncio.run(main())


def test_errors_reach_the_task_that_caused_them(target, endless):
    async def main():
        with pytest.raises(ForedraftError, match="quantize cannot be 'int3'"):
            await AsyncLLM(target, quantize="int3")
        llm = await AsyncLLM(endless)
        with pytest.raises(ForedraftError, match=r"^prompts\[1\]: the prompt is empty"):
            await llm.generate(["z", ""])
        stream = llm.stream("z")
        await anext(stream)
        await llm.close()
        with pytest.raises(ForedraftError, match="closed"):
            _ = [piece async for piece in stream]
        with pytest.raises(ForedraftError, match="closed"):
            await llm.generate("z")
        await llm.close()

    asyncio.run(main())


def test_it_serves_one_loop_after_another_and_closes_when_it_is_dropped(target):
    llm, params = AsyncLLM(target), SamplingParams(max_tokens=4)
    [first], [second] = (asyncio.run(llm.generate("a", params)) for _ in range(2))
    assert essence(first) == essence(second)
    finalizer = llm._llm.result()._close
    del llm
    eventually(lambda: gc.collect() >= 0 and not finalizer.alive)


def test_a_program_may_end_with_a_stream_open(endless):
    script = (
        "import asyncio, sys, foredraft\n"
        "llm = foredraft.AsyncLLM(sys.argv[1])\n"
        "stream = llm.stream('z')\n"
        "async def main(): print((await anext(stream)).text)\n"
        "asyncio.run(main())"
    )
    done = subprocess.run([sys.executable, "-c", script, endless], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"z\n", b"")
