"""An engine and a worker still work together when one of them is 0.1.0.

data/wire1.json was recorded by a proxy between 0.1.0's engine and its draft-worker command, on the
`target` and `draft` fixtures. The engine answered PROMPT once under each of CONVERSATIONS, with a
trace. For "refusal", the worker was sent a Hello under the prefix of version 999.
"""

import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import get_args

import pytest
import zmq
from msgspec.structs import replace
from release import wire1
from release.wire1 import decode, encode, open_socket, receive, recorded
from support.checkpoints import ids
from support.commands import draft_worker

from foredraft import LLM, ForedraftError, SamplingParams, Speculation

PROMPT = "Hello"
OTHER_VERSION = b"foredraft/999 "
SSD = {"draft_tokens": 4, "outcomes": 2, "backup": "draft"}
CONVERSATIONS = {
    "tree": (
        Speculation("ssd", shape="tree", fan_out="geometric", **SSD),
        SamplingParams(
            temperature=1.5,
            top_k=40,
            top_p=0.95,
            min_p=0.01,
            repetition_penalty=1.1,
            presence_penalty=0.2,
            frequency_penalty=0.3,
            logit_bias=dict.fromkeys(ids("abc"), -math.inf),
            seed=-2,
            min_tokens=9,
            max_tokens=20,
            regex="[a-h]{99}",
        ),
    ),
    "ratio": (
        Speculation("ssd", acceptance="ratio", downweight=0.5, fan_out="uniform", **SSD),
        SamplingParams(
            temperature=1, top_k=3, logit_bias=dict.fromkeys(ids("abc"), 100), seed=5, max_tokens=20
        ),
    ),
    # At this temperature the seed alone decides each token, whatever the weights and the processor.
    "noise": (
        Speculation("ssd", shape="chain", **SSD),
        SamplingParams(temperature=1e9, seed=7, max_tokens=20, ignore_eos=True),
    ),
}


def engine_messages(conversation):
    return [decode(frame, wire1.FromEngine) for frame in recorded(conversation, "engine")]


def worker_messages(conversation):
    return [decode(frame, wire1.FromWorker) for frame in recorded(conversation, "worker")]


def only(kind, messages):
    return [message for message in messages if isinstance(message, kind)]


def drafts_in(replies):
    asked = [draft for reply in only(wire1.Drafts, replies) for draft in reply.drafts]
    caches = only(wire1.Speculations, replies)
    return asked + [draft for cache in caches for _, draft in cache.entries if draft]


def is_tree(draft):
    return len(set(draft.parents)) < len(draft.parents)


def test_the_description_gives_back_the_recorded_bytes_of_every_kind_of_message():
    kinds = wire1.FromEngine | wire1.FromWorker
    seen = set()
    for conversation in [*CONVERSATIONS, "refusal"]:
        frames = recorded(conversation, "worker")
        if conversation != "refusal":
            frames += recorded(conversation, "engine")
        for frame in frames:
            message = decode(frame, kinds)
            assert encode(message) == frame
            seen.add(type(message))
    assert seen == set(get_args(kinds))


# Today's worker, with the frames of a 0.1.0 engine.


@pytest.fixture(scope="module")
def worker(draft):
    with draft_worker(draft) as process:
        yield process


@pytest.fixture
def socket(worker):
    with open_socket(zmq.DEALER) as opened:
        opened.connect(worker.address)
        yield opened


def read_until(socket, is_last):
    replies = []
    # A worker that omits the awaited reply still sends Alive twice a second.
    while len(only(wire1.Alive, replies)) < 60:
        replies.append(receive(socket))
        assert not isinstance(replies[-1], wire1.Refusal), replies[-1].reason
        if is_last(replies[-1]):
            return replies
    pytest.fail(f"the awaited reply is not among {replies}")


def play_round(socket, frame):
    """Sends a Round, and reads until its speculation cache is complete."""
    round_ = decode(frame, wire1.Round)
    [update] = round_.updates
    socket.send(frame)
    replies = read_until(
        socket,
        lambda reply: (
            isinstance(reply, wire1.Speculations)
            and (reply.round, reply.sequence) == (round_.number, update.sequence)
            and all(draft for _, draft in reply.entries)
        ),
    )
    answers = [(reply.round, len(reply.drafts)) for reply in only(wire1.Drafts, replies)]
    assert answers == ([] if update.draft else [(round_.number, 1)])
    return replies


def play(socket, conversation):
    """Sends all but the Release, and returns the replies."""
    hello, *rounds, _ = recorded(conversation, "engine")
    socket.send(hello)
    assert isinstance(receive(socket), wire1.Welcome)
    return [reply for frame in rounds for reply in play_round(socket, frame)]


def test_a_worker_drafts_trees_within_the_grammar_and_the_bias(socket):
    replies = play(socket, "tree")
    drafts = drafts_in(replies)
    assert any(map(is_tree, drafts))
    assert {token for draft in drafts for token in draft.tokens} <= set(ids("defgh"))
    assert max(len(draft.tokens) for draft in drafts) == SSD["draft_tokens"]
    assert max(len(each.entries) for each in only(wire1.Speculations, replies)) == SSD["outcomes"]
    assert only(wire1.Span, replies)


