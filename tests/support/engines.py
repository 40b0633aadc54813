"""Access to an LLM's internals, and substitutes for its parts."""

import math
import random
import time
from collections import deque
from contextlib import closing
from queue import SimpleQueue
from typing import NamedTuple
from unittest import mock

import msgspec

from foredraft import LLM
from foredraft._backends.backend import Placement, open_backend
from foredraft._checkpoint.checkpoint import read_checkpoint
from foredraft._checkpoint.source import open_source
from foredraft._core.records import ROOT, Draft
from foredraft._drafters.draft_model import DraftModel
from foredraft._drafters.none import NoDrafter
from foredraft._drafters.ssd import wire
from foredraft._drafters.ssd.speculator import Speculator
from foredraft._runtime import build
from foredraft._runtime import ssd as runtime_ssd
from foredraft._runtime.worker import WorkerArguments, target_tokenizers
from foredraft._text.chat.renderer import ChatOptions
from foredraft._text.grammar.pool import GrammarPool
from foredraft._text.tokenizer import Tokenizer
from support.checkpoints import VOCABULARY

METHODS = ["off", "lookup", "chain", "tree", "ssd", "auto"]


def load_model(folder, quantize=None, threads=1, cache_tokens=2048, place=None):
    checkpoint = read_checkpoint(open_source(str(folder)))
    return open_backend(place or Placement(quantize=quantize), threads).load(
        checkpoint, cache_tokens
    )


def engine_of(llm):
    return llm._service._engine_thread._engine


def drafter_of(llm):
    """The drafter inside the guard."""
    return engine_of(llm).drafter.inner


def draft_model_of(llm):
    """The DraftModel in the engine's process, or in its lockstep worker."""
    drafter = drafter_of(llm)
    return (
        drafter.connection.link.model
        if hasattr(drafter, "connection")
        else drafter.sources.model.model
    )


def drafted_tokens(llm):
    """A set that gathers every token drafted from now on."""
    drafter, drafted = drafter_of(llm), set()
    propose = drafter.propose

    def spy(requests, prices):
        drafts = propose(requests, prices)
        drafted.update(token for each in drafts for token in each.tokens)
        return drafts

    drafter.propose = spy
    return drafted


def count_rows(model):
    """A list that gets the number of rows of each pass from now on."""
    rows, run = [], model.run
    model.run = lambda batch: rows.append(sum(len(s.tokens) for s in batch)) or run(batch)
    return rows


def matcher_of(llm, params, tool_set=None):
    """A context manager for a matcher of the request's grammar, which waits for every mask."""
    inputs, messages = llm._service.inputs, [{"role": "user", "content": ""}]
    context = tool_set and inputs.renderer.render(messages, ChatOptions(tool_set=tool_set)).context
    request = inputs.make([5], params, context)
    return closing(request.reply.grammar.matcher())


def pools_in(pools):
    states = [pools.states.slots, pools.states.log_rows] if pools.states else []
    return [pools.pages, pools.window_pages, *states]


def holds_no_pages(owner):
    is_held = owner.pools.states and owner.pools.states.holders
    return not is_held and all(each.free_pages == each.page_count for each in pools_in(owner.pools))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def essence(completion):
    """All that no method may change."""
    c = completion
    return c.token_ids, c.text, c.finish_reason, c.logprobs, c.prompt_logprobs


class Outcome(NamedTuple):
    """All that a request's caller sees, and that no method may change."""

    token_ids: list
    text: str
    logprobs: list
    ending: object  # The completion's essence and calls, an error's text, or None if cancelled.


def outcomes_of(llm, requests, *, after=None, cancel_at=None):
    """Runs the engine's requests together. Both mappings are by a request's index.

    `after` makes a request wait until that many events have come, and `cancel_at` cancels one when
    it has that many tokens.
    """
    service, events = llm._service, SimpleQueue()
    sequences = service.new_sequences(requests, lambda *event: events.put(event))
    unsent = {index: (after or {}).get(index, 0) for index in range(len(requests))}
    pieces, endings, count = [[] for _ in requests], {}, 0
    while len(endings) < len(requests):
        is_idle = len(endings) + len(unsent) == len(requests)
        due = [index for index, at in unsent.items() if at <= count or is_idle]
        service.submit([sequences[index] for index in due])
        unsent = {index: at for index, at in unsent.items() if index not in due}
        index, event = events.get(timeout=300)
        count += 1
        if index in endings:
            continue
        if isinstance(event, Exception):
            endings[index] = f"{type(event).__name__}: {event}"
            continue
        pieces[index].append(event)
        if event.completion:
            endings[index] = (essence(event.completion), event.completion.tool_calls)
        elif sum(len(p.token_ids) for p in pieces[index]) >= (cancel_at or {}).get(index, math.inf):
            service.cancel([sequences[index]])
            endings[index] = None
    return [_outcome(each, endings[index]) for index, each in enumerate(pieces)]


