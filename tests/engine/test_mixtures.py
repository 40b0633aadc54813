"""Random mixtures of everything give each request the outcome that it has alone under `off`.

The requests mix grammars, tools, penalties, stops and errors. They arrive at random moments, in a
KV cache so small that they preempt each other, and some are cancelled. Meanwhile drafters, workers
and grammar processes fail, and masks come late. For a long run:

    pytest tests/engine/test_mixtures.py --answers 20000 --timeout 0 -s
"""

import math
import socket
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import replace
from random import Random
from unittest import mock

import pytest
from support.cases import long_except
from support.checkpoints import make_tokenizer, random_checkpoint
from support.clock import simulated_timings
from support.engines import (
    draft_model_of,
    drafter_of,
    engine_of,
    eventually,
    holds_no_pages,
    lockstep_llm,
    outcomes_of,
)
from support.grammars import cpu_limits
from support.schemas import CITY, EITHER, ENDLESS_REGEX, MANY_STATES_REGEX, PERSON, TOOLS

from foredraft import LLM, SamplingParams, Speculation
from foredraft._drafters.ssd import wire
from foredraft._drafters.ssd.connection import Timeouts
from foredraft._engine.scheduler import Scheduler
from foredraft._runtime import drafts
from foredraft._runtime import ssd as runtime_ssd
from foredraft._text.chat.renderer import ReplyContext
from foredraft._text.chat.tools import ToolSet
from foredraft._text.grammar.matcher import WaitBudget
from foredraft._text.reply.thought import THINK, Stage

BATCH = 20
SPECULATIONS = {
    "off": "off",
    "lookup": "lookup",
    "chain": Speculation("chain", draft_tokens=5),
    "tree": Speculation("tree", draft_tokens=12),
    "auto": "auto",
    "auto by the real clock": "auto",
    "auto with another tokenizer": "auto",
    "ssd": Speculation("ssd", outcomes=3),
    "ssd in a process": "ssd",
}
# The quick run's batches, and its engines. A large vocabulary makes each engine slow to start.
QUICK = {"small": (1, list(SPECULATIONS)), "modern": (1, ["auto", "ssd"])}
WORDS = ["the", " river", " and", "XYZ", " a", "\n", "é", "<think>", "7", " stone", '{"city": "']
REGEXES = [r"([a-f]{2,6} ){4}\d", "yes|no|maybe so", r"[a-z ]{1,60}\.", MANY_STATES_REGEX, "(é|ü)+"]


def random_request(rng, llm, kind):
    """Returns the arguments from which any engine makes the request. `kind` is from 0 to 1."""
    tokenizer = llm._service.tokenizer
    # Prompts share their beginnings, so the prefix cache has hits.
    text = "".join(Random(rng.randrange(3)).choices(WORDS, k=rng.choice([0, 25])))
    prompt = tokenizer.encode(text + "".join(rng.choices(WORDS, k=rng.randint(1, 12))))
    max_tokens = rng.randint(1, rng.choice([15, 30, 80]))
    extras = {
        "temperature": rng.choice([0, 0.5, 1]),
        "top_k": rng.choice([0, 5, 40]),
        "top_p": rng.choice([0.5, 0.9, 1]),
        "min_p": 0.05,
        "repetition_penalty": rng.choice([0.7, 1, 1.3]),
        "presence_penalty": rng.choice([-1.5, 0.6]),
        "frequency_penalty": rng.choice([-0.4, 0.3]),
        "logit_bias": {rng.choice(prompt): rng.choice([4, 12, -math.inf])},
        "stop": rng.sample(["ab", "Z", " t", "e ", "<think>", '",'], 2),
        "stop_token_ids": [rng.choice(prompt)],
        "min_tokens": rng.randint(0, max_tokens),
        "logprobs": rng.randint(0, 3),
        "prompt_logprobs": 1,
    }
    settings = dict(rng.sample(list(extras.items()), rng.randint(0, 6)))
    tool_set, banned = None, {tokenizer.encode_rendered("#")[0]: -math.inf}
    if kind < 0.15:
        settings["json_schema"] = rng.choice([PERSON, CITY, EITHER, EITHER, {"type": "object"}])
    elif kind < 0.35:
        settings["regex"] = rng.choice(REGEXES)
    elif kind < 0.5:
        tool_set = ToolSet.of(TOOLS, rng.choice(["auto", "required", "none", TOOLS[0]]))
    elif kind < 0.55:  # This answer comes to a dead end.
        settings, max_tokens = {"regex": "[0-9]{1,6}[5-9]y#", "logit_bias": banned}, 20
    elif kind < 0.58:  # This one may.
        settings |= {"regex": "[0-9]{0,6}([0-4]x|[5-9]y#)", "logit_bias": banned}
    elif kind < 0.6:  # This one may come to a mask that never arrives, or may pass it by.
        settings["regex"] = f"[0-9]{{3}}([0-5][0-9]{{5}}|[6-9]{ENDLESS_REGEX})"
    elif kind < 0.7:
        settings["ignore_eos"] = True
    params = SamplingParams(seed=rng.getrandbits(64), max_tokens=max_tokens, **settings)
    context = ReplyContext(tool_set=tool_set)
    if rng.random() < 0.25:  # The prompt ends inside a thought, or the model may open one.
        stage, limit = rng.choice([Stage.START, Stage.THOUGHT]), rng.randrange(12)
        context = replace(context, thought_format=THINK, stage=stage, max_reasoning_tokens=limit)
    return prompt, params, context