def test_a_worker_sends_proposals_under_the_ratio_rule(socket):
    drafts = drafts_in(play(socket, "ratio"))
    assert not any(map(is_tree, drafts))
    assert all(len(draft.proposals) == len(draft.tokens) for draft in drafts)
    assert max(len(q.tokens) for draft in drafts for q in draft.proposals) == 3  # Its top_k.


def test_a_worker_derives_the_same_noise_from_a_seed(socket):
    """With other noise, an engine of another release would reject nearly every sampled draft."""
    expected = drafts_in(worker_messages("noise"))[0].tokens
    assert drafts_in(play(socket, "noise"))[0].tokens == expected


def test_a_worker_shows_that_it_is_alive_and_forgets_a_released_sequence(socket):
    play(socket, "noise")
    read_until(socket, lambda reply: isinstance(reply, wire1.Alive))
    socket.send(recorded("noise", "engine")[-1])
    # A first update is refused for a sequence that the worker still knows.
    first, *_, last = only(wire1.Round, engine_messages("noise"))
    play_round(socket, encode(replace(first, number=last.number + 1)))


def test_a_worker_keeps_to_the_limits_of_an_engine_that_sends_row_prices(socket):
    hello, *rounds, _ = engine_messages("noise")
    settings = replace(hello.settings, draft_tokens=16, depth=5, shape="auto", outcomes=None)
    socket.send(encode(replace(hello, settings=settings)))
    assert isinstance(receive(socket), wire1.Welcome)
    [update] = rounds[0].updates
    update = replace(update, budget=16, draft=None)
    socket.send(encode(wire1.Round(1, [update], 60.0, [0.001] * 16)))
    replies = read_until(
        socket, lambda reply: isinstance(reply, wire1.Speculations) and drafts_in([reply])
    )
    assert len(only(wire1.Drafts, replies)) == 1
    assert 0 < max(len(draft.tokens) for draft in drafts_in(replies)) <= 16


def test_a_worker_refuses_an_engine_that_cannot_describe_its_other_tokenizer(socket):
    socket.send(encode(replace(engine_messages("tree")[0], tokenizer="another")))
    assert "another tokenizer" in receive(socket).reason


def test_a_worker_tells_an_engine_of_another_version_why_it_is_refused(socket):
    socket.send(recorded("tree", "engine")[0].replace(wire1.PREFIX, OTHER_VERSION))
    refusal = receive(socket)
    assert isinstance(refusal, wire1.Refusal)
    assert "version" in refusal.reason
    assert "999" in refusal.reason


# Today's engine, with a stand-in for a 0.1.0 worker.


@contextmanager
def stand_in(answer):
    """Yields an address, and the messages that arrive there. `answer` gives the frames for each."""
    messages, is_over = [], threading.Event()

    def serve():
        while (has_message := socket.poll(20)) or not is_over.is_set():
            if has_message:
                identity, frame = socket.recv_multipart()
                messages.append(decode(frame, wire1.FromEngine))
                for reply in answer(messages[-1]):
                    socket.send_multipart([identity, reply])

    with open_socket(zmq.ROUTER) as socket, ThreadPoolExecutor(1) as pool:
        port = socket.bind_to_random_port("tcp://127.0.0.1")
        serving = pool.submit(serve)
        try:
            yield f"tcp://127.0.0.1:{port}", messages
        finally:
            is_over.set()
            serving.result()


class Oracle:
    """A worker that knows the answer, so that an engine which reads its drafts accepts them."""

    def __init__(self, conversation, text):
        self._welcome = recorded(conversation, "worker")[0]
        self._span = only(wire1.Span, worker_messages(conversation))[0]
        self._is_ratio = conversation == "ratio"
        self._text = text
        self._lengths = {}

    def __call__(self, message):
        if isinstance(message, wire1.Hello):
            return [self._welcome]
        if isinstance(message, wire1.Release):
            del self._lengths[message.sequence]
            return []
        [update] = message.updates
        assert (update.sampling is None) == (update.sequence in self._lengths)
        start = self._lengths.get(update.sequence, 0)
        end = self._lengths[update.sequence] = start + len(update.tokens)
        assert self._is_ratio or update.tokens == self._text[start:end]
        replies = [wire1.Alive(), replace(self._span, round=message.number, name="from 0.1.0")]
        if update.draft is None:
            replies.append(wire1.Drafts(message.number, [self._draft(end)], 0.0))
        # The outcome is the three right tokens of the draft, and the bonus token.
        if outcome := self._text[end : end + 4]:
            entries = [(outcome, self._draft(end + 4))]
            replies.append(wire1.Speculations(message.number, update.sequence, entries))
        return list(map(encode, replies))

    def _draft(self, position):
        right = self._text[position : position + 3]
        if len(right) < 3:
            return wire1.Draft([], [], [], None, [])
        if self._is_ratio:
            # With q below p a token is accepted, even where this rule has sampled another text.
            proposals = [wire1.Proposal([token, token ^ 1], [1e-9, 1 - 1e-9]) for token in right]
            return wire1.Draft(right, [-1, 0, 1], proposals, None, [])
        # The first branch is wrong, and the last node is marked as lookup's.
        wrong = next(token for token in ids("de") if token != right[0])
        return wire1.Draft([wrong, *right], [-1, -1, 1, 2], [], None, [3])