def _outcome(pieces, ending):
    return Outcome(
        [token for piece in pieces for token in piece.token_ids],
        "".join(piece.text for piece in pieces),
        [each for piece in pieces for each in piece.logprobs or []],
        ending,
    )


def assert_accepted_and_rejected(completions):
    assert sum(completion.stats.accepted for completion in completions) > 0
    assert sum(completion.stats.rejections for completion in completions) > 0


class LockstepLink:
    """A worker with no process and no clock. It gets `passes` passes for each round, or all."""

    def __init__(self, arguments, passes=None, tamper=lambda message: [message]):
        folder, place, _, cache_tokens, prefix_cache_tokens = msgspec.json.decode(
            arguments[-1], type=WorkerArguments
        )
        source = open_source(folder)
        checkpoint, tokenizer = read_checkpoint(source), Tokenizer(source)
        self.model = DraftModel(
            open_backend(place, 1).load(checkpoint, cache_tokens), prefix_cache_tokens
        )
        self.grammars = GrammarPool(tokenizer, 1 << 30)
        self._tokenizers = target_tokenizers("lockstep", tokenizer, checkpoint)
        self.sent = []
        self._passes = passes
        self._tamper = tamper
        self._inbox = deque()

    def send(self, message):
        message = wire.decode([wire.encode(message)], wire.TO_WORKER)
        self.sent.append(message)
        if isinstance(message, wire.Hello):
            self._inbox.append(wire.encode(self._greet(message)))
        elif isinstance(message, wire.Release):
            self.speculator.release(message.sequence)
        else:
            self.speculator.begin(message)
            while self.speculator.is_awaited:
                self.speculator.step()
            for _ in range(10**6 if self._passes is None else self._passes):
                if not self.speculator.is_busy:
                    break
                self.speculator.step()

    def receive(self, timeout):
        return wire.decode([self._inbox.popleft()], wire.TO_ENGINE) if self._inbox else None

    def close(self):
        self.grammars.close()

    def _greet(self, hello):
        try:
            pair = self._tokenizers.pair_for(hello, [])
        except wire.WireError as error:
            return wire.Refusal(str(error))
        self.speculator = Speculator(self.model, self.grammars, hello.settings, self._reply, pair)
        return wire.Welcome(wire.offer("lockstep"))

    def _reply(self, message):
        for each in self._tamper(message):
            self._inbox.append(each if isinstance(each, bytes) else wire.encode(each))


def lockstep_llm(model, *, link=None, **options):
    """An LLM whose SSD worker, if it has one, is a LockstepLink with the arguments `link`."""
    with mock.patch.object(
        runtime_ssd, "ProcessLink", lambda args: LockstepLink(args, **link or {})
    ):
        return LLM(model, **options)


def random_trees(params, answers, seed):
    """Drafts trees of any shape, whose nodes often have the tokens of these requests' answers."""
    texts = {p.seed: c.prompt_token_ids + c.token_ids for p, c in zip(params, answers, strict=True)}
    rng = random.Random(seed)

    def random_tree(request):
        truth = texts[request.sampling.seed][len(request.tokens) :]
        tokens, parents, depths = [], [], {ROOT: 0}
        for node in range(rng.randint(0, 14)):
            parents.append(rng.choice(list(depths)))
            depths[node] = depths[parents[-1]] + 1
            is_right = depths[node] <= len(truth) and rng.random() < 0.6
            tokens.append(truth[depths[node] - 1] if is_right else rng.randrange(VOCABULARY))
        return Draft(tuple(tokens), tuple(parents))

    return random_tree


def scripted_llm(model, draft_for, **options):
    """An LLM whose drafts come from draft_for(request)."""

    def propose(requests, prices):
        return [draft_for(request).first(request.budget) for request in requests]

    drafter = mock.Mock(propose=propose, status=NoDrafter().status)
    with mock.patch.object(build, "LocalDrafter", return_value=drafter):
        return LLM(model, draft=None, **options)