class _FitfulWait(WaitBudget):
    """In one round of four, no mask that has not come yet is waited for."""

    def __init__(self, rng):
        self._rng = rng
        super().__init__()

    def renew(self, seconds):
        super().renew(0 if self._rng.random() < 0.25 else 600)


def open_engine(name, target, draft, rng, counts):
    """An LLM whose parts fail now and then. Each fault adds to `counts`."""

    def strikes(fault, chance):
        if is_due := rng.random() < chance:
            counts[fault] += 1
        return is_due

    def lose_some(message):
        is_lost = isinstance(message, wire.Speculations) and strikes("lost messages", 0.05)
        return [] if is_lost else [message]

    options = {
        "speculation": SPECULATIONS[name],
        "kv_cache_tokens": 384,
        "threads": rng.randint(1, 2),
    }
    options["draft"] = None if name in ("off", "lookup") else draft
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(drafts, "_LARGEST_USEFUL_DRAFT", math.inf))
        if name != "auto by the real clock":
            stack.enter_context(simulated_timings())
        if name == "ssd in a process":
            stack.enter_context(
                mock.patch.object(runtime_ssd, "LOCAL_TIMEOUTS", Timeouts(60, last_retry=0.1))
            )
            llm = LLM(target, **options)
        else:
            llm = lockstep_llm(target, link={"tamper": lose_some}, **options)
    engine = engine_of(llm)
    if name != "auto by the real clock":
        engine._wait_budget = _FitfulWait(rng)

    def before(model, action):
        run = model.run
        model.run = lambda batch: (action(), run(batch))[1]

    def break_processes():
        for sequence in engine.scheduler.running:
            process = sequence.matcher and sequence.matcher._process
            if process and process.num_answers and strikes("lost grammar processes", 0.003):
                with suppress(OSError):
                    process.connection._socket.shutdown(socket.SHUT_RDWR)
        connection = name == "ssd in a process" and drafter_of(llm).connection
        if connection and connection.is_open and strikes("killed workers", 0.004):
            connection.link.process.kill()

    def break_draft_model():
        if strikes("failed draft passes", 0.004):
            raise MemoryError

    def schedule():
        # A quick run has about 40 rounds, which at the usual chance would often have none.
        chance = 0.03 if scheduler.preemptions else 0.3
        if scheduler.running and strikes("forced preemptions", chance):
            scheduler._preempt(rng.choice(scheduler.running))
        return Scheduler.schedule(scheduler)

    scheduler = engine.scheduler
    scheduler.schedule = schedule
    before(engine.model, break_processes)
    if options["draft"] and not name.startswith("ssd"):
        before(draft_model_of(llm).model, break_draft_model)
    return llm


def compare(llm, arguments, expected, rng, counts):
    requests = [llm._service.inputs.make(*each) for each in arguments]
    after = {index: rng.choice([0, rng.randrange(60)]) for index in range(len(requests))}
    cancel_at = {index: rng.randint(1, 8) for index in rng.sample(range(len(requests)), 3)}
    outcomes = outcomes_of(llm, requests, after=after, cancel_at=cancel_at)
    for request, outcome, alone in zip(arguments, outcomes, expected, strict=True):
        if outcome.ending is None:
            counts["cancelled"] += 1
            assert outcome.token_ids == alone.token_ids[: len(outcome.token_ids)], request
            assert alone.text.startswith(outcome.text), request
        else:
            counts["errors" if isinstance(alone.ending, str) else "finished"] += 1
            assert outcome == alone, request
    eventually(lambda: holds_no_pages(engine_of(llm)))


@pytest.mark.parametrize("model", long_except(["small", "modern"], "small"))
def test_every_outcome_equals_that_of_plain_decoding_alone(model, request):
    fixtures = {"small": ("target", "draft"), "modern": ("modern", "modern_draft")}
    target, draft = map(request.getfixturevalue, fixtures[model])
    other = request.getfixturevalue("other_draft" if model == "small" else "draft")
    batches, names = QUICK[model]
    if answers := request.config.getoption("--answers"):
        names = list(SPECULATIONS)
        batches = math.ceil(answers / len(QUICK) / len(names) / BATCH)

    counts = Counter()
    with cpu_limits(0.1, 0.3), ExitStack() as stack:
        plain = stack.enter_context(LLM(target, speculation="off", prefix_cache_tokens=0))
        llms = {
            name: stack.enter_context(
                open_engine(
                    name, target, other if "another" in name else draft, Random(name), counts
                )
            )
            for name in names
        }
        for seed in range(batches):
            rng = Random(f"{model} {seed}")
            kinds = [(part + rng.random()) / BATCH for part in rng.sample(range(BATCH), BATCH)]
            arguments = [random_request(rng, plain, kind) for kind in kinds]
            requests = [plain._service.inputs.make(*each) for each in arguments]
            expected = [outcomes_of(plain, [each])[0] for each in requests]
            for name, llm in llms.items():
                try:
                    compare(llm, arguments, expected, rng, counts)
                except AssertionError as error:
                    error.add_note(f"in batch {seed}, under {name}")
                    raise
        counts["preemptions"] = sum(engine_of(each).scheduler.preemptions for each in llms.values())
    print(f"{model}: {batches * len(names) * BATCH} answers, {dict(counts)}")
    assert all(counts[each] for each in ("finished", "errors", "cancelled", "preemptions"))


@pytest.fixture(scope="module")
def other_draft(tmp_path_factory):
    """A draft for the small model whose tokenizer differs, but only in its last two tokens."""
    folder = random_checkpoint(tmp_path_factory.mktemp("other"), noise=0.12)
    make_tokenizer([("t", "h"), ("th", "e")]).save(str(folder / "tokenizer.json"))
    return folder