def answer_without_a_worker(target, params):
    with LLM(target, speculation="off", threads=1) as llm:
        [answer] = llm.generate(PROMPT, params)
    return answer.prompt_token_ids + answer.token_ids


@pytest.mark.parametrize("conversation", CONVERSATIONS)
def test_an_engine_sends_the_recorded_settings_and_uses_the_drafts(target, tmp_path, conversation):
    speculation, params = CONVERSATIONS[conversation]
    oracle = Oracle(conversation, answer_without_a_worker(target, params))
    trace = tmp_path / "trace.json"
    with (
        stand_in(oracle) as (address, sent),
        LLM(target, draft=address, speculation=speculation, threads=1, trace=trace) as llm,
    ):
        # The second answer's rounds follow the first one's Release, which has then arrived.
        answers = [llm.generate(PROMPT, params)[0] for _ in range(2)]

    hello, first_round, *_ = sent
    old_hello, old_round, *_ = engine_messages(conversation)
    # Whether lookup joins in is the engine's own choice.
    assert replace(hello.settings, lookup=old_hello.settings.lookup) == old_hello.settings
    assert hello.tokenizer == old_hello.tokenizer
    [update], [old_update] = first_round.updates, old_round.updates
    assert (update.tokens, update.sampling) == (old_update.tokens, old_update.sampling)
    assert wire1.Release(update.sequence) in sent
    assert max(answer.stats.accepted for answer in answers) >= 12
    assert "from 0.1.0" in {event["name"] for event in json.loads(trace.read_text())}


def test_an_engine_takes_drafts_from_the_speculation_cache(target):
    speculation, params = CONVERSATIONS["tree"]
    text = answer_without_a_worker(target, params)
    with (
        stand_in(Oracle("tree", text)) as (address, sent),
        LLM(target, draft=address, speculation=speculation, threads=1) as llm,
    ):
        # A cache counts only if it arrives within a verification, which a tiny model makes brief.
        for _ in range(500):
            pieces = list(llm.stream(PROMPT, params))
            drafts = [each.updates[0].draft for each in only(wire1.Round, sent)]
            hits = [draft for draft in drafts if draft and draft.outcome_hit and is_tree(draft)]
            if hits and pieces[-1].completion.stats.outcome_hits:
                break
        else:
            pytest.fail("no draft was taken from the cache")

    answer = pieces[-1].completion
    assert answer.prompt_token_ids + answer.token_ids == text
    origins = " ".join(origin for piece in pieces for _, origin in piece.spans)
    assert "draft draft lookup target" in origins


def test_a_planned_engine_with_a_prediction_keeps_to_the_limits_of_the_worker(target):
    params = CONVERSATIONS["noise"][1]
    params = SamplingParams(**vars(params) | {"max_tokens": 80})
    text = answer_without_a_worker(target, params)
    params = SamplingParams(**vars(params) | {"prediction": "Hello again"})
    with (
        stand_in(Oracle("noise", text)) as (address, sent),
        LLM(target, draft=address, threads=1) as llm,
    ):
        [answer] = llm.generate(PROMPT, params)

    assert answer.prompt_token_ids + answer.token_ids == text
    assert (sent[0].settings.draft_tokens, sent[0].settings.depth) == (16, 5)
    updates = [each.updates[0] for each in only(wire1.Round, sent)]
    assert max(update.budget for update in updates) == 16
    assert all(len(update.draft.tokens) <= 16 for update in updates if update.draft)


def test_an_engine_says_that_the_worker_is_too_old_for_another_tokenizer(target):
    refusal = encode(wire1.Refusal("draft has another tokenizer than the target"))
    with (
        stand_in(lambda _: [refusal]) as (address, _),
        pytest.raises(ForedraftError, match="upgrade the worker"),
    ):
        LLM(target, draft=address, threads=1)


def test_an_engine_derives_the_same_noise_from_a_seed(target):
    rounds = only(wire1.Round, engine_messages("noise"))
    expected = [token for each in rounds for token in each.updates[0].tokens]
    text = answer_without_a_worker(target, CONVERSATIONS["noise"][1])
    assert text[: len(expected)] == expected


@pytest.mark.parametrize("prefix", [wire1.PREFIX, OTHER_VERSION], ids=["0.1.0", "later"])
def test_an_engine_says_why_a_worker_of_another_version_is_of_no_use(target, prefix):
    """The reason is either in the worker's Refusal, or in the prefix of a frame it cannot read."""
    [refusal] = recorded("refusal", "worker")
    frame = refusal if prefix == wire1.PREFIX else prefix + b"unknown"
    with (
        stand_in(lambda _: [frame]) as (address, _),
        pytest.raises(ForedraftError, match=r"version.*999|999.*version"),
    ):
        LLM(target, draft=address, speculation=CONVERSATIONS["tree"][0], threads=1)
